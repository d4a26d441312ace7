//! Stream Load: one HTTP request whose body becomes one commit, or nothing.
//!
//! The body is cut into chunks of whole lines as it arrives. A few chunks at a time are decoded in
//! parallel, and their rows are written in file order, so memory does not grow with the file. The
//! commit starts only after the body's proper end, and then runs even if the client leaves.

mod chunks;
mod csv;
mod options;
mod reply;
mod route;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use freshet_common::schema::Column;
use freshet_common::{Result, WriteId};

pub use options::check_label;
pub use route::router;

/// The node that takes loads.
#[async_trait]
pub trait Loader: Send + Sync {
    fn authenticate(&self, user: &str, password: &str, peer: SocketAddr) -> Result<()>;

    /// Finds the table and checks that the label is free.
    async fn begin(&self, request: LoadRequest) -> Result<Box<dyn Load>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadRequest {
    pub database: String,
    pub table: String,
    pub label: String,
    /// How long the rows may take to arrive.
    pub timeout: Duration,
}

/// One load in progress. Dropping it aborts it.
#[async_trait]
pub trait Load: Send {
    fn id(&self) -> WriteId;

    /// What each row of the file holds, in order.
    fn columns(&self) -> Vec<Column>;

    /// Takes the next rows: one array for each of [`Load::columns`], with values that fit it.
    async fn write(&mut self, columns: Vec<ArrayRef>) -> Result<()>;

    async fn commit(self: Box<Self>) -> Result<()>;
}

//! What the protocol asks of the database behind it.

use std::net::SocketAddr;

use async_trait::async_trait;
use freshet_common::Result;
use freshet_common::backend::Batches;
use freshet_common::schema::ResultColumn;

#[async_trait]
pub trait Server: Send + Sync {
    /// Admits a client, or refuses it with the error that it is to see.
    async fn connect(&self, login: Login) -> Result<Box<dyn Session>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    pub connection_id: u32,
    pub user: String,
    pub database: Option<String>,
    pub peer: SocketAddr,
    /// The client offered a password that is not empty. It has not been checked.
    pub has_password: bool,
}

/// The state of one connection. It is dropped when the connection ends, however that happens, and
/// must then roll back whatever is open.
#[async_trait]
pub trait Session: Send {
    /// Runs one statement. The future is always polled to completion, even if the client leaves
    /// or the server shuts down. The batches of its response may be dropped unread.
    async fn query(&mut self, sql: &str) -> Result<Response>;

    async fn use_database(&mut self, name: &str) -> Result<()>;

    /// Rolls back and forgets variables. The current database stays.
    async fn reset(&mut self);

    /// The columns of a table in the current database, which shells use for completion.
    async fn table_columns(&mut self, table: &str) -> Result<Vec<ResultColumn>>;

    fn status(&self) -> Status;
}

pub enum Response {
    Done {
        affected_rows: u64,
        info: String,
    },
    /// There is at least one column, and each batch has one array for each.
    Rows {
        columns: Vec<ResultColumn>,
        batches: Batches,
    },
}

/// What every reply tells the client about its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub autocommit: bool,
    pub in_transaction: bool,
    pub warnings: u16,
}

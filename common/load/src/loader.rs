//! The requests that the node that takes a load makes of a frontend.

use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use freshet_client::write::{Commission, Receipt};
use freshet_env::execution::Execution;
use freshet_types::{DatabaseId, Error, Result, TableId, WriteId};
use serde::{Deserialize, Serialize};

use crate::Mapping;

/// The frontend's part of a load. The frontend is in this process, or is reached over gRPC. Each
/// call is safe to repeat, on any frontend.
#[async_trait]
pub trait Loader: Send + Sync {
    /// Checks a caller's login and privileges, for every HTTP route. It refuses with `AccessDenied`
    /// or `PrivilegeDenied`.
    async fn authorize(&self, caller: &Caller, need: &Need) -> Result<()>;

    /// Takes the label and plans the load. The label stays `RUNNING` until the guard is dropped.
    async fn begin(&self, request: &LoadRequest) -> Result<(Plan, Hold), Refusal>;

    /// Commits or prepares a staged load, and aborts it if that fails.
    async fn finish(&self, load: &StagedLoad) -> Result<(), Refusal>;

    /// Commits a prepared load, or aborts one that is prepared or running. Returns the load's id.
    async fn decide(&self, caller: &Caller, decision: &Decision) -> Result<WriteId>;
}

/// The credentials of an HTTP request. This type is not `Debug`, which keeps the password out of
/// logs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    pub user: String,
    pub password: String,
    pub peer: SocketAddr,
}

/// The access that a request needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Need {
    Login,
    /// Access to see a table's definition.
    See(TableName),
    Load(TableName),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoadRequest {
    pub id: WriteId,
    pub table: TableName,
    pub label: String,
    pub caller: Caller,
    /// The time within which the load must commit.
    pub timeout: Duration,
    pub mapping: MappingRequest,
}

impl LoadRequest {
    /// Returns the load's execution. Stopping it on the frontend also stops it on the node that
    /// takes the load.
    pub fn execution(&self) -> Execution {
        Execution::join(self.id.0)
    }
}

/// The headers that hold column names and SQL, which only a frontend can interpret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MappingRequest {
    pub columns: Option<String>,
    pub hidden_columns: Option<String>,
    pub filter: Option<String>,
    pub deletes: Deletes,
    pub sequence: Option<String>,
    pub is_partial: bool,
    /// The time zone to use instead of the frontend's.
    #[serde(default)]
    pub time_zone: Option<String>,
    /// Whether `partial_update_new_key_behavior` is `ERROR`.
    #[serde(default)]
    pub refuses_new_keys: bool,
}

/// Which rows delete their keys, besides those whose delete sign is set in the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Deletes {
    None,
    All,
    Where(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub database: DatabaseId,
    pub mapping: Mapping,
    /// The write that the frontend delegates to the loading node. Its input columns are the
    /// mapping's stored slots.
    #[serde(rename = "commission")]
    pub commission: Commission,
}

/// Keeps the label, and the snapshot that the plan was made from, until it is dropped. If the
/// frontend fails, both are released early. That is safe because the commit checks the label and
/// the replicas again.
pub type Hold = Box<dyn Send>;

/// A load whose rows are durable on the replicas, but not yet committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedLoad {
    pub database: DatabaseId,
    pub table: TableId,
    pub label: String,
    pub receipt: Receipt,
    /// The error to report for a new key, if the load is a partial update that cannot add keys.
    pub new_key_error: Option<Error>,
    pub is_two_phase: bool,
}

/// A request to commit or abort a two-phase load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub database: String,
    /// If it is given, a load of another table is not found.
    pub table: Option<String>,
    pub load: LoadName,
    pub is_commit: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LoadName {
    Id(WriteId),
    Label(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub error: Error,
    /// The label's status, if the load failed because its label is in use.
    pub label: Option<LabelStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum LabelStatus {
    Running,
    Precommitted,
    Finished,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, label: None }
    }
}

//! What the node that takes a load asks of a frontend.

use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use freshet_client::write::{Commission, Receipt};
use freshet_env::execution::Execution;
use freshet_types::{DatabaseId, Error, Result, TableId, WriteId};
use serde::{Deserialize, Serialize};

use crate::Mapping;

/// A frontend, in this process or behind gRPC. Each call is safe to repeat, on any frontend.
#[async_trait]
pub trait Loader: Send + Sync {
    /// The one check behind every HTTP route. It refuses with `AccessDenied` or `PrivilegeDenied`.
    async fn authorize(&self, caller: &Caller, need: &Need) -> Result<()>;

    /// Takes the label, and plans the load. The label is `RUNNING` until the hold is dropped.
    async fn begin(&self, request: &LoadRequest) -> Result<(Plan, Hold), Refusal>;

    /// Commits or prepares a staged load, or else aborts it.
    async fn finish(&self, load: &StagedLoad) -> Result<(), Refusal>;

    /// Commits a prepared load, or aborts one that is prepared or running, and gives its id.
    async fn decide(&self, caller: &Caller, decision: &Decision) -> Result<WriteId>;
}

/// It is not `Debug`, which keeps the password out of logs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    pub user: String,
    pub password: String,
    pub peer: SocketAddr,
}

/// What a caller asks to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Need {
    Login,
    /// To see a table's definition.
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
    /// Until it must have committed.
    pub timeout: Duration,
    pub mapping: MappingRequest,
}

impl LoadRequest {
    /// If it is stopped on the frontend, it is stopped on the node that takes the load too.
    pub fn execution(&self) -> Execution {
        Execution::join(self.id.0)
    }
}

/// The headers that hold names and SQL, which only a frontend can read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MappingRequest {
    pub columns: Option<String>,
    pub hidden_columns: Option<String>,
    pub filter: Option<String>,
    pub deletes: Deletes,
    pub sequence: Option<String>,
    pub is_partial: bool,
    /// In place of the frontend's.
    #[serde(default)]
    pub time_zone: Option<String>,
    /// `partial_update_new_key_behavior` is `ERROR`.
    #[serde(default)]
    pub refuses_new_keys: bool,
}

/// The rows that delete their keys, besides any whose delete sign is in the file.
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
    /// Its shape takes the mapping's stored slots.
    pub commission: Commission,
}

/// Keeps the label, and the snapshot that the plan was made from. If the frontend fails, both are
/// let go early: the commit checks the label and the replicas again.
pub type Hold = Box<dyn Send>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedLoad {
    pub database: DatabaseId,
    pub table: TableId,
    pub label: String,
    pub receipt: Receipt,
    /// Why it cannot add a key, if it is a partial update that cannot.
    pub new_key_error: Option<Error>,
    pub is_two_phase: bool,
}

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
    /// If the cause is that the label is in use.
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

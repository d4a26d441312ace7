//! The statements that define materialized views.

use freshet_types::RefreshMethod;
use sqlparser::ast::Query;

use crate::{DistributedByClause, EveryClause, PartitionByClause, Properties, QualifiedName};

#[derive(Clone, Debug, PartialEq)]
pub struct CreateMaterializedView {
    pub name: QualifiedName,
    pub if_not_exists: bool,
    /// A name and a comment for each of the query's columns, or nothing.
    pub columns: Vec<(String, String)>,
    pub is_deferred: bool,
    pub refresh: Option<RefreshClause>,
    pub storage: ViewStorageClauses,
    pub comment: String,
    pub properties: Properties,
    pub query: Box<Query>,
    /// The query as written, which [`crate::parse_query`] reads back.
    pub text: String,
}

/// The clauses that say how a view's rows are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ViewStorageClauses {
    /// The columns to sort by. They need not be unique.
    pub key: Vec<String>,
    pub partitioning: Option<ViewPartitioning>,
    pub distribution: Option<DistributedByClause>,
    /// The clauses as they were written.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ViewPartitioning {
    /// `PARTITION BY (column)`, which leaves the method to the server.
    Column(String),
    Clause(PartitionByClause),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefreshClause {
    pub method: Option<RefreshMethod>,
    pub trigger: Option<RefreshOnClause>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RefreshOnClause {
    Commit,
    Manual,
    /// The times, and their text.
    Schedule(EveryClause, String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AlterViewAction {
    Rename(String),
    /// It has a method, a trigger or both.
    Refresh(RefreshClause),
    SetProperties(Properties),
    /// `PAUSE` or `RESUME MATERIALIZED VIEW JOB`.
    SetPaused(bool),
}

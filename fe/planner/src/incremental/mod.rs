//! Incremental maintenance of materialized views: turns a view's query into plans that compute the
//! changes to its result from the changes to its tables.
//!
//! The algebra is that of Budiu and others, "DBSP" (VLDB 2023). A change is a row with a *sign*: +1
//! adds one copy of the row, and -1 takes one away. The changes to a relation are its *delta*.
//!
//! 1. `bind` binds the query once, over placeholders for its tables.
//! 2. `lower` rewrites it as `operator`s, whose deltas follow from those of their inputs, and
//!    `stateful` operators, which each keep a table. The last of those keeps the view's own rows.
//!    It also plans each `search`, by which a changed row finds its matches or its group.
//! 3. `run` builds the tables, or brings them up to date. It takes the stateful operators in order,
//!    and runs a few ordinary plans for each.
//!
//! The caller owns the tables and the transaction, and lends them as [`ViewTables`].

mod bind;
mod describe;
mod lower;
mod operator;
mod placeholder;
mod relations;
mod run;
mod search;
mod stateful;
mod step;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use freshet_exec::distributed::QueryCoordinator;
use freshet_types::Result;

pub use self::bind::BoundView;
pub use self::placeholder::SourcePlaceholder;
pub use self::run::{SourceChanges, ViewChanges};
use self::stateful::StatefulOperator;
use crate::QueryPlan;

/// A table that a maintenance plan reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ViewTable {
    Source(usize),
    State(usize),
    Result,
}

/// The columns of one of a view's own tables.
///
/// A table whose `key` has no column gets one more, after these, which holds a hash. With an empty
/// key the table has one row at most, and that column is its key. With no key at all it can hold
/// equal rows, and a row is found by that column.
#[derive(Clone, Debug)]
pub struct TableShape {
    pub columns: Vec<(String, DataType)>,
    pub key: Option<Vec<usize>>,
}

/// What a write does with the rows of its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ViewWrite {
    Insert,
    /// One more column says whether the row deletes its key.
    Upsert,
    /// Each row is the address of a stored row.
    Remove,
}

/// The tables of one refresh. Reads see the writes that have been made through it.
#[async_trait]
pub trait ViewTables: Send + Sync {
    /// A source has the columns of its placeholder. One of the view's own tables has the columns of
    /// its shape and its hash. If it has no key, the columns of a row's address follow.
    fn rows(&self, table: ViewTable) -> Result<Arc<dyn TableProvider>>;

    /// The key that the view's own table has. It need not be the one that the plan would choose.
    fn result_key(&self) -> Option<Vec<usize>>;

    fn coordinator(&self) -> Option<QueryCoordinator>;

    /// Returns the number of rows that the plan gave.
    async fn write(&mut self, table: ViewTable, write: ViewWrite, rows: QueryPlan) -> Result<u64>;
}

/// How one view is built and refreshed. It holds no table, so it serves any snapshot.
pub struct MaintenancePlan {
    /// Each reads only the tables of those before it. The last one writes the view's own table.
    operators: Vec<StatefulOperator>,
    lookups: BTreeSet<(ViewTable, Vec<usize>)>,
    fingerprint: OnceLock<u64>,
}

impl MaintenancePlan {
    pub fn state_tables(&self) -> impl Iterator<Item = TableShape> {
        let count = self.operators.len() - 1;
        self.operators[..count].iter().map(StatefulOperator::shape)
    }

    /// The positions of the result's columns that identify a row, if some are known to.
    pub fn result_key(&self) -> Option<Vec<usize>> {
        self.operators.last().and_then(|last| last.key.clone())
    }

    /// The columns by which a refresh searches each table, apart from its key and its hash.
    pub fn lookups(&self) -> impl Iterator<Item = &(ViewTable, Vec<usize>)> {
        self.lookups.iter()
    }
}

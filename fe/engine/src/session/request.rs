//! What a protocol server passes to a session, and what it learns about one.

use freshet_env::execution::Execution;
use freshet_types::schema::ResultColumn;
use freshet_types::value::ParameterValue;

use crate::client::ClientFiles;

pub struct StatementRequest<'a> {
    pub sql: &'a str,
    /// The parameters of a prepared statement, or `None` for a plain one.
    pub binding: Option<BoundParameters<'a>>,
    /// The execution is stopped by KILL, or when the client disconnects. The statement should then
    /// fail with nothing written, unless its commit has begun.
    pub execution: Execution,
    pub files: ClientFiles,
}

#[derive(Clone, Copy)]
pub struct BoundParameters<'a> {
    /// One for each `?`, in order.
    pub parameters: &'a [ParameterValue],
    /// The current database when the statement was prepared, which its names still refer to.
    pub database: Option<&'a str>,
}

pub struct StatementDescription {
    pub parameters: usize,
    /// The result's columns, if they are known before the parameters are. Each execution reports
    /// them again.
    pub columns: Vec<ResultColumn>,
}

/// What every reply tells the client about its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionStatus {
    pub autocommit: bool,
    pub in_transaction: bool,
    pub warnings: u64,
}

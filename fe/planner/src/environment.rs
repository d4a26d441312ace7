//! What a query can see of its session.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use freshet_env::execution::Execution;
use freshet_env::time_zone::TimeZone;
use freshet_functions::Warnings;
use freshet_types::{ClusterVersion, Result};

#[derive(Clone)]
pub struct Environment {
    pub database: Option<String>,
    /// The client's name and address, such as `root@127.0.0.1`.
    pub user: String,
    /// The account that it logged in to, such as `root@%`.
    pub account: String,
    pub connection_id: u32,
    pub version: String,
    pub time_zone: TimeZone,
    /// When the statement began.
    pub now: DateTime<Utc>,
    pub nesting_max: usize,
    /// The most rows in a batch.
    pub batch_size: usize,
    pub execution: Execution,
    pub variables: Arc<dyn Variables>,
    pub guesses: Guesses,
    pub require_version: Arc<RequireVersion>,
}

/// Fails, with the reason, if the cluster is not yet at the version that brings the named feature.
type RequireVersion = dyn Fn(ClusterVersion, &str) -> Result<()> + Send + Sync;

/// What comes of text that is not wholly the number or the date it is read as, and of a zero divisor.
#[derive(Clone)]
pub enum Guesses {
    /// As in cluster version 1, whose nodes could run neither of the others.
    Pass,
    Warn(Warnings),
    Fail,
}

/// Names arrive in lower case, without `@`, `session.`, `global.` or `local.`.
pub trait Variables: Send + Sync {
    /// The value of `@@name`.
    fn system(&self, name: &str) -> Result<ScalarValue>;

    /// The value of `@name`, which is NULL until it is set.
    fn user(&self, name: &str) -> ScalarValue;
}

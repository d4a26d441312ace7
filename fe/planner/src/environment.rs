//! What a query can see of its session.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use freshet_common::{Result, TimeZone};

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
    pub variables: Arc<dyn Variables>,
}

/// Names arrive in lower case, without `@`, `session.`, `global.` or `local.`.
pub trait Variables: Send + Sync {
    /// The value of `@@name`.
    fn system(&self, name: &str) -> Result<ScalarValue>;

    /// The value of `@name`, which is NULL until it is set.
    fn user(&self, name: &str) -> ScalarValue;
}

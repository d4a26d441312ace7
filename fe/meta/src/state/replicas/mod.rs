//! Backends, and keeping each tablet's replicas on them.
//!
//! The leader runs a repair loop. In each round it collects [`reports`] from the backends, has
//! [`repair`] plan what to do, and proposes the resulting [`steps`], which every frontend applies.
//! The same loop rebuilds lost replicas, drains decommissioned backends and balances the rest.

mod backends;
mod repair;
mod replication_num;
mod reports;
mod steps;
#[cfg(test)]
mod tests;

pub use self::backends::BackendEntry;
pub use self::reports::{ReplicaReports, ReportsByTablet};
pub use self::steps::RepairStep;

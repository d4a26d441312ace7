//! The entries of the Raft log. Every change to the metadata is one of these commands.

use std::sync::Arc;

use freshet_api::frontend::BackendAddress;
use freshet_types::{BackendId, ClusterId, ClusterVersion, Password, Tso};
use serde::{Deserialize, Serialize};

use super::backup::RestoreStep;
use super::binlog::Cleaning;
use super::commit::Commit;
use super::jobs::{Failure, Ticket};
use super::loads::Load;
use super::replicas::Step;
use super::streams::Consumption;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    /// The leader's clock.
    pub clock: Tso,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Commit(Commit),
    /// Notes where batches end that are about to be sent to a client, so that they can be repeated.
    RecordDelivery(Vec<Consumption>),
    /// Hands out ids ahead of the commit that uses them, so that rows can be staged into tablets
    /// which that same commit creates.
    ReserveIds {
        count: u64,
    },
    /// Names the cluster and makes its first account, unless it has a name.
    #[serde(rename = "Found")]
    Found {
        cluster: ClusterId,
        root_password: Password,
    },
    /// Every node supports this version.
    RaiseVersion(ClusterVersion),
    RegisterBackend {
        id: BackendId,
        address: BackendAddress,
    },
    ForgetFeed {
        backend: BackendId,
        through: Tso,
    },
    /// Starts to drain the backend at `HOST:PORT`, and any that had the address before it.
    Decommission {
        address: String,
    },
    Repair(Vec<Step>),
    /// Comes to [`Outcome::Overtaken`] if some of the records must now be kept.
    #[serde(rename = "Clean")]
    Clean(Cleaning),
    PrepareLoad(Arc<Load>),
    /// The load may be prepared, or only staged.
    AbortLoad(Arc<Load>),
    /// Notes that a job's run failed. If its commit is still on its way, that will be refused.
    FailRun(Ticket, Failure),
    /// Takes a TSO above `after`, the backup's. An earlier restore that is under way is given up.
    BeginRestore {
        after: Tso,
        /// It adds one database or table to a cluster that is in use.
        #[serde(default)]
        is_partial: bool,
    },
    /// A step of the restore that began at this TSO.
    Restore(Tso, RestoreStep),
    /// Drops the labels and the loads that have expired.
    ForgetLabels,
    /// Only takes a TSO.
    Tick,
}

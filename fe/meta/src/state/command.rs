//! The entries of the Raft log, and what applying one can come to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use freshet_api::frontend::BackendAddress;
use freshet_types::access::AccountName;
use freshet_types::partition::Bounds;
use freshet_types::{
    BackendId, ClusterId, ClusterVersion, DatabaseId, PartitionId, Password, ReplicaId, StreamId,
    TableId, TabletId, Tso, WriteId,
};
use serde::{Deserialize, Serialize};

use super::{
    AccountChange, Definition, Failure, Job, JobChange, Load, LoadCommit, OnTruncate, Position,
    Replica, SeekPoint, Step, Stream, Ticket, View,
};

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
    Clean(super::Cleaning),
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
    Restore(Tso, super::RestoreStep),
    /// Drops the labels and the loads that have expired.
    ForgetLabels,
    /// Only takes a TSO.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Applied(Tso),
    Reserved(Range<u64>),
    /// Nothing happened, because a tablet is not at the version that the commit requires.
    Overtaken,
    /// Nothing happened, because a partition that the commit writes or consumes was dropped.
    PartitionDropped,
    /// Nothing happened, because too few of a write's holders are still replicas.
    ReplicasMoved,
}

/// A transaction or a DDL statement. All of it happens at one TSO, or none of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_versions: Vec<(TabletId, Tso)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<Label>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consumptions: Vec<Consumption>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Change>,
    /// In the order of the statements.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub writes: Vec<StagedWrite>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<LoadCommit>,
    /// The run of a job that this is, with the rows that it wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<(Ticket, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedWrite {
    pub id: WriteId,
    pub deadline: Tso,
    /// Each tablet written, with the replicas that durably hold its share.
    pub shares: Vec<(TabletId, Vec<ReplicaId>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub database: DatabaseId,
    pub name: String,
    pub write: WriteId,
    pub keep: Duration,
}

/// One batch of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumption {
    pub stream: StreamId,
    /// The stream's, when the batch was read.
    pub generation: u64,
    pub moves: Vec<OffsetMove>,
    /// The batch is its partitions' whole rows, so it revives a stale stream.
    pub resets: bool,
    /// It stands for the whole table, so also for partitions that were added after it was read.
    pub resets_all: bool,
    /// The partitions that its PARTITION clauses named, in lower case. `None` is the whole stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetMove {
    pub partition: PartitionId,
    pub from: Position,
    pub to: Position,
}

/// A change to the catalog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    CreateDatabase {
        id: DatabaseId,
        name: String,
    },
    DropDatabase {
        name: String,
    },
    /// Drops it into the recycle bin.
    RecycleDatabase {
        name: String,
    },
    /// With no value, the database no longer has the property.
    SetDatabaseProperty {
        database: DatabaseId,
        key: String,
        value: Option<String>,
    },
    CreateTable {
        id: TableId,
        database: DatabaseId,
        name: String,
        definition: Arc<Definition>,
    },
    /// Fails with a conflict unless the table is still at `revision`.
    Redefine {
        table: TableId,
        revision: u64,
        definition: Arc<Definition>,
    },
    RenameTable {
        table: TableId,
        name: String,
    },
    /// Gives `replacement` the name of `table`, which takes the other name or is dropped.
    ReplaceTable {
        table: TableId,
        replacement: TableId,
        swap: bool,
        /// Even if either has streams, and with no recycle bin.
        #[serde(default)]
        force: bool,
    },
    DropTable(TableId),
    /// Drops it into the recycle bin.
    RecycleTable(TableId),
    /// Takes the database or table with this id out of the recycle bin.
    Recover {
        id: u64,
        name: String,
        /// The SQL texts of a renamed database's views and jobs, and each with the new name in it.
        rewritten: BTreeMap<String, String>,
    },
    /// Drops for good what has this id in the recycle bin.
    Purge(u64),
    AddPartitions {
        table: TableId,
        partitions: Vec<NewPartition>,
    },
    /// Each takes the place, and the name, of the partition that has its bounds.
    ReplacePartitions {
        table: TableId,
        partitions: Vec<NewPartition>,
        /// The deletes of the old rows take their LSNs from after this.
        #[serde(default)]
        after_lsn: Option<i64>,
    },
    RenamePartition {
        table: TableId,
        from: String,
        to: String,
    },
    DropPartition {
        table: TableId,
        name: String,
        /// As in [`Self::ReplacePartitions`].
        #[serde(default)]
        after_lsn: Option<i64>,
        /// It goes into the recycle bin.
        #[serde(default)]
        recycles: bool,
    },
    CreateView {
        database: DatabaseId,
        name: String,
        view: Arc<View>,
        replace: bool,
    },
    /// Fails with a conflict unless the view is still `old`.
    AlterView {
        database: DatabaseId,
        name: String,
        old: Arc<View>,
        new: Arc<View>,
    },
    DropView {
        database: DatabaseId,
        name: String,
    },
    CreateStream(Arc<Stream>),
    CommentStream {
        stream: StreamId,
        comment: String,
    },
    SetOnTruncate(StreamId, OnTruncate),
    SeekStream(StreamId, SeekPoint),
    DropStream(StreamId),
    CreateJob(Arc<Job>),
    /// Fails with a conflict unless the job is still as it has been `since`.
    ChangeJob {
        name: String,
        since: Tso,
        change: JobChange,
    },
    Account(AccountName, AccountChange),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewPartition {
    pub id: PartitionId,
    pub name: String,
    pub bounds: Bounds,
    pub tablets: Vec<(TabletId, Arc<[Replica]>)>,
}

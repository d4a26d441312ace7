//! The messages that keep a tablet's replicas in step: transfers of data between backends, replica
//! reports for the leader's repairs, and the checksums of a consistency check.

use std::sync::Arc;

use bytes::Bytes;
use freshet_types::schema::TableSchema;
use freshet_types::{Error, Result, TabletId, Tso, WriteId};
use futures::stream::BoxStream;

/// A stream of a tablet's stored data, from one backend to another or to a backup. Only backends
/// know its format.
pub type TabletTransfer = BoxStream<'static, Result<Bytes>>;

/// What the caller of [`super::Backend::fetch`] is missing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MissingData {
    /// The tablet's fragments of these committed or prepared writes. The peer sends those that it
    /// has, and fails if it does not have the first.
    Writes(Vec<WriteId>),
    /// The whole tablet, at this version or a later one.
    Version(Tso),
    /// The whole tablet exactly as a snapshot sees it, for a backup.
    Snapshot(TabletSnapshot),
}

/// Describes a tablet as of a snapshot that the caller holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TabletSnapshot {
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    /// Retention has purged the binlog records up to this TSO.
    pub purged: Tso,
}

/// One tablet's fragment of a two-phase load that is prepared and waits for its decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PreparedFragment {
    pub write: WriteId,
    pub tablet: TabletId,
    pub deadline: Tso,
}

/// A backend's report on its disk and its replicas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendReport {
    /// The backend's disk is too full to accept writes or copies of tablets.
    pub is_full: bool,
    /// The replicas that were asked about and that the backend knows, and every replica that is not
    /// healthy.
    pub replicas: Vec<ReplicaReport>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaReport {
    pub tablet: TabletId,
    pub health: ReplicaHealth,
    pub version: Tso,
    /// The version in the replica's manifest. The replica can recover this version without help
    /// from any other backend.
    pub saved_version: Tso,
    /// The TSO, as saved in the manifest, of the last feed entry that gave this backend the tablet
    /// or a commit to it. It tells a new replica from the remains of an earlier one on the same
    /// backend.
    pub saved_assigned_at: Tso,
    pub rows: u64,
    pub bytes: u64,
    /// The part of `bytes` that only the binlog needs.
    pub binlog_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaHealth {
    Healthy,
    /// The replica cannot apply its next commit until it gets data from a peer, or free disk space.
    /// Users see this state as `BEHIND`.
    Stalled,
    /// The replica is not read until it has been copied again from a peer.
    Damaged(Error),
}

/// Asks a backend to verify a replica's files, and to compute a checksum of what the replica holds
/// at a version.
#[derive(Clone, Debug, PartialEq)]
pub struct ChecksumRequest {
    pub tablet: TabletId,
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    /// Binlog records at or before this TSO are left out. Retention has purged them, and each
    /// replica deletes them at a different time.
    pub records_after: Tso,
}

/// A checksum of a replica's rows and binlog records. It is equal on replicas that agree on every
/// value, TSO and LSN, however their files are laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaChecksum {
    pub rows: CountAndHash,
    pub records: CountAndHash,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CountAndHash {
    pub count: u64,
    pub hash: u64,
}

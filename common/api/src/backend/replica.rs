//! What backends ask of each other to stay alike, and what they tell about their replicas.

use std::sync::Arc;

use bytes::Bytes;
use freshet_types::schema::TableSchema;
use freshet_types::{Error, Result, TabletId, Tso, WriteId};
use futures::stream::BoxStream;

/// Stored data on its way between backends. Only they know its format.
pub type Parcel = BoxStream<'static, Result<Bytes>>;

/// What a replica lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lack {
    /// Its shares of these committed or prepared writes. A peer sends those that it has, or fails if the first
    /// is not among them.
    Writes(Vec<WriteId>),
    /// The whole tablet, at this version or a later one.
    Version(Tso),
    /// The whole tablet as a snapshot has it, for a backup.
    Cut(Cut),
}

/// A tablet as it stands in a snapshot that the caller holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    /// Retention has taken the records up to this.
    pub cleaned: Tso,
}

/// One tablet's part of a two-phase load that waits for its decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PreparedShare {
    pub write: WriteId,
    pub tablet: TabletId,
    pub deadline: Tso,
}

/// A backend's account of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Its disk is too full to take writes or copies.
    pub is_full: bool,
    /// Those that were asked for and that it has heard of, and all that are not sound.
    pub replicas: Vec<ReplicaReport>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaReport {
    pub tablet: TabletId,
    pub health: Health,
    pub version: Tso,
    /// The version that its manifest holds, which depends on no other backend.
    pub saved_version: Tso,
    /// The last feed entry that its manifest has taken as a reason to keep the tablet.
    pub saved_claim: Tso,
    pub rows: u64,
    pub bytes: u64,
    /// Those of the bytes that only the binlog needs.
    pub binlog_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Sound,
    /// It cannot apply its next commit until it has data from a peer, or room on its disk.
    Behind,
    /// It is not read until it has been copied again.
    Damaged(Error),
}

/// A request to verify a replica's files, and to sum up what it holds at a version.
#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    pub tablet: TabletId,
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    /// Earlier records have been cleaned up, which each replica does in its own time.
    pub records_after: Tso,
}

/// Equal on replicas that agree on every value, TSO and LSN, however their files are laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub rows: Sum,
    pub records: Sum,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum {
    pub count: u64,
    pub hash: u64,
}

//! What a frontend asks of a backend: to stage rows, to scan tablets and to check for conflicts.

mod check;
mod filter;
mod link;
mod maintenance;
mod record_counts;
mod replica;
mod scan;
mod stage;

use async_trait::async_trait;
use freshet_types::{Result, TabletId, Tso, WriteId};
use futures::stream::BoxStream;

pub use check::{Check, Condition};
pub use filter::Filter;
pub use link::Link;
pub use maintenance::{Compaction, Weighing, Weight};
pub use record_counts::{Census, Count};
pub use replica::{
    Audit, Cut, Digest, Health, Lack, Parcel, PreparedShare, ReplicaReport, Report, Sum,
};
pub use scan::{Batches, ChangeMode, ChangeOp, RecordOp, Scan, ScanColumn, Source};
pub use stage::{
    ACTION_FIELD, Action, LSN_FIELD, REMOVED_LSN_FIELD, REMOVED_TSO_FIELD, StagePart, Tally, Write,
    WriteKind,
};

/// A backend, in this process or behind gRPC.
#[async_trait]
pub trait Backend: Send + Sync {
    fn link(&self) -> &Link;

    /// Takes this backend's shares of a write, and returns once they are durable. If `parts` ends
    /// without a seal, or the future is dropped before it, nothing is kept.
    async fn stage(&self, write: Write, parts: BoxStream<'static, StagePart>) -> Result<()>;

    /// Discards writes that will never commit. Unknown ids are ignored.
    async fn abort(&self, writes: Vec<WriteId>) -> Result<()>;

    /// Waits until the tablet has reached the scan's version, then reads it as of that version.
    async fn scan(&self, scan: Scan) -> Result<Batches>;

    /// About how many rows each scan would read. It waits only briefly for their versions.
    async fn estimate(&self, scans: Vec<Scan>) -> Result<Vec<u64>>;

    /// Waits as `scan` does, then tells whether the condition holds for each row of the write.
    async fn check(&self, check: Check) -> Result<bool>;

    /// Waits as `scan` does, then counts binlog records without reading their values.
    async fn count(&self, count: Count) -> Result<Census>;

    /// Moves everything applied so far from memory and the log into segment files.
    async fn flush(&self) -> Result<()>;

    /// Sends a peer what its replica of a tablet lacks.
    async fn fetch(&self, tablet: TabletId, lack: Lack) -> Result<Parcel>;

    /// Durably makes a tablet of the parcel that was fetched for a cut. The backend keeps it unless
    /// a feed entry after `since` drops it.
    async fn install(&self, tablet: TabletId, since: Tso, parcel: Parcel) -> Result<()>;

    /// Returns those of the shares that it holds durably, and starts to fetch the rest from peers.
    async fn carry(&self, shares: Vec<PreparedShare>) -> Result<Vec<PreparedShare>>;

    /// Tells how its replicas of these tablets stand, without waiting for any.
    async fn report(&self, tablets: Vec<TabletId>) -> Result<Report>;

    /// Waits as `scan` does, then reads all of a replica's files again.
    async fn audit(&self, audit: Audit) -> Result<Digest>;

    /// Waits as `scan` does, then sums up a window of the binlog.
    async fn weigh(&self, weighing: Weighing) -> Result<Weight>;

    /// Returns once the new files are in the manifests, and the unused old ones are deleted.
    async fn compact(&self, compaction: Compaction) -> Result<()>;
}

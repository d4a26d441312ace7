//! One replica of a tablet: its rows, its binlog, and the queue of commits that it has yet to
//! apply.
//!
//! `storage` queues a [`TabletOp`] for each feed entry that touches the tablet, and runs its
//! worker. The worker builds the next [`TabletState`] and publishes it. Scans, compaction and
//! replication read a published state, which never changes, so they do not hold up commits.
//!
//! # Rows and versions
//!
//! Rows lie in immutable sorted segments. A [`DataPart`] is a segment with a bitmap of its deleted
//! rows. A commit adds parts, marks the rows that it replaces as deleted (see `merge`), and records
//! its changes in a [`BinlogRun`]. Suppose that a commit at TSO 10 inserts keys 1 and 2, and one at
//! TSO 20 updates key 2:
//!
//! ```text
//! data parts                          binlog runs
//! TSO 10: (1, a)                      TSO 10: append (1, a)
//!         (2, b)  deleted at 20               append (2, b)
//! TSO 20: (2, c)                      TSO 20: update (2, c), before-image (2, b)
//! ```
//!
//! A reader at version 20 skips the deleted row. A reader at version 10 ignores the later part and
//! the later delete, and sees `(2, b)`. Once no snapshot older than 20 is left, the tablet forgets
//! when the row was deleted, and compaction may drop it. The binlog has its own copy of the
//! before-image, which lasts until retention purges it.
//!
//! # Invariants
//!
//! - Ops are done in TSO order, and a state holds only whole commits.
//! - In a Unique Key tablet, each key has at most one row that is not deleted.
//! - Replicas at the same version have the same rows, TSOs and LSNs, although their files may
//!   differ.
//! - A tablet has at most one *worker*. If an op cannot be done, it stays at the head of the queue
//!   and the tablet *stalls*. Replica recovery then stands in for the worker until it has resolved
//!   the [`StallReason`].
//!
//! # Crashes
//!
//! Applying a commit writes no manifest. Only a save does (see `save`), usually as part of a
//! checkpoint. A crash therefore takes the tablet back to its last manifest, and the log and the
//! feed rebuild the same rows. The files that the manifest names are kept until the next manifest
//! is durable. Newer files belong to nobody after a crash, and are deleted.

mod binlog;
mod bitmap;
mod conflict;
mod context;
mod group;
mod index;
mod index_backlog;
mod manifest;
mod memtable;
mod merge;
mod op;
mod part;
mod rewrite;
mod save;
mod schemas;
mod state;
mod worker;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, mem};

use freshet_api::backend::{ReplicaHealth, ReplicaReport};
use freshet_types::{Error, ErrorKind, Result, TabletId, Tso};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use binlog::{BinlogReader, BinlogRecord, BinlogRun, BinlogRunBuilder};
pub use bitmap::RowBitmap;
pub use conflict::condition_holds;
pub use context::ApplyContext;
pub use index::{PartIndex, TabletIndexes};
pub use index_backlog::IndexBacklog;
pub use manifest::TabletManifest;
pub use op::{FragmentsByWrite, StallReason, TabletOp, TabletOpKind};
pub use part::{CommitSpan, DataPart, RowVisibility};
pub use rewrite::{ROW_BYTES_MIN, RewrittenParts, SegmentRewriter};
pub use save::save_all;
pub use state::TabletState;
pub use worker::WorkerStatus;

use crate::resources::{MemoryCharge, MemoryUsage};
use crate::segment::SegmentStore;
use save::ManifestStatus;
use worker::ApplyRetry;

pub struct Tablet {
    id: TabletId,
    manifest: PathBuf,
    queue: Mutex<OpQueue>,
    /// Held while the next state is being built, so that only one thread changes the tablet at a
    /// time.
    writer: Mutex<TabletWriter>,
    view: watch::Sender<TabletView>,
    /// Held during a save. Lock it before `writer`.
    saved: Mutex<ManifestStatus>,
    retry: Mutex<Option<ApplyRetry>>,
    /// Held while the tablet's files are being compacted or repacked.
    pub compacting: Mutex<()>,
    /// Held while an index of one part is being built, so that it is not built twice.
    pub indexing: Mutex<()>,
    index_backlog: Arc<IndexBacklog>,
}

/// What readers see of a tablet.
#[derive(Clone)]
pub struct TabletView {
    pub state: Arc<TabletState>,
    pub health: ReplicaHealth,
    /// The state in the durable manifest. Holding it keeps the manifest's files from being deleted.
    saved: Option<Arc<TabletState>>,
}

#[derive(Default)]
struct OpQueue {
    ops: VecDeque<TabletOp>,
    /// The version that the tablet will have once the ops are done.
    target: Tso,
    /// The size of the queued ops, including those that are being applied.
    unapplied_bytes: u64,
    has_worker: bool,
}

struct TabletWriter {
    /// Counts the changes of state, so that a save can tell whether the manifest is out of date.
    changes: u64,
    memtable: MemoryCharge,
}

impl Tablet {
    /// Creates an empty tablet, whose memtable is charged to `memtables`.
    pub fn new(
        id: TabletId,
        manifest: PathBuf,
        memtables: &Arc<MemoryUsage>,
        index_backlog: &Arc<IndexBacklog>,
    ) -> Self {
        let view = TabletView {
            state: Arc::default(),
            health: ReplicaHealth::Healthy,
            saved: None,
        };
        Self {
            id,
            manifest,
            queue: Mutex::default(),
            writer: Mutex::new(TabletWriter {
                changes: 0,
                memtable: memtables.charge(0),
            }),
            saved: Mutex::default(),
            retry: Mutex::default(),
            view: watch::Sender::new(view),
            compacting: Mutex::default(),
            indexing: Mutex::default(),
            index_backlog: Arc::clone(index_backlog),
        }
    }

    /// Loads a tablet from its manifest. If that is damaged, the tablet is empty and marked as
    /// damaged.
    pub fn open(
        id: TabletId,
        manifest: PathBuf,
        memtables: &Arc<MemoryUsage>,
        index_backlog: &Arc<IndexBacklog>,
        segments: &SegmentStore,
    ) -> Result<Self> {
        let mut tablet = Self::new(id, manifest, memtables, index_backlog);
        let state = match manifest::load(&tablet.manifest, segments) {
            Ok(state) => Arc::new(state),
            Err(cause) if cause.kind == ErrorKind::Damaged => {
                tablet.mark_damaged(cause);
                Arc::default()
            }
            Err(cause) => return Err(cause),
        };
        tablet.queue.get_mut().target = state.version;
        tablet.view.send_modify(|view| {
            view.saved = Some(Arc::clone(&state));
            view.state = state;
        });
        Ok(tablet)
    }

    pub fn id(&self) -> TabletId {
        self.id
    }

    pub fn view(&self) -> TabletView {
        self.view.borrow().clone()
    }

    pub fn state(&self) -> Arc<TabletState> {
        Arc::clone(&self.view.borrow().state)
    }

    pub fn health(&self) -> ReplicaHealth {
        self.view.borrow().health.clone()
    }

    pub fn report(&self) -> ReplicaReport {
        let view = self.view();
        let saved = view.saved.filter(|saved| saved.dropped.is_none());
        let saved = saved.unwrap_or_default();
        ReplicaReport {
            tablet: self.id,
            health: view.health,
            version: view.state.version,
            saved_version: saved.version,
            saved_assigned_at: saved.assigned_at,
            rows: view.state.live_rows(),
            bytes: view.state.bytes(),
            binlog_bytes: view.state.binlog_bytes(),
        }
    }

    pub fn unapplied_bytes(&self) -> u64 {
        self.queue.lock().unapplied_bytes
    }

    /// Waits until every queued commit at or below `version` has been applied, or until `gives_up`
    /// returns true for the tablet's health.
    pub async fn caught_up(
        &self,
        version: Tso,
        gives_up: impl Fn(&ReplicaHealth) -> bool,
    ) -> TabletView {
        let target = version.min(self.queue.lock().target);
        let mut views = self.view.subscribe();
        let view = views.wait_for(|view| {
            view.state.version >= target || view.state.is_erased() || gives_up(&view.health)
        });
        view.await.expect("the tablet holds the sender").clone()
    }

    /// Queues an op. Returns true if the tablet had no worker, in which case the caller must start
    /// one.
    pub fn enqueue(&self, op: TabletOp) -> bool {
        let mut queue = self.queue.lock();
        queue.target = queue.target.max(op.version());
        queue.unapplied_bytes += op.bytes();
        queue.ops.push_back(op);
        !mem::replace(&mut queue.has_worker, true)
    }

    /// Returns true if the tablet had no worker, in which case the caller must start one.
    pub fn wake(&self) -> bool {
        !mem::replace(&mut self.queue.lock().has_worker, true)
    }

    /// Marks the tablet as damaged if any of its files is known to be damaged, and returns whether
    /// it did.
    pub fn look_for_damage(&self) -> bool {
        let damage = |state: &TabletState| state.segments().find_map(|file| file.damage().cloned());
        if damage(&self.state()).is_none() {
            return false;
        }
        // Look again under the lock, since a copy may be replacing those files.
        let _writer = self.writer.lock();
        damage(&self.state())
            .map(|cause| self.mark_damaged(cause))
            .is_some()
    }

    /// Gives queued commits the writes that they were missing.
    pub fn supply(&self, fragments: &FragmentsByWrite) {
        let _writer = self.writer.lock();
        let mut queue = self.queue.lock();
        let ops = queue.ops.iter_mut().take(op::OPS_AHEAD_MAX);
        ops.for_each(|op| op.supply(fragments));
    }

    /// Replaces the state with a peer's copy, unless the copy is older.
    pub fn install(&self, mut copy: TabletState) {
        let mut writer = self.writer.lock();
        let own = self.state();
        if copy.version < own.version {
            return;
        }
        (copy.assigned_at, copy.dropped) = (own.assigned_at, own.dropped);
        // The peer may not have heard of these indexes and purges yet.
        copy.set_indexes(own.indexes.clone());
        copy.purge_binlog(Tso::ZERO, own.purged_through);
        for (tso, through) in &own.pending_purges {
            copy.purge_binlog(*tso, *through);
        }
        self.replace(&mut writer, copy);
    }

    /// Changes how the state is stored, but not what it holds. It runs between two commits.
    pub fn edit(&self, context: ApplyContext, edit: impl FnOnce(&mut TabletState)) {
        let mut writer = self.writer.lock();
        let mut state = TabletState::clone(&self.state());
        // The edit may drop history from before the oldest snapshot, so the state must stop
        // offering it.
        state.trim_history(context.oldest_snapshot);
        edit(&mut state);
        writer.changes += 1;
        self.publish(&mut writer, state);
    }

    /// Erases a tablet that no longer belonged on this backend at `tso`, and discards its ops up
    /// to then. Unlike a drop, it does not wait for older snapshots to end.
    pub fn erase_now(&self, tso: Tso) {
        let mut writer = self.writer.lock();
        self.queue.lock().ops.retain(|op| op.tso > tso);
        let mut state = TabletState::clone(&self.state());
        state.dropped = Some(tso);
        state.erase();
        self.replace(&mut writer, state);
    }

    /// Whether nothing is left of the tablet, and a replay of the feed from `through` would bring
    /// nothing back.
    pub fn is_removable(&self, through: Tso) -> bool {
        let is_removable =
            |state: &TabletState| state.is_erased() && state.dropped <= Some(through);
        let view = self.view();
        is_removable(&view.state)
            && view.saved.is_none_or(|saved| is_removable(&saved))
            && !self.queue.lock().has_worker
    }

    /// Deletes the manifest of an erased tablet. That needs no sync: if a crash brings the manifest
    /// back, it names no file and is deleted again.
    pub fn remove_manifest(&self) -> Result<()> {
        if self.view().saved.is_some() {
            let removed = fs::remove_file(&self.manifest);
            removed.map_err(|cause| Error::io(self.manifest.display(), cause))?;
        }
        Ok(())
    }

    fn mark_damaged(&self, cause: Error) {
        *self.retry.lock() = None;
        if !matches!(self.health(), ReplicaHealth::Damaged(_)) {
            tracing::error!("the replica of tablet {} is damaged: {cause}", self.id);
            self.view
                .send_modify(|view| view.health = ReplicaHealth::Damaged(cause));
        }
    }

    fn publish(&self, writer: &mut TabletWriter, state: TabletState) {
        writer.memtable.set(state.footprint());
        let state = Arc::new(state);
        self.view
            .send_modify(|view| view.state = Arc::clone(&state));
        self.index_backlog.note(&state);
    }

    fn replace(&self, writer: &mut TabletWriter, state: TabletState) {
        writer.changes += 1;
        writer.memtable.set(state.footprint());
        *self.retry.lock() = None;
        self.view.send_modify(|view| {
            (view.state, view.health) = (Arc::new(state), ReplicaHealth::Healthy);
        });
        self.index_backlog.note(&self.state());
    }
}

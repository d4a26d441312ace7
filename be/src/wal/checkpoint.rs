//! The log's part in a checkpoint: it records the checkpoint, and purges the writes that it covers.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use freshet_env::durable::StoredFormat;
use freshet_types::{Result, TabletId, Tso, WriteId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{CHECKPOINT_BYTES, LoggedWrite, StagingArea, WriteStatus};
use crate::segment::SegmentStore;

const CHECKPOINT: StoredFormat = StoredFormat {
    name: "log checkpoint",
    tag: *b"FCKP",
    version: 2,
};

/// Where a restart resumes. `J` is a tablet's op, which the log stores but does not interpret.
#[derive(Serialize, Deserialize)]
pub struct WalCheckpoint<J> {
    /// Every feed entry at or below this TSO is in the tablets' manifests, or in `stalled`.
    pub through: Tso,
    /// The ops that stalled tablets have yet to do.
    pub stalled: Vec<(TabletId, Vec<J>)>,
}

impl<J: DeserializeOwned> WalCheckpoint<J> {
    pub(super) fn decode(stored: Option<Bytes>) -> Result<Self> {
        let empty = Self {
            through: Tso::ZERO,
            stalled: Vec::new(),
        };
        stored.map_or(Ok(empty), |bytes| CHECKPOINT.decode(&bytes))
    }
}

impl StagingArea {
    pub fn needs_checkpoint(&self) -> bool {
        let backlog_bytes = self.unstalled(*self.backlog_bytes.borrow());
        let inner = self.inner.lock();
        inner.fresh_bytes >= CHECKPOINT_BYTES
            || inner.fresh_record_bytes.max(backlog_bytes) >= self.record_bytes_per_checkpoint()
    }

    /// Starts a checkpoint. Returns the log index below which [`Self::finish_checkpoint`] may
    /// purge.
    pub fn begin_checkpoint(&self) -> u64 {
        let mut inner = self.inner.lock();
        (inner.fresh_bytes, inner.fresh_record_bytes) = (0, 0);
        inner.log.next_index()
    }

    /// Records a checkpoint whose manifests have been saved, and purges the log. `unapplied` are
    /// the writes that its stalled ops name, which must be kept.
    ///
    /// Writes that are still needed are first appended to the log again. An undecided write whose
    /// fragments average more than `spill_bytes` is moved into files, so that every checkpoint does
    /// not copy its rows.
    pub fn finish_checkpoint(
        &self,
        purge_below: u64,
        checkpoint: &WalCheckpoint<impl Serialize>,
        unapplied: &HashSet<WriteId>,
        segments: &SegmentStore,
        spill_bytes: usize,
    ) -> Result<()> {
        // Test the log first, so that retries against a failing log do not pile up records in it.
        let writable = self.inner.lock().log.sync();
        writable.wait_blocking()?;
        let through = checkpoint.through;
        let is_done = |id: &_, entry: &LoggedWrite| {
            matches!(entry.status, WriteStatus::Committed { tso, .. } if tso <= through)
                && !unapplied.contains(id)
        };
        let encoded = CHECKPOINT.encode(checkpoint);
        self.spill_large(segments, purge_below, spill_bytes)?;
        let synced = {
            let inner = &mut *self.inner.lock();
            if (purge_below, through) == (inner.purged_below, inner.durable_through) {
                return Ok(());
            }
            for (id, entry) in &mut inner.writes {
                if entry.index < purge_below && !is_done(id, entry) {
                    entry.index = inner.log.next_index();
                    inner.log.append(entry.record.clone());
                }
            }
            inner.log.checkpoint(encoded.into(), purge_below)
        };
        synced.wait_blocking()?;

        let mut inner = self.inner.lock();
        // A late write is awaited until the checkpoint after the one that covers its commit.
        let previous = inner.durable_through;
        inner.awaited.retain(|_, tso| *tso > previous);
        (inner.purged_below, inner.durable_through) = (purge_below, through);
        let mut done: Vec<_> = inner.writes.extract_if(|id, e| is_done(id, e)).collect();
        let done_bytes: usize = done.iter().map(|(_, entry)| entry.record.len()).sum();
        let stalled = unapplied.iter().filter_map(|id| inner.writes.get(id));
        let stalled_bytes = stalled.map(|entry| entry.record.len()).sum();
        self.stalled_bytes.store(stalled_bytes, Ordering::Relaxed);
        inner.recent.take_wanted(&mut done);
        drop(inner);
        self.backlog_bytes.send_modify(|bytes| *bytes -= done_bytes);
        Ok(())
    }
}

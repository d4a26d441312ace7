//! Takes a snapshot of a tablet at one version, for a backup.

use std::slice;

use arrow::array::RecordBatch;
use freshet_api::backend::TabletSnapshot;
use freshet_env::memory::batch_bytes;
use freshet_types::{ColumnId, Result, Tso, TsoRange};

use crate::segment::Segment;
use crate::storage::Storage;
use crate::tablet::{SegmentRewriter, TabletIndexes, TabletState};

impl Storage {
    /// Returns the state that the tablet would have if no commit had followed the snapshot's
    /// version. It blocks.
    ///
    /// Later rows only need to be marked as deleted. Later binlog records cannot be hidden that
    /// way, because records find their before-images by position. So the runs that reach past the
    /// version are rewritten.
    pub fn state_for_snapshot(
        &self,
        state: &TabletState,
        snapshot: TabletSnapshot,
    ) -> Result<TabletState> {
        let kept = TsoRange {
            after: snapshot.purged,
            through: snapshot.version,
        };
        state.check_kept(kept)?;
        let (memory_bytes_max, mut bytes) = (self.context().memtable_bytes, 0);
        let mut store = |batch: RecordBatch, _: &[ColumnId]| {
            bytes += batch_bytes(&batch);
            if bytes < memory_bytes_max {
                return Ok(Segment::in_memory(batch));
            }
            self.segments.disk.check_free_space()?;
            self.segments.write(&batch)
        };
        let mut rewriter = SegmentRewriter {
            schema: &snapshot.schema,
            segment_bytes: memory_bytes_max,
            store: &mut store,
        };
        let mut records = Vec::new();
        for run in state.runs_in(kept) {
            if run.span.last <= snapshot.version {
                records.push(run);
            } else {
                records.extend(rewriter.records(slice::from_ref(&run), kept)?);
                // Verify the input, or corrupt bytes would be copied under a fresh checksum.
                run.segments().try_for_each(Segment::verify)?;
            }
        }
        // Indexes would only make the backup larger, since the restored replicas can build them.
        let mut parts = state.parts_at(snapshot.version)?;
        parts.iter_mut().for_each(|part| part.indexes.clear());
        Ok(TabletState {
            indexes: TabletIndexes {
                since: Tso::ZERO,
                columns: snapshot.schema.index_columns(),
            },
            version: snapshot.version,
            schema: Some(snapshot.schema),
            tombstones_expired: state.tombstones_expired,
            oldest_version: snapshot.version,
            parts,
            // Saving the restored tablet sorts these runs.
            recent_runs: records,
            purged_through: snapshot.purged,
            ..TabletState::default()
        })
    }
}

//! A tablet's part in a backup: cutting it back to one version, and making a tablet of such a cut.

use std::slice;

use arrow::array::RecordBatch;
use freshet_api::backend::Cut;
use freshet_types::{ColumnId, Result, Window};

use crate::segment::{Segment, batch_bytes};
use crate::storage::Storage;
use crate::tablet::{Rewriter, State};

impl Storage {
    /// The state as if no commit had followed the cut. It blocks.
    ///
    /// Later rows are only marked dead. Later records cannot be, since before-images go by position,
    /// so the runs that reach past the cut are written again.
    pub fn cut(&self, state: &State, cut: Cut) -> Result<State> {
        let kept = Window {
            after: cut.cleaned,
            through: cut.version,
        };
        state.check_kept(kept)?;
        let (memory_bytes_max, mut bytes) = (self.context().memtable_bytes, 0);
        let mut keep = |batch: RecordBatch, _: &[ColumnId]| {
            bytes += batch_bytes(&batch);
            if bytes < memory_bytes_max {
                return Ok(Segment::in_memory(batch));
            }
            self.segments.disk.check_room()?;
            self.segments.write(&batch)
        };
        let mut rewriter = Rewriter {
            schema: &cut.schema,
            segment_bytes: memory_bytes_max,
            keep: &mut keep,
        };
        let mut records = Vec::new();
        for run in state.records_in(kept) {
            if run.span.last <= cut.version {
                records.push(run);
            } else {
                records.extend(rewriter.records(slice::from_ref(&run), kept)?);
                // Or bytes that have gone bad would get a fresh checksum.
                run.segments().try_for_each(Segment::verify)?;
            }
        }
        Ok(State {
            version: cut.version,
            schema: Some(cut.schema),
            tombstones_expired: state.tombstones_expired,
            floor: cut.version,
            parts: state.parts_at(cut.version)?,
            // Saving puts them in order.
            new_records: records,
            cleaned: cut.cleaned,
            ..State::default()
        })
    }
}

//! Frees shared segment files that are mostly unused.
//!
//! A shared file cannot be deleted while any tablet has a segment in it. So once less than half of
//! it is in use, each of those tablets copies its segments, byte for byte, to a new file. That
//! never copies more bytes than it frees.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_api::backend::ReplicaHealth;
use freshet_types::Result;

use crate::segment::Segment;
use crate::storage::Storage;
use crate::tablet::{Tablet, TabletState};

impl Storage {
    /// Copies a tablet's segments out of sparse files. As with a compaction, the old files remain
    /// until the next checkpoint.
    pub fn repack(&self, tablet: &Tablet) -> Result<()> {
        let (compacting, state) = (tablet.compacting.try_lock(), tablet.state());
        let is_damaged = matches!(tablet.health(), ReplicaHealth::Damaged(_));
        if compacting.is_none() || is_damaged || state.dropped.is_some() {
            return Ok(());
        }
        let mut copies = HashMap::new();
        let segments = state.segments().chain(state.index_segments());
        for segment in segments.filter(|it| it.is_in_sparse_file()) {
            if let Segment::File(stored) = segment
                && !copies.contains_key(&segment.id())
            {
                self.segments.disk.check_free_space()?;
                copies.insert(segment.id(), self.segments.repack(stored)?);
            }
        }
        if !copies.is_empty() {
            tablet.edit(self.context(), |state| {
                replace_segments(state, |old| copies.get(&old.id()).unwrap_or(old).clone());
            });
        }
        Ok(())
    }
}

fn replace_segments(state: &mut TabletState, new: impl Fn(&Segment) -> Segment) {
    for part in &mut state.parts {
        *part = part.map(&new);
    }
    let stored_runs = Arc::make_mut(&mut state.stored_runs);
    for run in stored_runs.iter_mut().chain(&mut state.recent_runs) {
        *run = run.map(&new);
    }
}

//! Saves tablets to their manifests, many at a time so that they share their syncs.
//!
//! The order matters for crashes: spill each memtable, sync the segments, replace each manifest,
//! and sync the manifests' directory. Only then do the tablets release the files that their old
//! manifests named. Commits have to wait only for the first step.

use std::sync::Arc;
use std::thread;

use freshet_types::{Result, TabletId, Tso};
use itertools::Itertools;
use parking_lot::MutexGuard;

use super::{ApplyContext, Tablet, TabletOp, TabletState, manifest, op};
use crate::resources::SyncedDirectory;

/// Each manifest needs a sync of its own, and a file system can combine syncs that run at once.
const PARALLEL_MANIFESTS_MAX: usize = 4;

/// What a tablet's manifest is known to hold.
#[derive(Default)]
pub(super) struct ManifestStatus {
    /// The value of [`TabletWriter::changes`](super::TabletWriter::changes) for the durable state.
    changes: u64,
    /// Later states that were written but not known to be synced. A crash could leave any of them
    /// in the manifest, so they are held to keep their files from being deleted.
    unsynced: Vec<Arc<TabletState>>,
}

/// A spilled state that is about to be written to its tablet's manifest.
struct PendingSave<'a> {
    tablet: &'a Tablet,
    saved: MutexGuard<'a, ManifestStatus>,
    state: Arc<TabletState>,
    changes: u64,
}

/// Applies and saves the ops queued so far, for a checkpoint of the feed at `through`. Returns the
/// ops up to `through` that stalled tablets could not do. A queue that outweighs `stalled_max`
/// is first shortened by [`op::collapse_into_copies`].
///
/// If one tablet cannot be saved the call fails, but the others are still saved.
pub fn save_all(
    tablets: &[Arc<Tablet>],
    manifests: &SyncedDirectory,
    through: Tso,
    stalled_max: usize,
    context: ApplyContext,
) -> Result<Vec<(TabletId, Vec<TabletOp>)>> {
    let (mut saves, mut stalled, mut outcome) = (Vec::new(), Vec::new(), Ok(()));
    // Every caller locks the tablets in this order, which prevents deadlocks.
    let tablets = tablets.iter().sorted_by_key(|tablet| tablet.id);
    for tablet in tablets.dedup_by(|one, other| Arc::ptr_eq(one, other)) {
        match tablet.begin_save(through, stalled_max, context) {
            Ok((save, ops)) => {
                saves.extend(save);
                stalled.extend((!ops.is_empty()).then(|| (tablet.id, ops)));
            }
            Err(cause) => outcome = Err(cause),
        }
    }
    if !saves.is_empty() {
        context.segments.sync()?;
        let (written, mut replaced) = (write_manifests(&saves), Vec::new());
        for (mut save, written) in saves.into_iter().zip(written) {
            match written {
                Ok(()) => {
                    save.saved.unsynced.push(Arc::clone(&save.state));
                    replaced.push(save);
                }
                Err(cause) => outcome = Err(cause),
            }
        }
        manifests.note_change();
        manifests.sync()?;
        replaced.into_iter().for_each(PendingSave::finish);
    }
    outcome.map(|()| stalled)
}

fn write_manifests(saves: &[PendingSave]) -> Vec<Result<()>> {
    let files = Vec::from_iter(saves.iter().map(|save| (save.tablet, &*save.state)));
    let write = |files: &[(&Tablet, &TabletState)]| {
        let each = files.iter();
        Vec::from_iter(each.map(|(tablet, state)| manifest::replace(&tablet.manifest, state)))
    };
    thread::scope(|scope| {
        let chunks = files.chunks(files.len().div_ceil(PARALLEL_MANIFESTS_MAX));
        let threads = Vec::from_iter(chunks.map(|files| scope.spawn(move || write(files))));
        let written = threads.into_iter().map(|thread| thread.join());
        written
            .flat_map(|it| it.expect("writing a manifest panicked"))
            .collect()
    })
}

impl Tablet {
    /// Applies the queue and spills the memtable. Returns what to save, unless the manifest is up
    /// to date, and the ops up to `through` that are still undone.
    fn begin_save(
        &self,
        through: Tso,
        stalled_max: usize,
        context: ApplyContext,
    ) -> Result<(Option<PendingSave<'_>>, Vec<TabletOp>)> {
        let saved = self.saved.lock();
        let mut writer = self.writer.lock();
        let stall = self.apply_queued(&mut writer, context);
        let mut state = TabletState::clone(&self.state());
        writer.changes += u64::from(state.trim_history(context.oldest_snapshot));
        state.spill(context.segments)?;
        self.publish(&mut writer, state);

        let (state, changes) = (self.state(), writer.changes);
        // An erased tablet that never had a manifest needs none to record its drop, since a replay
        // repeats either its whole life or none of it.
        let has_manifest = self.view().saved.is_some() || !saved.unsynced.is_empty();
        let is_due = changes != saved.changes && (has_manifest || !state.is_erased());
        let save = is_due.then_some(PendingSave {
            tablet: self,
            saved,
            state,
            changes,
        });

        let mut queue = self.queue.lock();
        if stall.is_some() && queue.ops.iter().map(TabletOp::weight).sum::<usize>() > stalled_max {
            op::collapse_into_copies(&mut queue.ops);
        }
        // A copy op may now stand for commits on both sides of `through`, and is then left out.
        // After a crash the tablet notices the gap in its versions, and asks for a copy anyway.
        let covered = queue.ops.iter().take_while(|op| op.tso <= through);
        Ok((save, covered.cloned().collect()))
    }
}

impl PendingSave<'_> {
    fn finish(mut self) {
        let state = Some(self.state);
        self.tablet.view.send_modify(|view| view.saved = state);
        *self.saved = ManifestStatus {
            changes: self.changes,
            unsynced: Vec::new(),
        };
    }
}

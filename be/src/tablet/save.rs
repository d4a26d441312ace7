//! Making tablets durable, many at a time so that they share their syncs.
//!
//! The order is: spill each memtable, sync the segments, replace each manifest, sync the manifests'
//! directory. Only then do the tablets let go of the files that their old manifests named. Commits
//! wait for the first step alone.

use std::sync::Arc;
use std::thread;

use freshet_types::{Result, TabletId, Tso};
use itertools::Itertools;
use parking_lot::MutexGuard;

use super::{Context, Job, State, Tablet, job, manifest};
use crate::resources::Directory;

/// Each manifest needs a sync of its own, and a file system can merge those that come together.
const PARALLEL_MANIFESTS_MAX: usize = 4;

/// What is known of a tablet's manifest. Whoever is saving the tablet holds this.
#[derive(Default)]
pub(super) struct Saved {
    /// The writer's count of changes, as of the state that is durable.
    changes: u64,
    /// Later states that the manifest may have. Holding them keeps the files that they name.
    unsynced: Vec<Arc<State>>,
}

/// A spilled state on its way into a tablet's manifest.
struct Save<'a> {
    tablet: &'a Tablet,
    saved: MutexGuard<'a, Saved>,
    state: Arc<State>,
    changes: u64,
}

/// Makes the jobs queued so far durable, for a checkpoint of the feed at `through`. Returns those
/// that could not be done, condensed for a tablet that has more than `stalled_max`.
///
/// A tablet that cannot be saved fails the call, but the others are saved all the same.
pub fn save_all(
    tablets: &[Arc<Tablet>],
    manifests: &Directory,
    through: Tso,
    stalled_max: usize,
    context: Context,
) -> Result<Vec<(TabletId, Vec<Job>)>> {
    let (mut saves, mut stalled, mut outcome) = (Vec::new(), Vec::new(), Ok(()));
    // Every caller takes the tablets' locks in this order.
    let tablets = tablets.iter().sorted_by_key(|tablet| tablet.id);
    for tablet in tablets.dedup_by(|one, other| Arc::ptr_eq(one, other)) {
        match tablet.begin_save(through, stalled_max, context) {
            Ok((save, jobs)) => {
                saves.extend(save);
                stalled.extend((!jobs.is_empty()).then(|| (tablet.id, jobs)));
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
        replaced.into_iter().for_each(Save::finish);
    }
    outcome.map(|()| stalled)
}

fn write_manifests(saves: &[Save]) -> Vec<Result<()>> {
    let files = Vec::from_iter(saves.iter().map(|save| (save.tablet, &*save.state)));
    let write = |files: &[(&Tablet, &State)]| {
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
    /// Gives no save if the manifest is up to date.
    fn begin_save(
        &self,
        through: Tso,
        stalled_max: usize,
        context: Context,
    ) -> Result<(Option<Save<'_>>, Vec<Job>)> {
        let saved = self.saved.lock();
        let mut writer = self.writer.lock();
        let need = self.apply_queued(&mut writer, context);
        let mut state = State::clone(&self.state());
        writer.changes += u64::from(state.fold(context.horizon));
        state.spill(context.segments)?;
        self.publish(&mut writer, state);

        let (state, changes) = (self.state(), writer.changes);
        // Without a manifest there is nothing to mark as dropped: a replay rebuilds all or nothing.
        let has_manifest = self.view().saved.is_some() || !saved.unsynced.is_empty();
        let is_due = changes != saved.changes && (has_manifest || !state.is_erased());
        let save = is_due.then_some(Save {
            tablet: self,
            saved,
            state,
            changes,
        });

        let mut queue = self.queue.lock();
        if need.is_some() && queue.jobs.len() > stalled_max {
            job::condense(&mut queue.jobs);
        }
        // If a copy now stands for commits on both sides of `through`, a replay finds the gap.
        let covered = queue.jobs.iter().take_while(|job| job.tso <= through);
        Ok((save, covered.cloned().collect()))
    }
}

impl Save<'_> {
    fn finish(mut self) {
        let state = Some(self.state);
        self.tablet.view.send_modify(|view| view.saved = state);
        *self.saved = Saved {
            changes: self.changes,
            unsynced: Vec::new(),
        };
    }
}

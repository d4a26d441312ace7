//! Compaction: rewriting a tablet's files into fewer, without the rows that nobody can see.
//!
//! A task reads an old state and writes new files with no lock held, while commits go on. It then
//! takes the tablet's writer only to swap the files in, and to mark the rows that have died since.
//! Each row keeps its values, TSO and LSN, so no answer changes, and each replica compacts in its own
//! time.
//!
//! The swap is not a durable step. The old manifest and its files stand until the next checkpoint
//! replaces it, and after a crash the new files belong to nobody and are swept.

mod choose;
mod repack;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use freshet_api::backend::{Compaction, Health};
use freshet_env::memory;
use freshet_types::{ColumnId, Result, Window, bail};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::resources::catch_panic;
use crate::segment::Segment;
use crate::storage::Storage;
use crate::tablet::{Copies, Part, RecordRun, Rewriter, State, Tablet};
use choose::{Inputs, Policy, Task};

/// A compacted segment is as large as this many memtables.
const SEGMENT_MEMTABLES: usize = 2;
/// Each row of a task takes 4 bytes of memory.
const TASK_ROWS_MAX: usize = 16 << 20;
/// Tablets that an order compacts at once.
const PARALLEL_TABLETS_MAX: usize = 2;
/// How soon a resting task notices that it must stop.
const NAP: Duration = Duration::from_millis(10);

/// Who wants a compaction, which decides how much is done and how fast.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// One task, which rests for as long as it works.
    Background,
    /// Everything, with no rest.
    Ordered,
}

/// New files that have yet to take the place of a task's inputs.
pub enum Rewritten {
    Parts(Vec<Part>, Copies),
    Runs(Vec<RecordRun>, Vec<RecordRun>),
}

impl Storage {
    /// Tablets take turns, one task each, and it sleeps once none has any.
    pub async fn keep_compacting(self: &Arc<Self>) -> Infallible {
        let mut is_busy = false;
        loop {
            if !is_busy {
                tokio::time::sleep(self.settings.compaction_interval).await;
            }
            let round = self.attempt(|storage| Ok(storage.compact_each_tablet()));
            is_busy = round.await.unwrap_or(false);
        }
    }

    /// Returns whether it did anything. A tablet that fails keeps no other from its turn.
    fn compact_each_tablet(&self) -> bool {
        let (stop, mut is_busy) = (&self.stopping, false);
        let (mut failures, mut first_failure) = (0, None);
        for tablet in self.all_tablets() {
            let outcome = catch_panic(|| {
                let compacted = self.compact(&tablet, Urgency::Background, stop);
                self.repack(&tablet).and(compacted)
            });
            match outcome {
                _ if stop.is_cancelled() => return false,
                Ok(has_compacted) => is_busy |= has_compacted,
                Err(cause) => {
                    failures += 1;
                    first_failure.get_or_insert((tablet.id(), cause));
                }
            }
        }
        if let Some((id, cause)) = first_failure {
            self.failures
                .compactions
                .fetch_add(failures, Ordering::Relaxed);
            tracing::warn!("tablet {id} was not compacted ({failures} in all): {cause}");
        }
        is_busy
    }

    /// Dropping the future stops the work, and keeps the tasks that are complete.
    pub async fn compact_now(self: &Arc<Self>, order: Compaction) -> Result<()> {
        self.hear_of(order.after).await?;
        self.raise_horizon(order.oldest_snapshot);
        self.attempt(Self::checkpoint).await?;
        let stop = self.stopping.child_token();
        let _stopper = stop.drop_guard_ref();
        let tablets = order.tablets.iter().filter_map(|id| self.tablet(*id));
        let compact = |tablet: Arc<Tablet>| {
            let stop = stop.clone();
            self.attempt(move |storage| match tablet.health() {
                Health::Damaged(cause) => Err(cause),
                _ => storage.compact(&tablet, Urgency::Ordered, &stop).map(drop),
            })
        };
        let tablets = stream::iter(Vec::from_iter(tablets)).map(Ok);
        (tablets.try_for_each_concurrent(PARALLEL_TABLETS_MAX, compact)).await?;
        self.attempt(Self::checkpoint).await
    }

    /// Returns whether there was anything to do. After an error the tablet is as good as before.
    pub fn compact(
        &self,
        tablet: &Tablet,
        urgency: Urgency,
        stop: &CancellationToken,
    ) -> Result<bool> {
        let compacting = match urgency {
            Urgency::Background => tablet.compacting.try_lock(),
            Urgency::Ordered => Some(tablet.compacting.lock()),
        };
        if compacting.is_none() || matches!(tablet.health(), Health::Damaged(_)) {
            return Ok(false);
        }
        let (state, tasks) = self.plan(tablet, urgency);
        let is_idle = tasks.is_empty();
        for task in tasks {
            let mut pace = Pace::new(urgency, stop);
            pace.rest()?;
            let rewritten = self.rewrite(&state, task, || pace.rest())?;
            tablet.edit(self.context(), |state| rewritten.swap_into(state));
        }
        Ok(!is_idle)
    }

    /// The tasks, with the state that they are about.
    pub fn plan(&self, tablet: &Tablet, urgency: Urgency) -> (State, Vec<Task>) {
        let policy = Policy {
            segment_bytes: self.segment_bytes(),
            quiet_through: self.position().minus(self.settings.compress_after),
            horizon: self.context().horizon,
            rows_max: TASK_ROWS_MAX.min(self.quotas.compaction() / size_of::<u32>()) as u64,
        };
        let mut state = State::clone(&tablet.state());
        state.fold(policy.horizon);
        let tasks = match urgency {
            Urgency::Background => Vec::from_iter(choose::next(&state, policy)),
            Urgency::Ordered => choose::all(&state, policy),
        };
        (state, tasks)
    }

    /// Writes a task's new files, and calls `pause` after each.
    pub fn rewrite(
        &self,
        state: &State,
        task: Task,
        mut pause: impl FnMut() -> Result<()>,
    ) -> Result<Rewritten> {
        let files: Vec<Segment> = task.inputs.segments().into_iter().cloned().collect();
        let rows = files.iter().map(|file| file.row_count() as usize);
        memory::check(0, rows.sum::<usize>() * size_of::<u32>())?;
        let disk = &self.segments.disk;
        disk.check_room_for(files.iter().map(Segment::file_bytes).sum())?;
        let verify = || files.iter().try_for_each(Segment::verify);
        verify()?;
        let mut keep = |batch: RecordBatch, searched: &[ColumnId]| {
            disk.check_room()?;
            let segment = match task.compresses {
                true => self.segments.write_compressed(&batch, searched)?,
                false => self.segments.write(&batch)?,
            };
            drop(batch);
            pause().map(|()| segment)
        };
        let mut rewriter = Rewriter {
            schema: state
                .schema
                .as_ref()
                .expect("a tablet with files has a schema"),
            segment_bytes: self.segment_bytes(),
            keep: &mut keep,
        };
        let rewritten = match task.inputs {
            Inputs::Parts(parts) => {
                let copies = rewriter.parts(&parts, state.tombstones_expired)?;
                Rewritten::Parts(parts, copies)
            }
            Inputs::Runs(runs) => {
                let kept = Window {
                    after: state.cleaned,
                    ..Window::ALL
                };
                let copies = rewriter.records(&runs, kept)?;
                Rewritten::Runs(runs, copies)
            }
        };
        // Or bytes that went bad meanwhile would get a fresh checksum.
        verify().map(|()| rewritten)
    }

    fn segment_bytes(&self) -> usize {
        SEGMENT_MEMTABLES * self.context().memtable_bytes
    }
}

impl Rewritten {
    /// The state may have lost inputs since: to retention, to a peer's copy, or as all their rows died.
    pub fn swap_into(self, state: &mut State) {
        match self {
            Self::Parts(inputs, copies) => {
                let ids: Vec<_> = inputs.iter().map(|part| part.segment.id()).collect();
                let present: HashMap<_, _> =
                    state.parts.iter().map(|it| (it.segment.id(), it)).collect();
                let outputs = copies.into_parts(ids.iter().map(|id| present.get(id).copied()));
                let ids = HashSet::<_>::from_iter(ids);
                let is_input = |part: &Part| ids.contains(&part.segment.id());
                // Keys are sought in the newest parts first, so these take their inputs' place.
                if let Some(place) = state.parts.iter().position(is_input) {
                    state.parts.retain(|part| !is_input(part));
                    state.parts.splice(place..place, outputs);
                }
            }
            Self::Runs(inputs, outputs) => {
                let is_input = |run: &RecordRun| inputs.iter().any(|input| input.is(run));
                let is_kept = |run: &&RecordRun| run.span.last > state.cleaned;
                let present = state.old_records.iter().filter(|run| is_input(run));
                if present.count() == inputs.iter().filter(is_kept).count() {
                    let outputs = outputs.iter().filter(is_kept).cloned();
                    let others = state.old_records.iter().filter(|run| !is_input(run));
                    let mut runs: Vec<_> = others.cloned().chain(outputs).collect();
                    runs.sort_by_key(|run| run.span.last);
                    state.old_records = Arc::new(runs);
                }
            }
        }
    }
}

/// Keeps a background task to half of one core.
struct Pace<'a> {
    urgency: Urgency,
    stop: &'a CancellationToken,
    working_since: Instant,
}

impl<'a> Pace<'a> {
    fn new(urgency: Urgency, stop: &'a CancellationToken) -> Self {
        Self {
            urgency,
            stop,
            working_since: Instant::now(),
        }
    }

    fn rest(&mut self) -> Result<()> {
        let mut rest = match self.urgency {
            Urgency::Background => self.working_since.elapsed(),
            Urgency::Ordered => Duration::ZERO,
        };
        while !rest.is_zero() && !self.stop.is_cancelled() {
            thread::sleep(rest.min(NAP));
            rest = rest.saturating_sub(NAP);
        }
        if self.stop.is_cancelled() {
            bail!(Unavailable, "the compaction was stopped");
        }
        self.working_since = Instant::now();
        Ok(())
    }
}

//! Compaction: rewrites a tablet's files into fewer, drops the rows that nobody can see, and
//! compresses cold data. The `service` runs it in the background, and when a frontend asks.
//! `indexing` builds secondary indexes in the same two ways.
//!
//! `choose` picks a task. The task reads an old state and writes new files while commits go on. It
//! then takes the tablet's writer lock only to swap the files in, and to mark the rows that were
//! deleted meanwhile. Each row keeps its values, TSO and LSN, so no query's answer changes and each
//! replica can compact in its own time.
//!
//! The swap is not durable. The old manifest and its files remain until the next checkpoint. After
//! a crash before then, the new files belong to nobody and are deleted.

mod choose;
mod indexing;
mod repack;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use freshet_api::backend::{CompactionGoal, CompactionRequest, ReplicaHealth};
use freshet_env::memory;
use freshet_types::{ColumnId, Result, TsoRange, bail};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::resources::catch_panic;
use crate::segment::Segment;
use crate::storage::Storage;
use crate::tablet::{BinlogRun, DataPart, RewrittenParts, SegmentRewriter, Tablet, TabletState};
use choose::{CompactionInputs, CompactionPolicy, CompactionTask};

/// The size of a compacted segment, as a multiple of a memtable's size.
const SEGMENT_MEMTABLES: usize = 2;
/// Bounds a task's memory, since each of its rows takes 4 bytes.
const TASK_ROWS_MAX: usize = 16 << 20;
/// The most tablets that a manual compaction works on at once.
const PARALLEL_TABLETS_MAX: usize = 2;
/// How often a pausing task checks whether it must stop.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Why a compaction runs, which decides how much it does and how fast.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CompactionMode {
    /// Does one task, and pauses for as long as it works.
    Background,
    /// Does everything, without pausing.
    Manual,
}

/// The inputs of a task, and the new files that have yet to replace them.
pub enum CompactionOutput {
    Parts(Vec<DataPart>, RewrittenParts),
    Runs(Vec<BinlogRun>, Vec<BinlogRun>),
}

impl Storage {
    /// Compacts for ever, one task for each tablet in each round. It sleeps after an idle round.
    pub async fn keep_compacting(self: &Arc<Self>) -> Infallible {
        let mut is_busy = false;
        loop {
            if !is_busy {
                tokio::time::sleep(self.settings.compaction_interval).await;
            }
            let round = self.run_blocking(|storage| Ok(storage.compact_each_tablet()));
            is_busy = round.await.unwrap_or(false);
        }
    }

    /// Runs one round, and returns whether it did anything.
    fn compact_each_tablet(&self) -> bool {
        let mut is_busy = false;
        self.for_each_tablet("compacted", |tablet| {
            let compacted = self.compact(tablet, CompactionMode::Background, &self.stopping);
            is_busy |= self.repack(tablet).and(compacted)?;
            Ok(())
        });
        is_busy && !self.stopping.is_cancelled()
    }

    /// Does background work on each tablet, and returns whether all of it was done. A failure on
    /// one tablet does not stop it, and is logged as that tablet not being `done`.
    fn for_each_tablet(&self, done: &str, mut work: impl FnMut(&Tablet) -> Result<()>) -> bool {
        let (mut failures, mut first_failure) = (0, None);
        for tablet in self.all_tablets() {
            match catch_panic(|| work(&tablet)) {
                _ if self.stopping.is_cancelled() => return false,
                Ok(()) => {}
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
            tracing::warn!("tablet {id} was not {done} ({failures} in all): {cause}");
        }
        failures == 0
    }

    /// Compacts or indexes the requested tablets in full. Dropping the future stops the work, but
    /// keeps the results of the tasks that are complete.
    pub async fn compact_now(self: &Arc<Self>, request: CompactionRequest) -> Result<()> {
        self.wait_for_feed(request.after).await?;
        self.raise_oldest_snapshot(request.oldest_snapshot);
        self.run_blocking(Self::checkpoint).await?;
        let stop = self.stopping.child_token();
        let _stopper = stop.drop_guard_ref();
        let tablets = request.tablets.iter().filter_map(|id| self.tablet(*id));
        let (goal, mode) = (request.goal, CompactionMode::Manual);
        let compact = |tablet: Arc<Tablet>| {
            let stop = stop.clone();
            self.run_blocking(move |storage| match tablet.health() {
                ReplicaHealth::Damaged(cause) => Err(cause),
                _ => {
                    if goal == CompactionGoal::Compressed {
                        storage.compact(&tablet, mode, &stop)?;
                    }
                    storage.build_indexes(&tablet, mode, &stop)
                }
            })
        };
        let tablets = stream::iter(Vec::from_iter(tablets)).map(Ok);
        (tablets.try_for_each_concurrent(PARALLEL_TABLETS_MAX, compact)).await?;
        self.run_blocking(Self::checkpoint).await
    }

    /// Compacts one tablet, and returns whether there was anything to do. An error does the tablet
    /// no harm.
    pub fn compact(
        &self,
        tablet: &Tablet,
        mode: CompactionMode,
        stop: &CancellationToken,
    ) -> Result<bool> {
        let compacting = match mode {
            CompactionMode::Background => tablet.compacting.try_lock(),
            CompactionMode::Manual => Some(tablet.compacting.lock()),
        };
        if compacting.is_none() || matches!(tablet.health(), ReplicaHealth::Damaged(_)) {
            return Ok(false);
        }
        let (state, tasks) = self.plan(tablet, mode);
        let is_idle = tasks.is_empty();
        for task in tasks {
            let mut throttle = CompactionThrottle::new(mode, stop);
            throttle.pause()?;
            let rewritten = self.rewrite(&state, task, || throttle.pause())?;
            tablet.edit(self.context(), |state| rewritten.swap_into(state));
        }
        Ok(!is_idle)
    }

    /// Chooses the tasks for a tablet, and returns them with the state that they were chosen from.
    pub fn plan(
        &self,
        tablet: &Tablet,
        mode: CompactionMode,
    ) -> (TabletState, Vec<CompactionTask>) {
        let policy = CompactionPolicy {
            segment_bytes: self.segment_bytes(),
            cold_through: self.feed_position().minus(self.settings.compress_after),
            oldest_snapshot: self.context().oldest_snapshot,
            rows_max: TASK_ROWS_MAX.min(self.quotas.compaction() / size_of::<u32>()) as u64,
        };
        let mut state = TabletState::clone(&tablet.state());
        state.trim_history(policy.oldest_snapshot);
        let tasks = match mode {
            CompactionMode::Background => Vec::from_iter(choose::next(&state, policy)),
            CompactionMode::Manual => choose::all(&state, policy),
        };
        (state, tasks)
    }

    /// Writes a task's new files, and calls `pause` after each of them.
    pub fn rewrite(
        &self,
        state: &TabletState,
        task: CompactionTask,
        mut pause: impl FnMut() -> Result<()>,
    ) -> Result<CompactionOutput> {
        let files: Vec<Segment> = task.inputs.segments().into_iter().cloned().collect();
        let rows = files.iter().map(|file| file.row_count() as usize);
        memory::check(0, rows.sum::<usize>() * size_of::<u32>())?;
        let disk = &self.segments.disk;
        disk.check_free_space_for(files.iter().map(Segment::file_bytes).sum())?;
        let verify = || files.iter().try_for_each(Segment::verify);
        verify()?;
        let mut store = |batch: RecordBatch, searched: &[ColumnId]| {
            disk.check_free_space()?;
            let segment = match task.compresses {
                true => self.segments.write_compressed(&batch, searched)?,
                false => self.segments.write(&batch)?,
            };
            drop(batch);
            pause().map(|()| segment)
        };
        let mut rewriter = SegmentRewriter {
            schema: state
                .schema
                .as_ref()
                .expect("a tablet with files has a schema"),
            segment_bytes: self.segment_bytes(),
            store: &mut store,
        };
        let rewritten = match task.inputs {
            CompactionInputs::Parts(parts) => {
                let mut copies = rewriter.parts(&parts, state.tombstones_expired)?;
                self.index_rewritten(state, &mut copies, &mut pause)?;
                CompactionOutput::Parts(parts, copies)
            }
            CompactionInputs::Runs(runs) => {
                let kept = TsoRange {
                    after: state.purged_through,
                    ..TsoRange::ALL
                };
                let copies = rewriter.records(&runs, kept)?;
                CompactionOutput::Runs(runs, copies)
            }
        };
        // Verify the inputs again, or bytes that went bad meanwhile would get a fresh checksum.
        verify().map(|()| rewritten)
    }

    fn segment_bytes(&self) -> usize {
        SEGMENT_MEMTABLES * self.context().memtable_bytes
    }
}

impl CompactionOutput {
    /// Replaces the inputs with the new files. The state may have lost some inputs meanwhile,
    /// through retention, a copy from a peer, or the deletion of all their rows.
    pub fn swap_into(self, state: &mut TabletState) {
        match self {
            Self::Parts(inputs, copies) => {
                let ids: Vec<_> = inputs.iter().map(|part| part.segment.id()).collect();
                let present: HashMap<_, _> =
                    state.parts.iter().map(|it| (it.segment.id(), it)).collect();
                let outputs = copies.into_parts(ids.iter().map(|id| present.get(id).copied()));
                let ids = HashSet::<_>::from_iter(ids);
                let is_input = |part: &DataPart| ids.contains(&part.segment.id());
                // Keys are sought in the newest parts first, so the outputs take the position of
                // their inputs.
                if let Some(place) = state.parts.iter().position(is_input) {
                    state.parts.retain(|part| !is_input(part));
                    state.parts.splice(place..place, outputs);
                    state.discard_useless_indexes();
                }
            }
            Self::Runs(inputs, outputs) => {
                let is_input = |run: &BinlogRun| inputs.iter().any(|input| input.is(run));
                let is_kept = |run: &&BinlogRun| run.span.last > state.purged_through;
                let present = state.stored_runs.iter().filter(|run| is_input(run));
                if present.count() == inputs.iter().filter(is_kept).count() {
                    let outputs = outputs.iter().filter(is_kept).cloned();
                    let others = state.stored_runs.iter().filter(|run| !is_input(run));
                    let mut runs: Vec<_> = others.cloned().chain(outputs).collect();
                    runs.sort_by_key(|run| run.span.last);
                    state.stored_runs = Arc::new(runs);
                }
            }
        }
    }
}

/// Limits a background task to half of one core.
struct CompactionThrottle<'a> {
    mode: CompactionMode,
    stop: &'a CancellationToken,
    working_since: Instant,
}

impl<'a> CompactionThrottle<'a> {
    fn new(mode: CompactionMode, stop: &'a CancellationToken) -> Self {
        Self {
            mode,
            stop,
            working_since: Instant::now(),
        }
    }

    fn pause(&mut self) -> Result<()> {
        let mut idle = match self.mode {
            CompactionMode::Background => self.working_since.elapsed(),
            CompactionMode::Manual => Duration::ZERO,
        };
        while !idle.is_zero() && !self.stop.is_cancelled() {
            thread::sleep(idle.min(STOP_POLL_INTERVAL));
            idle = idle.saturating_sub(STOP_POLL_INTERVAL);
        }
        if self.stop.is_cancelled() {
            bail!(Unavailable, "the compaction was stopped");
        }
        self.working_since = Instant::now();
        Ok(())
    }
}

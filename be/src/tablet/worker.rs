//! A tablet's worker, which applies its queued ops and publishes the new states.
//!
//! No failure here stops the node. A commit that fails or panics stays queued, and its replica is
//! marked as damaged. The replica is then copied from a peer. Until that succeeds, it tries the
//! commit again at growing intervals.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use freshet_api::backend::ReplicaHealth;
use freshet_types::{Error, ErrorKind, Result, error};
use parking_lot::MutexGuard;

use super::group::apply_group;
use super::{ApplyContext, StallReason, Tablet, TabletOp, TabletState, TabletWriter, op};
use crate::resources::catch_panic;

/// A state is published after at most this many ops or groups of ops, so that readers see a
/// backlog shrink.
const OPS_PER_STATE_MAX: usize = 64;
/// The pause before a failed commit is tried again. It doubles with each failure.
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);
/// The most inline rows that a reader applies by itself, as `TabletCommit::inline_bytes` counts
/// them, and the most of the memtable that it merges.
const QUICK_BYTES_MAX: usize = 128 << 10;
/// A memtable with more segments than this needs the larger merges that only a worker makes.
const QUICK_SEGMENTS_MAX: usize = 32;
/// How long a reader waits for another that is applying commits.
const QUICK_LOCK_WAIT: Duration = Duration::from_micros(200);

/// Tells the thread that ran [`Tablet::work`] whether to run it again.
pub enum WorkerStatus {
    Continue,
    Idle,
    Stalled(StallReason),
}

/// When to retry a commit that failed although no file is damaged.
#[derive(Clone, Copy)]
pub(super) struct ApplyRetry {
    failed_at: Instant,
    pause: Duration,
}

impl Tablet {
    /// Applies the ops that are queued now.
    pub fn work(&self, context: ApplyContext) -> WorkerStatus {
        let mut writer = self.writer.lock();
        let progress = match self.apply_queued(&mut writer, context) {
            Some(stall) => WorkerStatus::Stalled(stall),
            None => {
                let mut queue = self.queue.lock();
                queue.has_worker = !queue.ops.is_empty();
                match queue.has_worker {
                    true => WorkerStatus::Continue,
                    false => WorkerStatus::Idle,
                }
            }
        };
        // Unlock fairly, so that a waiting checkpoint gets the lock however busy the tablet is.
        MutexGuard::unlock_fair(writer);
        progress
    }

    /// Applies the queue on the caller's thread, if it holds only a few inline commits and no file
    /// has to be read or written. That takes less time than waking a worker. The tablet's worker
    /// stays responsible for whatever is left.
    pub fn apply_if_quick(&self, context: ApplyContext) {
        let Some(mut writer) = self.writer.try_lock_for(QUICK_LOCK_WAIT) else {
            return;
        };
        let ops = {
            let mut queue = self.queue.lock();
            let bytes = queue.ops.iter().try_fold(0, |bytes, op| {
                let commit = op.as_inline_commit().filter(|it| it.schema.is_none())?;
                Some(bytes + commit.inline_bytes()).filter(|bytes| *bytes <= QUICK_BYTES_MAX)
            });
            match bytes {
                Some(bytes @ 1..) if self.has_room_for(bytes, context) => mem::take(&mut queue.ops),
                _ => return,
            }
        };
        let context = ApplyContext {
            merged_bytes_max: QUICK_BYTES_MAX,
            ..context
        };
        self.apply_taken(ops, &mut writer, context);
    }

    /// Whether rows of this size can be applied in memory alone.
    fn has_room_for(&self, bytes: usize, context: ApplyContext) -> bool {
        let view = self.view();
        let (parts, runs) = (&view.state.parts, &view.state.recent_runs);
        let in_memory = parts.iter().filter(|part| !part.segment.is_file()).count();
        view.health == ReplicaHealth::Healthy
            && context.footprint_max.is_none()
            && in_memory.max(runs.len()) <= QUICK_SEGMENTS_MAX
            && parts.iter().all(|part| part.segment.is_loaded())
            // A row is kept as a row, as a record and as the before-image of the next.
            && view.state.heap_bytes() + 3 * bytes < context.memtable_bytes
    }

    /// Returns false while the replica is damaged, unless it is time to retry its failed commit.
    pub fn can_work(&self) -> bool {
        let is_due = |retry: ApplyRetry| retry.failed_at.elapsed() >= retry.pause;
        !matches!(self.health(), ReplicaHealth::Damaged(_)) || self.retry.lock().is_some_and(is_due)
    }

    /// Applies the queue and updates the tablet's health. Returns why it stalled, if it did.
    pub(super) fn apply_queued(
        &self,
        writer: &mut TabletWriter,
        context: ApplyContext,
    ) -> Option<StallReason> {
        if !self.can_work() {
            return Some(StallReason::Damaged);
        }
        let ops = mem::take(&mut self.queue.lock().ops);
        self.apply_taken(ops, writer, context)
    }

    /// Applies ops that were taken out of the queue, and puts back those that it could not do.
    fn apply_taken(
        &self,
        mut ops: VecDeque<TabletOp>,
        writer: &mut TabletWriter,
        context: ApplyContext,
    ) -> Option<StallReason> {
        let retry = self.retry.lock().take();
        let stall = match catch_panic(|| self.apply(&mut ops, writer, context)) {
            Ok(Some(StallReason::MissingWrites(_, version))) => Some(StallReason::MissingWrites(
                op::missing_writes(&ops),
                version,
            )),
            Ok(stall) => stall,
            Err(cause) if cause.kind == ErrorKind::Damaged => {
                self.mark_damaged(cause);
                Some(StallReason::Damaged)
            }
            Err(cause) if context.segments.disk.is_out_of_space(&cause) => {
                Some(StallReason::DiskFull)
            }
            Err(cause) => {
                context.failures.fetch_add(1, Ordering::Relaxed);
                self.note_failure(&cause, retry);
                Some(StallReason::Damaged)
            }
        };
        let mut queue = self.queue.lock();
        if !ops.is_empty() {
            ops.append(&mut queue.ops);
            queue.ops = ops;
        }
        queue.unapplied_bytes = queue.ops.iter().map(TabletOp::bytes).sum();
        drop(queue);
        let health = stall
            .as_ref()
            .map_or(ReplicaHealth::Healthy, |_| ReplicaHealth::Stalled);
        if stall != Some(StallReason::Damaged) && health != self.health() {
            self.view.send_modify(|view| view.health = health);
        }
        stall
    }

    fn note_failure(&self, cause: &Error, last: Option<ApplyRetry>) {
        let id = self.id;
        if last.is_some() {
            tracing::warn!("tablet {id} has failed again to apply a commit: {cause}");
        }
        self.mark_damaged(error!(
            Damaged,
            "tablet {id} cannot apply a commit: {cause}"
        ));
        *self.retry.lock() = Some(ApplyRetry {
            failed_at: Instant::now(),
            pause: last.map_or(RETRY_PAUSE_MIN, |last| RETRY_PAUSE_MAX.min(2 * last.pause)),
        });
    }

    /// Runs ops until one stalls. An op leaves the queue only together with the publication of its
    /// effect, so an error loses no op.
    fn apply(
        &self,
        ops: &mut VecDeque<TabletOp>,
        writer: &mut TabletWriter,
        context: ApplyContext,
    ) -> Result<Option<StallReason>> {
        let mut stall = None;
        while stall.is_none() && !ops.is_empty() {
            let mut state = TabletState::clone(&self.state());
            state.trim_history(context.oldest_snapshot);
            let mut done = 0;
            for _ in 0..OPS_PER_STATE_MAX {
                done += match apply_group(ops, done, &mut state, context)? {
                    0 => {
                        stall = ops[done].run(&mut state, context)?;
                        usize::from(stall.is_none())
                    }
                    grouped => grouped,
                };
                if stall.is_some() || done == ops.len() {
                    break;
                }
            }
            ops.drain(..done);
            writer.changes += 1;
            self.publish(writer, state);
        }
        Ok(stall)
    }
}

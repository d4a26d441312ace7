//! Applying a tablet's queued jobs.
//!
//! No failure here stops the node. A commit that fails or panics stays queued, and its replica is
//! marked as damaged. The replica is then copied from a peer, or else tries the commit again.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use freshet_api::backend::Health;
use freshet_types::{Error, ErrorKind, Result, error};
use parking_lot::MutexGuard;

use super::{Context, Job, Need, State, Tablet, Writer, job};
use crate::resources::catch_panic;

/// Readers see a backlog's progress after at most this many jobs.
const JOBS_PER_STATE_MAX: usize = 64;
/// Before a commit that failed is tried again. It doubles with each failure.
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);

/// What the worker must do next.
pub enum Progress {
    Continue,
    Stop,
    Stalled(Need),
}

/// When to try again a commit that failed although no file is damaged.
#[derive(Clone, Copy)]
pub(super) struct Retry {
    failed_at: Instant,
    pause: Duration,
}

impl Tablet {
    /// Applies the jobs that are queued now.
    pub fn work(&self, context: Context) -> Progress {
        let mut writer = self.writer.lock();
        let progress = match self.apply_queued(&mut writer, context) {
            Some(need) => Progress::Stalled(need),
            None => {
                let mut queue = self.queue.lock();
                queue.has_worker = !queue.jobs.is_empty();
                match queue.has_worker {
                    true => Progress::Continue,
                    false => Progress::Stop,
                }
            }
        };
        // A checkpoint that waits must get its turn, however busy the tablet is.
        MutexGuard::unlock_fair(writer);
        progress
    }

    /// False while the replica is damaged, unless it is time to try its commit again.
    pub fn can_work(&self) -> bool {
        let is_due = |retry: Retry| retry.failed_at.elapsed() >= retry.pause;
        !matches!(self.health(), Health::Damaged(_)) || self.retry.lock().is_some_and(is_due)
    }

    pub(super) fn apply_queued(&self, writer: &mut Writer, context: Context) -> Option<Need> {
        if !self.can_work() {
            return Some(Need::Replacement);
        }
        let retry = self.retry.lock().take();
        let mut jobs = mem::take(&mut self.queue.lock().jobs);
        let need = match catch_panic(|| self.apply(&mut jobs, writer, context)) {
            Ok(Some(Need::Writes(_, version))) => {
                Some(Need::Writes(job::missing_writes(&jobs), version))
            }
            Ok(need) => need,
            Err(cause) if cause.kind == ErrorKind::Damaged => {
                self.mark_damaged(cause);
                Some(Need::Replacement)
            }
            Err(cause) if context.segments.disk.explains(&cause) => Some(Need::Room),
            Err(cause) => {
                context.failures.fetch_add(1, Ordering::Relaxed);
                self.note_failure(&cause, retry);
                Some(Need::Replacement)
            }
        };
        let mut queue = self.queue.lock();
        if !jobs.is_empty() {
            jobs.append(&mut queue.jobs);
            queue.jobs = jobs;
        }
        queue.unapplied_bytes = queue.jobs.iter().map(Job::bytes).sum();
        drop(queue);
        let health = need.as_ref().map_or(Health::Sound, |_| Health::Behind);
        if need != Some(Need::Replacement) && health != self.health() {
            self.view.send_modify(|view| view.health = health);
        }
        need
    }

    fn note_failure(&self, cause: &Error, last: Option<Retry>) {
        let id = self.id;
        if last.is_some() {
            tracing::warn!("tablet {id} has failed again to apply a commit: {cause}");
        }
        self.mark_damaged(error!(
            Damaged,
            "tablet {id} cannot apply a commit: {cause}"
        ));
        *self.retry.lock() = Some(Retry {
            failed_at: Instant::now(),
            pause: last.map_or(RETRY_PAUSE_MIN, |last| RETRY_PAUSE_MAX.min(2 * last.pause)),
        });
    }

    /// Takes off the queue only the jobs whose effect has been published.
    fn apply(
        &self,
        jobs: &mut VecDeque<Job>,
        writer: &mut Writer,
        context: Context,
    ) -> Result<Option<Need>> {
        let mut need = None;
        while need.is_none() && !jobs.is_empty() {
            let mut state = State::clone(&self.state());
            state.fold(context.horizon);
            let mut done = 0;
            while need.is_none() && done < jobs.len().min(JOBS_PER_STATE_MAX) {
                need = jobs[done].run(&mut state, context)?;
                done += usize::from(need.is_none());
            }
            jobs.drain(..done);
            writer.changes += 1;
            self.publish(writer, state);
        }
        Ok(need)
    }
}

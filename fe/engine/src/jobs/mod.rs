//! The job scheduler, which runs on the leader and keeps one task for each running job.
//!
//! Having one task only avoids wasted work. What makes a run safe is the job run token in its
//! commit, which the metadata accepts once. `ddl/job.rs` has the statements that define jobs.

mod admission;
mod runner;

use std::collections::HashMap;
use std::sync::Arc;

use freshet_meta::JobStatus;
use futures::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use crate::engine::Engine;

/// Runs jobs whenever this frontend leads. Dropping the future stops every run. The future is boxed
/// so that the statements' code is compiled here, and not again in the caller's crate.
pub fn run_jobs(engine: &Arc<Engine>) -> BoxFuture<'_, ()> {
    Box::pin(schedule(engine))
}

async fn schedule(engine: &Arc<Engine>) {
    let mut tasks = HashMap::new();
    loop {
        let (leads, state) = (
            engine.cluster.meta.is_leader(),
            engine.cluster.meta.latest(),
        );
        let mut old = std::mem::take(&mut tasks);
        for job in state
            .jobs()
            .filter(|job| leads && job.status == JobStatus::Running)
        {
            let key = (job.name.clone(), job.since);
            let task = old.remove(&key).unwrap_or_else(|| {
                AbortOnDropHandle::new(tokio::spawn(runner::run(engine.clone(), job.clone())))
            });
            tasks.insert(key, task);
        }
        drop((old, state));
        tokio::select! {
            () = engine.cluster.commit_watcher.jobs_changed.notified() => {}
            () = engine.cluster.meta.leadership_changes_from(leads) => {}
        }
    }
}

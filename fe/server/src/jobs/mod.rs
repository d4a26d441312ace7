//! Jobs: the statements that define them, and the tasks that run them.
//!
//! The leader keeps one task for each running job. That only spares work: what makes a run safe is
//! the [`freshet_meta::Ticket`] in its commit.

mod admission;
mod define;
mod names;
mod runner;

use std::collections::HashMap;
use std::sync::Arc;

use freshet_meta::{Job, JobStatus, State, Stream, Trigger};
use freshet_syntax::Name;
use freshet_types::{Result, bail};
use tokio_util::task::AbortOnDropHandle;

pub use define::define;
pub use names::check_names_kept;

use crate::names::Names;
use crate::node::Node;
use crate::transaction::Transaction;

/// Dropping it stops every run on this frontend.
pub async fn keep_running(node: &Arc<Node>) {
    let mut tasks = HashMap::new();
    loop {
        let (leads, state) = (node.meta.is_leader(), node.meta.latest());
        let mut old = std::mem::take(&mut tasks);
        for job in state
            .jobs()
            .filter(|job| leads && job.status == JobStatus::Running)
        {
            let key = (job.name.clone(), job.since);
            let task = old.remove(&key).unwrap_or_else(|| {
                AbortOnDropHandle::new(tokio::spawn(runner::run(node.clone(), job.clone())))
            });
            tasks.insert(key, task);
        }
        drop((old, state));
        tokio::select! {
            () = node.wakers.jobs.notified() => {}
            () = node.meta.lead_changes_from(leads) => {}
        }
    }
}

/// A run that left one of its job's streams alone would be followed by another at once, for ever.
pub fn require_consumed(job: &Job, work: &Transaction) -> Result<()> {
    for name in trigger_names(job) {
        let is_it = |id| {
            let stream = stream_named(&work.pins[id].snapshot.state, &name);
            stream.is_ok_and(|stream| stream.id == *id)
        };
        if !work.consumed.keys().any(is_it) {
            bail!(
                Invalid,
                "The body of job '{}' does not consume stream '{name}'",
                job.name
            );
        }
    }
    Ok(())
}

pub fn trigger_names(job: &Job) -> impl Iterator<Item = Name> {
    let streams = match &job.trigger {
        Trigger::Streams(streams) => &streams[..],
        Trigger::At { .. } | Trigger::Every(_) => &[],
    };
    streams.iter().cloned().map(|(database, name)| Name {
        database: Some(database),
        name,
    })
}

/// Fails if its base table is gone, too.
fn stream_named<'a>(state: &'a State, name: &Name) -> Result<&'a Arc<Stream>> {
    let names = Names {
        state,
        default_database: None,
    };
    let stream = names.stream(name, None)?;
    names.base_table(stream).map(|_| stream)
}

//! The task of one job: it waits for the trigger, runs the body, and records a failure.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use freshet_meta::{Command, Failure, Job, Position, State, Ticket, Trigger};
use freshet_types::{Error, ErrorKind, Result, TableId};
use futures::FutureExt;
use futures::future::select_all;
use tokio::time::sleep;

use super::admission::admit;
use super::{stream_named, trigger_names};
use crate::node::Node;
use crate::read::Windows;
use crate::session::{PassedOver, Session};

/// The pause after a failure doubles from the first to the last.
const PAUSE_MIN: Duration = Duration::from_millis(25);
const PAUSE_MAX: Duration = Duration::from_secs(5);
/// A long sleep is taken in pieces, in case the clock is set meanwhile.
const SLEEP_MAX: Duration = Duration::from_secs(60);
const ERROR_CHARS_MAX: usize = 2000;

struct Runner {
    node: Arc<Node>,
    job: Arc<Job>,
    /// A body may consume only some partitions. The others' records then trigger it only once.
    passed_over: PassedOver,
    /// That of the run under way.
    ticket: Option<Ticket>,
    pause: Duration,
}

/// It is stopped from outside, when the job changes or this frontend no longer leads.
pub async fn run(node: Arc<Node>, job: Arc<Job>) {
    let mut runner = Runner {
        node,
        job,
        passed_over: PassedOver::new(),
        ticket: None,
        pause: PAUSE_MIN,
    };
    loop {
        let error = match AssertUnwindSafe(runner.run_until_failure())
            .catch_unwind()
            .await
        {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error,
            Err(_) => Error::internal("the run panicked"),
        };
        runner.record(error).await;
        sleep(runner.pause).await;
        runner.pause = PAUSE_MAX.min(runner.pause * 2);
    }
}

impl Runner {
    /// Or until the schedule has no more times.
    async fn run_until_failure(&mut self) -> Result<()> {
        let (node, job) = (&self.node, &self.job);
        // A new leader may not have applied its predecessor's last run yet.
        node.meta.linearize().await?;
        let mut session = Session::of_job(node, job).await?;
        let body = freshet_syntax::parse_job_body(&job.body, node.settings.limits.nesting_max)?;
        while let Some(state) = self.triggered().await? {
            let run = async {
                let ticket = state.ticket(job, node.meta.now().unix_ms());
                drop(state);
                let ticket = self.ticket.insert(ticket);
                session.run_job(job, &body, ticket).await
            };
            self.passed_over = admit(Box::pin(run)).await?;
            (self.ticket, self.pause) = (None, PAUSE_MIN);
        }
        Ok(())
    }

    /// Gives the state in which a run is due.
    async fn triggered(&self) -> Result<Option<Arc<State>>> {
        if let Trigger::Streams(_) = self.job.trigger {
            return self.records_arrive().await.map(Some);
        }
        loop {
            let state = self.node.meta.latest();
            let Some(due_ms) = state.progress(&self.job.name).due_ms else {
                return Ok(None);
            };
            match u64::try_from(due_ms - self.node.meta.now().unix_ms()) {
                Ok(0) | Err(_) => return Ok(Some(state)),
                Ok(wait_ms) => {
                    drop(state);
                    sleep(SLEEP_MAX.min(Duration::from_millis(wait_ms))).await;
                }
            }
        }
    }

    async fn records_arrive(&self) -> Result<Arc<State>> {
        let node = &self.node;
        loop {
            let tables = self.base_tables(&node.meta.latest())?;
            let stirs: Vec<_> = tables.iter().map(|id| node.wakers.next_stir(*id)).collect();
            let snapshot = node.meta.latest_snapshot();
            for name in trigger_names(&self.job) {
                let stream = stream_named(&snapshot.state, &name)?;
                let mut windows = Windows::of(&snapshot, stream.id)?;
                for (partition, start) in &mut windows.starts {
                    let head = self.passed_over.get(&(stream.id, partition.id)).copied();
                    if head > start.tso() {
                        *start = Position::caught_up(head);
                    }
                }
                // A run revives a stale stream, or fails and so makes that known.
                if stream.stale.is_some() || windows.have_records(node).await? {
                    return Ok(snapshot.state);
                }
            }
            if tables == self.base_tables(&snapshot.state)? {
                drop(snapshot);
                select_all(stirs.iter().map(|stir| Box::pin(stir.cancelled()))).await;
            }
        }
    }

    fn base_tables(&self, state: &State) -> Result<Vec<TableId>> {
        let table = |name| Ok(stream_named(state, &name)?.table);
        trigger_names(&self.job).map(table).collect()
    }

    /// This also decides a commit whose outcome is unknown: only one of the two can use the ticket.
    async fn record(&mut self, error: Error) {
        use ErrorKind::{Io, OutOfMemory, OutcomeUnknown, StageLost, Unavailable};
        let (meta, name) = (&self.node.meta, &self.job.name);
        let ticket = self.ticket.take();
        let ticket =
            ticket.unwrap_or_else(|| meta.latest().ticket(&self.job, meta.now().unix_ms()));
        let failure = Failure {
            message: error.message.chars().take(ERROR_CHARS_MAX).collect(),
            is_outage: matches!(
                error.kind,
                Unavailable | StageLost | OutcomeUnknown | OutOfMemory | Io
            ),
        };
        match meta.propose(Command::FailRun(ticket, failure)).await {
            Err(refusal) if refusal.kind == ErrorKind::Conflict => {}
            _ => tracing::warn!("a run of job '{name}' failed: {error}"),
        }
    }
}

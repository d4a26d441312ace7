//! The task that refreshes one materialized view in the background.
//!
//! Readers never depend on it, since they add what it has yet to store. So it lets changes gather,
//! and leaves most of the time to writers.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use freshet_meta::{JobHosts, MaterializedView, MetaState, RefreshCause, RefreshTrigger};
use freshet_types::{Error, Result, TableId, Tso};
use futures::FutureExt;
use futures::future::select_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::admission::admit;
use super::runner::{PAUSE_MAX, SLEEP_MAX, wait_until_local_is};
use crate::client::ClientState;
use crate::engine::Engine;
use crate::process::ProcessKind;
use crate::views::{self, RefreshRequest};

/// How long a refresh waits after the commit that calls for it.
const GATHERING_TIME: Duration = Duration::from_millis(20);
/// After a refresh the task rests for this many times as long as it took, up to [`PAUSE_MAX`].
const REST_PER_WORK: u32 = 6;

struct ViewRunner {
    engine: Arc<Engine>,
    view: Arc<MaterializedView>,
    /// The state in which the query last failed. It would fail again until a source changes.
    failed_at: Option<Tso>,
}

/// The scheduler aborts this task when the view is altered, paused or dropped.
pub async fn run(
    engine: Arc<Engine>,
    view: Arc<MaterializedView>,
    hosts: watch::Receiver<JobHosts>,
) {
    let (job, mut pause) = (view.job_name(), GATHERING_TIME);
    let mut runner = ViewRunner {
        engine,
        view,
        failed_at: None,
    };
    loop {
        wait_until_local_is(&hosts, &job, true).await;
        let cause = tokio::select! {
            biased;
            () = wait_until_local_is(&hosts, &job, false) => continue,
            cause = runner.wait_until_due() => cause,
        };
        sleep(GATHERING_TIME).await;
        let (began, tso) = (
            Instant::now(),
            runner.engine.cluster.meta.latest().last_tso(),
        );
        let refresh = AssertUnwindSafe(admit(Box::pin(runner.refresh(cause)))).catch_unwind();
        let outcome = refresh
            .await
            .unwrap_or_else(|_| Err(Error::internal("the refresh panicked")));
        runner.failed_at = None;
        match outcome {
            Ok(()) => pause = Duration::ZERO,
            Err(error) => {
                tracing::warn!("a refresh of view {} failed: {error}", runner.view.table);
                runner.failed_at = (!views::is_passing(&error)).then_some(tso);
                pause = PAUSE_MAX.min(GATHERING_TIME.max(pause * 2));
            }
        }
        sleep(pause.max(PAUSE_MAX.min(began.elapsed() * REST_PER_WORK))).await;
    }
}

impl ViewRunner {
    async fn wait_until_due(&self) -> RefreshCause {
        let cluster = &self.engine.cluster;
        let began = Instant::now();
        loop {
            let changes = self
                .sources()
                .map(|id| Box::pin(cluster.commit_watcher.next_change(id).cancelled_owned()));
            let changes = Vec::from_iter(changes);
            // What failed may also be cured by a grant or by more memory, so it is tried again.
            let failed_at = self.failed_at.filter(|_| began.elapsed() < SLEEP_MAX);
            let wait = match self.next_refresh(&cluster.meta.latest(), failed_at) {
                NextRefresh::Now(cause) => return cause,
                NextRefresh::After(wait) => wait.min(SLEEP_MAX),
            };
            match changes.is_empty() {
                true => sleep(wait).await,
                false => _ = timeout(wait, select_all(changes)).await,
            }
        }
    }

    /// The tables whose commits call for a refresh.
    fn sources(&self) -> impl Iterator<Item = TableId> {
        let sources = self.view.sources.iter().map(|source| source.table);
        sources.filter(|_| self.view.is_always_current())
    }

    fn next_refresh(&self, state: &MetaState, failed_at: Option<Tso>) -> NextRefresh {
        let Some(view) = state.materialized_view(self.view.table) else {
            return NextRefresh::After(SLEEP_MAX);
        };
        let (progress, now_ms) = (
            state.view_progress(view),
            self.engine.cluster.meta.now().unix_ms(),
        );
        let has_changed = |tso| self.sources().any(|id| state.has_changed_since(id, tso));
        let is_commit_due = match (failed_at, progress.refreshed) {
            (Some(tso), _) => has_changed(tso),
            (None, None) if !view.is_deferred => return NextRefresh::Now(RefreshCause::System),
            (None, None) => has_changed(view.created),
            (None, Some(_)) => view.is_always_current() && state.has_unread_changes(view),
        };
        match (&view.policy.trigger, progress.due_ms) {
            _ if is_commit_due => NextRefresh::Now(RefreshCause::Commit),
            (RefreshTrigger::Schedule(..), Some(due_ms)) if due_ms > now_ms => {
                NextRefresh::After(Duration::from_millis(due_ms.abs_diff(now_ms)))
            }
            (RefreshTrigger::Schedule(..), Some(_)) => NextRefresh::Now(RefreshCause::System),
            _ => NextRefresh::After(SLEEP_MAX),
        }
    }

    async fn refresh(&self, cause: RefreshCause) -> Result<()> {
        let (engine, view) = (&self.engine, &self.view);
        let mut client = ClientState::without_connection(
            engine.cluster.settings.limits,
            &view.definition.definer,
        );
        client.login.connection_id = engine.processes.next_id().await?;
        let work = format!(
            "Refresh of {}",
            engine.cluster.meta.latest().describe_view(view)?
        );
        let processes = &engine.processes.local;
        let _listed =
            processes.add_running(ProcessKind::Job, &client.login, &work, &client.execution);
        let request = RefreshRequest {
            view: view.table,
            cause,
            is_complete: false,
        };
        views::refresh(engine, &client, request).await
    }
}

enum NextRefresh {
    Now(RefreshCause),
    /// Or sooner, if a source changes.
    After(Duration),
}

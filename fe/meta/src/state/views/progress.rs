//! Records a view's refreshes, and tells whether its sources have changed since the last one.
//!
//! A view reads its sources' binlogs from one TSO, so it needs no stream. The views that it reads
//! are refreshed in the same commit, at the same snapshot. Its rows therefore always stand for one
//! point in time.

use std::collections::VecDeque;
use std::sync::Arc;

use freshet_types::{Result, TableId, Tso, bail};
use serde::{Deserialize, Serialize};

use super::view::{MaterializedView, RefreshTrigger};
use crate::state::MetaState;
use crate::state::streams::SeekTarget;

/// How many of each view's latest refreshes are remembered.
const RUNS_KEPT: usize = 20;

/// The part of a view's state that changes with every refresh.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewProgress {
    /// Rises with each refresh and each change to the view. A refresh commits only if it has not.
    pub revision: u64,
    /// The snapshot that the stored rows stand for. It is `None` until the view has been built.
    pub refreshed: Option<Tso>,
    /// The views that the last refresh wrote too, each with that commit's TSO.
    refreshed_with: Vec<(TableId, Tso)>,
    /// The oldest scheduled time that has not been refreshed for.
    pub due_ms: Option<i64>,
    /// How many refreshes have ended, and how many of those failed.
    pub run_count: u64,
    pub failure_count: u64,
    /// The latest refreshes, oldest first.
    pub runs: VecDeque<Arc<RefreshRun>>,
}

/// A refresh that is about to commit, or that has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewRefresh {
    pub view: TableId,
    /// The view's [`ViewProgress::revision`] in the snapshot.
    pub revision: u64,
    pub snapshot: Tso,
    pub cause: RefreshCause,
    pub started_ms: i64,
    pub outcome: RefreshOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefreshCause {
    Statement,
    Commit,
    /// The first build, or the schedule.
    System,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefreshOutcome {
    /// `changes` counts the rows that were read from binlogs.
    Incremental {
        changes: u64,
        rows_written: u64,
    },
    /// An incremental view says why it ran its query.
    Complete {
        reason: Option<String>,
        rows_written: u64,
    },
    Failed(String),
}

/// A refresh that has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefreshRun {
    pub cause: RefreshCause,
    pub started_ms: i64,
    pub ended: Tso,
    pub outcome: RefreshOutcome,
}

/// How a view's refreshes are going, for listings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ViewStatus {
    Running,
    Building,
    /// It has not been built, and waits for its trigger.
    Deferred,
    Paused,
    Failing,
}

impl ViewStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "RUNNING",
            Self::Building => "BUILDING",
            Self::Deferred => "DEFERRED",
            Self::Paused => "PAUSED",
            Self::Failing => "FAILING",
        }
    }
}

impl ViewProgress {
    /// The TSO after which the view has not seen a source's changes.
    pub fn read_through(&self, source: TableId) -> Option<Tso> {
        let together = self.refreshed_with.iter().find(|(id, _)| *id == source);
        self.refreshed.map(|at| together.map_or(at, |(_, it)| *it))
    }

    /// Why the last refresh failed, if it did.
    pub fn last_error(&self) -> Option<&str> {
        match &self.runs.back()?.outcome {
            RefreshOutcome::Failed(message) => Some(message),
            _ => None,
        }
    }

    pub(crate) fn visit_ids(&mut self, visit: &mut impl FnMut(&mut u64)) {
        (self.refreshed_with.iter_mut()).for_each(|(view, _)| visit(&mut view.0));
    }
}

impl MetaState {
    /// The progress of one of this state's views.
    pub fn view_progress(&self, view: &MaterializedView) -> &ViewProgress {
        &self.view_progress[&view.table]
    }

    pub fn view_status(&self, view: &MaterializedView) -> ViewStatus {
        let progress = self.view_progress(view);
        match progress.refreshed {
            _ if view.is_paused => ViewStatus::Paused,
            _ if progress.last_error().is_some() => ViewStatus::Failing,
            Some(_) => ViewStatus::Running,
            None if view.is_deferred => ViewStatus::Deferred,
            None => ViewStatus::Building,
        }
    }

    /// Whether a source of the view has been written since its last refresh, or it has had none.
    pub fn has_unread_changes(&self, view: &MaterializedView) -> bool {
        let progress = self.view_progress(view);
        progress.refreshed.is_none()
            || view.sources.iter().any(|source| {
                let read_through = progress.read_through(source.table).unwrap_or_default();
                self.has_changed_since(source.table, read_through)
            })
    }

    /// Whether a commit after `tso` wrote to a table or removed one of its partitions.
    pub fn has_changed_since(&self, table: TableId, tso: Tso) -> bool {
        self.table(table).map_or(true, |table| {
            table.last_removal > Some(tso)
                || self.partitions_written_after(table, tso).next().is_some()
        })
    }

    /// Checks the refreshes of a commit, before anything else in it has taken effect.
    pub(crate) fn check_refreshes(&self, refreshes: &[ViewRefresh]) -> Result<()> {
        for refresh in refreshes {
            let name = &self.table(refresh.view)?.name;
            if self.view_progress[&refresh.view].revision != refresh.revision {
                bail!(
                    Conflict,
                    "Materialized view '{name}' was altered or refreshed by another statement"
                );
            }
        }
        Ok(())
    }

    /// Records the refreshes of a commit, after its writes.
    pub(crate) fn finish_refreshes(&mut self, refreshes: &[ViewRefresh]) -> Result<()> {
        let tso = self.last_tso();
        for refresh in refreshes {
            let view = self.materialized_views[&refresh.view].clone();
            let progress = &mut self.view_progress[&refresh.view];
            let is_first = progress.run_count == progress.failure_count;
            let together = refreshes.iter().filter(|other| view.reads(other.view));
            progress.refreshed_with = together.map(|other| (other.view, tso)).collect();
            progress.refreshed = Some(refresh.snapshot);
            progress.revision += 1;
            if let RefreshTrigger::Schedule(times, _) = &view.policy.trigger {
                let is_due = |due_ms: &i64| *due_ms <= refresh.started_ms;
                if progress.due_ms.as_ref().is_some_and(is_due) {
                    progress.due_ms = times.first_after(refresh.started_ms);
                }
            }
            self.record_run(refresh);
            // The rows that a plain view had when its stream was created are not changes.
            if let Some(stream) = view.stream.filter(|_| is_first)
                && !self.stream(stream)?.show_initial_rows
            {
                self.seek(stream, SeekTarget::Latest)?;
            }
        }
        Ok(())
    }

    pub(crate) fn fail_refresh(&mut self, refresh: &ViewRefresh) -> Result<()> {
        self.check_refreshes(std::slice::from_ref(refresh))?;
        self.view_progress[&refresh.view].failure_count += 1;
        self.record_run(refresh);
        Ok(())
    }

    fn record_run(&mut self, refresh: &ViewRefresh) {
        let ended = self.last_tso();
        let progress = &mut self.view_progress[&refresh.view];
        progress.run_count += 1;
        if progress.runs.len() == RUNS_KEPT {
            progress.runs.pop_front();
        }
        progress.runs.push_back(Arc::new(RefreshRun {
            cause: refresh.cause,
            started_ms: refresh.started_ms.min(ended.unix_ms()),
            ended,
            outcome: refresh.outcome.clone(),
        }));
    }
}

//! Jobs, and the fence on their runs.
//!
//! A run holds a [`Ticket`] that names the job as it stood, and the number of runs that had ended.
//! The run's commit is refused unless both still hold. So nothing commits behind a pause, a drop or a
//! replacement, and of two frontends that both believe that they lead, one's run counts. The commit
//! also moves the schedule on, so a scheduled time commits at most once.

use std::sync::Arc;

use freshet_types::{ClusterVersion, DatabaseId, Result, Tso, bail, error};
use serde::{Deserialize, Serialize};

use super::{Claim, Identity, State};

const RUNS_KEPT: u64 = 100;
/// A job pauses after this many failures in a row that are its own fault.
const FAILURES_MAX: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    /// The default database of its statements. The job is dropped with it.
    pub database: Option<DatabaseId>,
    pub definer: Identity,
    pub trigger: Trigger,
    /// The trigger as it was written.
    pub trigger_text: String,
    pub comment: String,
    pub body: String,
    pub settings: SavedSettings,
    pub status: JobStatus,
    /// The commit that created it, or last changed its status.
    pub since: Tso,
    /// The one at which it was created, which decides the grants that it needs to consume a stream.
    #[serde(default)]
    pub cluster_version: ClusterVersion,
    /// What it consumes. `None` until a job from cluster version 1 has run at a later one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claims: Option<Vec<Claim>>,
}

/// The variables of the session that created a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedSettings {
    pub system: Vec<(String, String)>,
    /// An Arrow IPC stream of one row, with a column for each user variable, and its checksum.
    pub user: Option<(Vec<u8>, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    /// Each is a database and a name. They go by name, as the statements that consume them do.
    Streams(Vec<(String, String)>),
    At {
        unix_ms: i64,
    },
    Every(Series),
}

/// Times at even intervals, in Unix milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    pub first_ms: i64,
    /// Above zero.
    pub interval_ms: i64,
    pub end_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobStatus {
    Running,
    Paused,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobChange {
    Pause,
    Resume,
    Drop,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// How many have ended, in a commit or in a failure.
    pub runs: u64,
    #[serde(default)]
    pub failed_runs: u64,
    /// Those of its own since the last commit or RESUME.
    failures: u32,
    /// The oldest scheduled time that has not committed.
    pub due_ms: Option<i64>,
}

/// Lets one run of a job end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub(super) job: String,
    since: Tso,
    number: u64,
    started_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    /// Nodes, memory or disk were lacking, so it does not count towards a pause.
    pub is_outage: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub started_ms: i64,
    pub ended: Tso,
    /// The rows written, or the error.
    pub outcome: Result<u64, String>,
}

impl Series {
    fn first_after(self, unix_ms: i64) -> Option<i64> {
        let passed = (unix_ms - self.first_ms).div_euclid(self.interval_ms) + 1;
        let next = passed.max(0).checked_mul(self.interval_ms)?;
        next.checked_add(self.first_ms)
            .filter(|next| *next <= self.end_ms)
    }
}

impl State {
    /// In order of name.
    pub fn jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.values()
    }

    pub fn job(&self, name: &str) -> Result<&Arc<Job>> {
        let job = self.jobs.get(name);
        job.ok_or_else(|| error!(UnknownJob, "Unknown job '{name}'"))
    }

    pub fn progress(&self, job: &str) -> Progress {
        self.job_progress.get(job).copied().unwrap_or_default()
    }

    /// The latest ones, oldest first.
    pub fn runs(&self, job: &str) -> impl DoubleEndedIterator<Item = &Run> + use<'_> {
        let keys = (job.to_owned(), 0)..=(job.to_owned(), u64::MAX);
        self.job_runs.range(keys).map(|(_, run)| &**run)
    }

    /// For the job's next run, which must not start before its scheduled time in this state.
    pub fn ticket(&self, job: &Job, started_ms: i64) -> Ticket {
        Ticket {
            job: job.name.clone(),
            since: job.since,
            number: self.progress(&job.name).runs,
            started_ms,
        }
    }

    pub(super) fn create_job(&mut self, job: &Job) -> Result<()> {
        let (name, since) = (&job.name, self.last_tso());
        job.database.map(|id| self.database_name(id)).transpose()?;
        self.check_sole_job(job)?;
        let due_ms = match job.trigger {
            Trigger::Streams(_) => None,
            Trigger::At { unix_ms } => Some(unix_ms),
            // A job that this one replaces may have run any time up to now.
            Trigger::Every(series) => {
                Some(series.first_after(since.unix_ms()).ok_or_else(|| {
                    error!(
                        Invalid,
                        "Job '{name}' would never run: its schedule ENDS too soon"
                    )
                })?)
            }
        };
        let job = Arc::new(Job {
            since,
            ..job.clone()
        });
        if self.jobs.insert(name.clone(), job).is_some() {
            bail!(JobExists, "Job '{name}' already exists");
        }
        let progress = Progress {
            due_ms,
            ..Progress::default()
        };
        self.job_progress.insert(name.clone(), progress);
        Ok(())
    }

    pub(super) fn change_job(&mut self, name: &str, since: Tso, change: JobChange) -> Result<()> {
        let job = self.job(name)?;
        if job.since != since {
            bail!(Conflict, "Job '{name}' was changed by another statement");
        }
        match (change, job.status) {
            (JobChange::Drop, _) => self.drop_job(name),
            (_, JobStatus::Finished) => {
                bail!(
                    Invalid,
                    "Job '{name}' has finished: its schedule has no more times"
                )
            }
            (JobChange::Pause, JobStatus::Running) => self.set_status(name, JobStatus::Paused),
            (JobChange::Resume, JobStatus::Paused) => {
                self.check_resumable(job)?;
                self.job_progress[name].failures = 0;
                self.set_status(name, JobStatus::Running);
            }
            (JobChange::Pause, JobStatus::Paused) | (JobChange::Resume, JobStatus::Running) => {}
        }
        Ok(())
    }

    pub(super) fn drop_jobs_in(&mut self, database: DatabaseId) {
        for job in self.jobs.clone().values() {
            if job.database == Some(database) {
                self.drop_job(&job.name);
            }
        }
    }

    /// `outcome` holds the rows written, if this is the run's commit.
    pub(super) fn end_run(
        &mut self,
        ticket: &Ticket,
        outcome: Result<u64, &Failure>,
    ) -> Result<()> {
        let (name, ended) = (&ticket.job, self.last_tso());
        let mut progress = self.progress(name);
        let job = self.jobs.get(name).filter(|job| {
            (job.since, job.status, progress.runs)
                == (ticket.since, JobStatus::Running, ticket.number)
        });
        let Some(job) = job else {
            bail!(
                Conflict,
                "Job '{name}' was changed or run by another, so this run was rolled back"
            );
        };
        let started_ms = ticket.started_ms.min(ended.unix_ms());
        let mut status = JobStatus::Running;
        match (outcome, progress.due_ms) {
            (Ok(_), None) => progress.failures = 0,
            (Ok(_), Some(due_ms)) => {
                progress.failures = 0;
                progress.due_ms = match job.trigger {
                    Trigger::Every(series) => series.first_after(started_ms.max(due_ms)),
                    _ => None,
                };
                if progress.due_ms.is_none() {
                    status = JobStatus::Finished;
                }
            }
            (Err(failure), _) => {
                progress.failed_runs += 1;
                progress.failures += u32::from(!failure.is_outage);
                if progress.failures == FAILURES_MAX {
                    status = JobStatus::Paused;
                }
            }
        }
        let run = Run {
            started_ms,
            ended,
            outcome: outcome.map_err(|failure| failure.message.clone()),
        };
        self.job_runs
            .insert((name.clone(), progress.runs), Arc::new(run));
        if let Some(oldest) = progress.runs.checked_sub(RUNS_KEPT) {
            self.job_runs.remove(&(name.clone(), oldest));
        }
        progress.runs += 1;
        self.job_progress.insert(name.clone(), progress);
        if status != JobStatus::Running {
            self.set_status(name, status);
        }
        Ok(())
    }

    fn set_status(&mut self, name: &str, status: JobStatus) {
        let since = self.last_tso();
        let job = Arc::make_mut(&mut self.jobs[name]);
        (job.status, job.since) = (status, since);
    }

    fn drop_job(&mut self, name: &str) {
        let runs = self.progress(name).runs;
        for number in runs.saturating_sub(RUNS_KEPT)..runs {
            self.job_runs.remove(&(name.to_owned(), number));
        }
        self.job_progress.remove(name);
        self.jobs.remove(name);
    }
}

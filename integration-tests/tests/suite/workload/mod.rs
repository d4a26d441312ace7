//! Clients that run random operations while a test injects faults, and record each outcome.
//!
//! Each [`WorkloadClient`] pauses between operations, so that a long run leaves the processor to
//! the servers. A test wakes them all just before a fault, and can wait until every kind of
//! operation has succeeded again. Afterwards the [`checkers`] judge the [`history`].

mod checker_tests;
mod checkers;
mod client;
mod history;
mod tables;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use chrono::Utc;
use freshet_integration_tests::{Database, wait_until};
use itertools::Itertools;
use parking_lot::{Condvar, Mutex};
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};

use crate::servers::setting;
pub use checker_tests::trials;
pub use client::{OperationKind, WorkloadClient, copy_query};
use history::{ClientOperation, OperationHistory, OperationId, OperationOutcome, SETUP};
pub use tables::{SOURCE_ROWS, TABLETS, names as table_names};

const SESSIONS: usize = 6;
/// The environment variable for the longest pause between a client's operations. The default leaves
/// an unoptimized server time to spare.
const REST_VARIABLE: &str = "FRESHET_REST_MS";
const REST_MS: u64 = 4000;
const POLL_PAUSE: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The fraction of operations that are large copies.
const COPY_CHANCE: f64 = 0.02;

/// The operations that create no tablets and run no distributed stages, so that the loss of one
/// replica fails none of them.
const STEADY: [OperationKind; 10] = [
    OperationKind::Insert,
    OperationKind::StagedInsert,
    OperationKind::Load,
    OperationKind::Upsert,
    OperationKind::Transfer,
    OperationKind::Consume,
    OperationKind::Mirror,
    OperationKind::Read,
    OperationKind::ReadRange,
    OperationKind::ReadTotals,
];

/// How long the operations with each outcome took.
pub type OutcomeDurations = BTreeMap<String, Vec<Duration>>;

/// Whether an operation may fail, other than by losing a race.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorPolicy {
    /// Only the [`STEADY`] kinds run.
    Forbidden,
    /// An operation may fail with an error that says that something is down, or get no answer.
    Expected,
}

pub struct Workload<'a> {
    pub database: &'a Database<'a>,
    errors: ErrorPolicy,
    rest_max: Duration,
    random: Mutex<StdRng>,
    last_id: AtomicI64,
    /// The same moment on the monotonic clock and in microseconds of Unix time.
    epoch: (Instant, i64),
    state: Mutex<WorkloadState>,
    wake_up: Condvar,
}

#[derive(Default)]
struct WorkloadState {
    history: OperationHistory,
    /// The kinds of operation that a test is waiting to see succeed, some through a given frontend.
    wanted: Vec<(OperationKind, Option<usize>)>,
    wanted_since: i64,
    has_ended: bool,
}

impl<'a> Workload<'a> {
    pub fn create(
        database: &'a Database<'a>,
        replicas: usize,
        errors: ErrorPolicy,
        seed: u64,
    ) -> Result<Self> {
        let mut client = database.connect()?;
        tables::create(&mut client, replicas)?;
        if errors == ErrorPolicy::Expected {
            tables::fill_source(&mut client)?;
        }
        Ok(Self {
            database,
            errors,
            rest_max: Duration::from_millis(setting(REST_VARIABLE, REST_MS)?),
            random: Mutex::new(StdRng::seed_from_u64(seed)),
            last_id: AtomicI64::new(SETUP),
            epoch: (Instant::now(), Utc::now().timestamp_micros()),
            state: Mutex::default(),
            wake_up: Condvar::new(),
        })
    }

    /// Runs `faults` while the clients work. Then runs the checkers and compares the replicas.
    pub fn during(&self, faults: impl FnOnce() -> Result<()>) -> Result<()> {
        self.state.lock().has_ended = false;
        let frontends = self.database.cluster.frontends().into_iter().cycle();
        let sessions = frontends
            .take(SESSIONS)
            .map(|at| WorkloadClient::new(self, at));
        thread::scope(|scope| {
            let workers = sessions.map(|session| scope.spawn(|| self.work(session)));
            let workers = workers.collect_vec();
            let outcome = self.advance().and_then(|()| faults());
            let outcome = outcome.and_then(|()| self.advance());
            self.end();
            let mut workers = workers.into_iter();
            workers.try_for_each(|worker| worker.join().expect("a worker panicked"))?;
            outcome
        })?;
        self.run_checkers()?;
        let mut client = self.database.connect()?;
        for table in table_names() {
            client.execute(&format!("ADMIN CHECK TABLE {table}"))?;
        }
        Ok(())
    }

    /// Waits until a new operation of each kind, except the large copy, has succeeded.
    pub fn advance(&self) -> Result<()> {
        self.require(self.kinds().map(|kind| (kind, None)).collect())
    }

    /// Waits until a new write and a new read have succeeded through each frontend.
    pub fn advance_everywhere(&self) -> Result<()> {
        let frontends = self.database.cluster.frontends().into_iter().map(Some);
        let wanted = [OperationKind::Insert, OperationKind::Read].into_iter();
        self.require(wanted.cartesian_product(frontends).collect())
    }

    /// Makes every client that is pausing begin an operation.
    pub fn wake_clients(&self) {
        self.wake_up.notify_all();
    }

    /// Polls until `condition` holds, but gives up as soon as a client has failed.
    pub fn wait_until(
        &self,
        what: &str,
        mut condition: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        wait_until(what, || {
            ensure!(!self.state.lock().has_ended, "a client failed");
            let holds = condition()?;
            if !holds {
                thread::sleep(POLL_PAUSE);
            }
            Ok(holds)
        })
    }

    /// Drains the streams and runs every checker. Call it only while no client is running.
    pub fn run_checkers(&self) -> Result<()> {
        let mut client = self.database.connect()?;
        let mut session = WorkloadClient::new(self, 0);
        let mut final_state = None;
        // A write whose outcome was unknown may commit even now.
        wait_until("the tables hold still", || {
            let before = tables::records_written(&mut client)?;
            session.succeed(OperationKind::Consume)?;
            session.succeed(OperationKind::Mirror)?;
            final_state = Some(tables::read_final_state(&mut client)?);
            Ok(tables::records_written(&mut client)? == before)
        })?;
        let (history, final_state) = (&self.state.lock().history, final_state.context("none")?);
        checkers::CHECKERS.iter().try_for_each(|(name, checker)| {
            checker(history, &final_state)
                .with_context(|| format!("the promise `{name}` is broken"))
        })
    }

    /// Groups the operations' durations by outcome. Digits are removed from error messages, so that
    /// similar ones are counted together.
    pub fn durations_by_outcome(&self) -> OutcomeDurations {
        let describe = |operation: &ClientOperation| {
            let (outcome, message) = match &operation.outcome {
                OperationOutcome::Acknowledged => ("acknowledged", ""),
                OperationOutcome::Failed(message) => ("failed", message.as_str()),
                OperationOutcome::Unknown(message) => ("unknown", message.as_str()),
            };
            let message = message.replace(|c: char| c.is_ascii_digit(), "");
            (format!("{outcome} {message}"), operation.duration())
        };
        let state = self.state.lock();
        let groups = state.history.values().map(describe).into_group_map();
        groups.into_iter().collect()
    }

    /// The time in microseconds of Unix time. It never goes backwards.
    pub fn now(&self) -> i64 {
        self.epoch.1 + self.epoch.0.elapsed().as_micros() as i64
    }

    fn kinds(&self) -> impl Iterator<Item = OperationKind> {
        let define = (self.errors == ErrorPolicy::Expected).then_some(OperationKind::Define);
        STEADY.into_iter().chain(define)
    }

    fn require(&self, wanted: Vec<(OperationKind, Option<usize>)>) -> Result<()> {
        let mut state = self.state.lock();
        (state.wanted, state.wanted_since) = (wanted, self.now());
        drop(state);
        self.wake_clients();
        let is_met = || Ok(self.state.lock().wanted.is_empty());
        self.wait_until("the clients get on", is_met)
            .with_context(|| {
                let state = self.state.lock();
                let latest = state.history.values().rev().take(SESSIONS).format("\n");
                format!("still wanted: {:?}, after\n{latest:?}\n", state.wanted)
            })
    }

    fn work(&self, mut session: WorkloadClient) -> Result<()> {
        while let Some(kind) = self.next_kind(&mut session) {
            let operation = session.perform(kind).inspect_err(|_| self.end())?;
            if !operation.is_acknowledged() {
                thread::sleep(RETRY_PAUSE);
            }
        }
        Ok(())
    }

    /// Picks a client's next operation, after a pause unless a test is waiting for one. Returns
    /// `None` once the workload has ended.
    fn next_kind(&self, session: &mut WorkloadClient) -> Option<OperationKind> {
        let (frontend, random) = (session.frontend, &mut session.random);
        let wanted = |state: &WorkloadState, random: &mut StdRng| {
            let wanted = state.wanted.iter();
            let here = wanted.filter(|(_, at)| at.is_none_or(|at| at == frontend));
            here.map(|(kind, _)| *kind).choose(random)
        };
        let mut state = self.state.lock();
        if !state.has_ended && wanted(&state, random).is_none() {
            let rest = self.rest_max.mul_f64(random.random());
            self.wake_up.wait_for(&mut state, rest);
        }
        let copies = self.errors == ErrorPolicy::Expected && random.random_bool(COPY_CHANCE);
        let kind = wanted(&state, random).or(copies.then_some(OperationKind::Copy));
        let kind = kind.or_else(|| self.kinds().choose(random));
        kind.filter(|_| !state.has_ended)
    }

    fn end(&self) {
        self.state.lock().has_ended = true;
        self.wake_clients();
    }

    fn next_id(&self) -> OperationId {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn fork_random(&self) -> StdRng {
        StdRng::from_rng(&mut *self.random.lock())
    }

    fn record(&self, id: OperationId, kind: OperationKind, operation: ClientOperation) {
        let mut state = self.state.lock();
        if operation.is_acknowledged() && operation.began >= state.wanted_since {
            let met = [(kind, None), (kind, Some(operation.frontend))];
            state.wanted.retain(|wanted| !met.contains(wanted));
        }
        state.history.insert(id, operation);
    }
}

//! Clients that work while a test does its worst, and record what they are told.
//!
//! Each [`Session`] picks operations at random and rests between them, so that a long run leaves the
//! machine to the servers. A test rouses them all just before a fault, and can ask that every kind
//! of operation succeed again. Afterwards the [`checkers`] judge the [`history`].

mod checkers;
mod doctored;
mod history;
mod session;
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
pub use doctored::trials;
use history::{History, Id, Operation, Outcome, SETUP};
pub use session::{Kind, Session, copy_query};
pub use tables::{SOURCE_ROWS, TABLETS, names as table_names};

const SESSIONS: usize = 6;
/// Sets the longest rest. The default leaves an unoptimized server time to spare.
const REST_VARIABLE: &str = "FRESHET_REST_MS";
const REST_MS: u64 = 4000;
const POLL_PAUSE: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The share of operations that are copies.
const COPY_CHANCE: f64 = 0.02;

/// They add no tablets and run no stages, so the loss of one replica fails none of them.
const STEADY: [Kind; 9] = [
    Kind::Insert,
    Kind::Load,
    Kind::Upsert,
    Kind::Transfer,
    Kind::Consume,
    Kind::Mirror,
    Kind::Read,
    Kind::Window,
    Kind::Audit,
];

/// How long the operations with each outcome took.
pub type Tally = BTreeMap<String, Vec<Duration>>;

/// Whether an operation may fail, other than by losing a race.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Errors {
    /// Only the [`STEADY`] kinds run.
    Forbidden,
    /// With an error that says that something is down, or with no answer.
    Expected,
}

pub struct Workload<'a> {
    pub database: &'a Database<'a>,
    errors: Errors,
    rest_max: Duration,
    random: Mutex<StdRng>,
    last_id: AtomicI64,
    /// One moment, by both clocks.
    epoch: (Instant, i64),
    state: Mutex<State>,
    roused: Condvar,
}

#[derive(Default)]
struct State {
    history: History,
    /// Kinds that must succeed, some through a given frontend.
    wanted: Vec<(Kind, Option<usize>)>,
    wanted_since: i64,
    has_ended: bool,
}

impl<'a> Workload<'a> {
    pub fn create(
        database: &'a Database<'a>,
        replicas: usize,
        errors: Errors,
        seed: u64,
    ) -> Result<Self> {
        let mut client = database.connect()?;
        tables::create(&mut client, replicas)?;
        if errors == Errors::Expected {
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
            roused: Condvar::new(),
        })
    }

    /// Runs `faults` while the clients work, then checks the promises and compares the replicas.
    pub fn during(&self, faults: impl FnOnce() -> Result<()>) -> Result<()> {
        self.state.lock().has_ended = false;
        let frontends = self.database.cluster.frontends().into_iter().cycle();
        let sessions = frontends.take(SESSIONS).map(|at| Session::new(self, at));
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
        self.check_promises()?;
        let mut client = self.database.connect()?;
        for table in table_names() {
            client.execute(&format!("ADMIN CHECK TABLE {table}"))?;
        }
        Ok(())
    }

    /// Waits until each kind of operation but a copy has begun and succeeded.
    pub fn advance(&self) -> Result<()> {
        self.require(self.kinds().map(|kind| (kind, None)).collect())
    }

    /// Waits until a write and a read have begun and succeeded through each frontend.
    pub fn advance_everywhere(&self) -> Result<()> {
        let frontends = self.database.cluster.frontends().into_iter().map(Some);
        let wanted = [Kind::Insert, Kind::Read].into_iter();
        self.require(wanted.cartesian_product(frontends).collect())
    }

    /// Makes every client that is resting begin an operation.
    pub fn rouse(&self) {
        self.roused.notify_all();
    }

    /// Gives up as soon as a client has failed.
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

    /// For while no client is at work. It drains the streams, and runs every checker.
    pub fn check_promises(&self) -> Result<()> {
        let mut client = self.database.connect()?;
        let mut session = Session::new(self, 0);
        let mut evidence = None;
        // A write whose outcome was unknown may commit even now.
        wait_until("the tables hold still", || {
            let before = tables::records_written(&mut client)?;
            session.succeed(Kind::Consume)?;
            session.succeed(Kind::Mirror)?;
            evidence = Some(tables::gather(&mut client)?);
            Ok(tables::records_written(&mut client)? == before)
        })?;
        let (history, evidence) = (&self.state.lock().history, evidence.context("none")?);
        checkers::CHECKERS.iter().try_for_each(|(name, checker)| {
            checker(history, &evidence).with_context(|| format!("the promise `{name}` is broken"))
        })
    }

    /// Numbers are left out of messages, so that like ones are counted together.
    pub fn tally(&self) -> Tally {
        let describe = |operation: &Operation| {
            let (outcome, message) = match &operation.outcome {
                Outcome::Acknowledged => ("acknowledged", ""),
                Outcome::Failed(message) => ("failed", message.as_str()),
                Outcome::Unknown(message) => ("unknown", message.as_str()),
            };
            let message = message.replace(|c: char| c.is_ascii_digit(), "");
            (format!("{outcome} {message}"), operation.duration())
        };
        let state = self.state.lock();
        let groups = state.history.values().map(describe).into_group_map();
        groups.into_iter().collect()
    }

    /// In microseconds of Unix time. It never goes back.
    pub fn now(&self) -> i64 {
        self.epoch.1 + self.epoch.0.elapsed().as_micros() as i64
    }

    fn kinds(&self) -> impl Iterator<Item = Kind> {
        let define = (self.errors == Errors::Expected).then_some(Kind::Define);
        STEADY.into_iter().chain(define)
    }

    fn require(&self, wanted: Vec<(Kind, Option<usize>)>) -> Result<()> {
        let mut state = self.state.lock();
        (state.wanted, state.wanted_since) = (wanted, self.now());
        drop(state);
        self.rouse();
        let is_met = || Ok(self.state.lock().wanted.is_empty());
        self.wait_until("the clients get on", is_met)
            .with_context(|| {
                let state = self.state.lock();
                let latest = state.history.values().rev().take(SESSIONS).format("\n");
                format!("still wanted: {:?}, after\n{latest:?}\n", state.wanted)
            })
    }

    fn work(&self, mut session: Session) -> Result<()> {
        while let Some(kind) = self.next_kind(&mut session) {
            let operation = session.perform(kind).inspect_err(|_| self.end())?;
            if !operation.is_acknowledged() {
                thread::sleep(RETRY_PAUSE);
            }
        }
        Ok(())
    }

    /// Rests first, unless something is wanted. `None` once the work has ended.
    fn next_kind(&self, session: &mut Session) -> Option<Kind> {
        let (frontend, random) = (session.frontend, &mut session.random);
        let wanted = |state: &State, random: &mut StdRng| {
            let wanted = state.wanted.iter();
            let here = wanted.filter(|(_, at)| at.is_none_or(|at| at == frontend));
            here.map(|(kind, _)| *kind).choose(random)
        };
        let mut state = self.state.lock();
        if !state.has_ended && wanted(&state, random).is_none() {
            let rest = self.rest_max.mul_f64(random.random());
            self.roused.wait_for(&mut state, rest);
        }
        let copies = self.errors == Errors::Expected && random.random_bool(COPY_CHANCE);
        let kind = wanted(&state, random).or(copies.then_some(Kind::Copy));
        let kind = kind.or_else(|| self.kinds().choose(random));
        kind.filter(|_| !state.has_ended)
    }

    fn end(&self) {
        self.state.lock().has_ended = true;
        self.rouse();
    }

    fn next_id(&self) -> Id {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn fork_random(&self) -> StdRng {
        StdRng::from_rng(&mut *self.random.lock())
    }

    fn record(&self, id: Id, kind: Kind, operation: Operation) {
        let mut state = self.state.lock();
        if operation.is_acknowledged() && operation.began >= state.wanted_since {
            let met = [(kind, None), (kind, Some(operation.frontend))];
            state.wanted.retain(|wanted| !met.contains(wanted));
        }
        state.history.insert(id, operation);
    }
}

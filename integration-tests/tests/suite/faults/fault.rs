//! What can go wrong with one node. Each fault strikes, confirms that it did, lets something else
//! happen meanwhile, and is mended.

use std::thread;

use anyhow::{Context, Result, ensure};
use freshet_machine::{Crash, Event, Loss, Moment, Synced};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::scene::{Scene, but};
use crate::replicas::flip_a_byte_in_every_segment;
use crate::workload::{Kind, Session, copy_query};

/// A frontend may lead with a clock that is no further out.
const CLOCK_ERROR_BELIEVED_MS: i64 = 1_000;

pub type Meanwhile<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    Terminate,
    Freeze,
    PowerLoss(Loss),
    /// At one step of a commit. The node may lose power there too.
    Crash(Step, Moment, Option<Loss>),
    Partition(Cut),
    WrongClock {
        error_ms: i64,
    },
    FullDisk,
    Wipe,
    FlippedBytes,
    TerminateInStagedQuery,
}

/// The syncs that a commit passes through, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A large write's rows, or those that a checkpoint saves.
    Segment,
    SegmentName,
    /// A staged write, or a checkpoint.
    BackendLog,
    /// The commit point.
    RaftLog,
    Manifest,
    ManifestName,
}

#[derive(Clone, Copy, Debug)]
pub enum Cut {
    /// From every other node, both ways.
    Isolated,
    /// Nothing reaches it.
    Deaf,
    /// Nothing that it sends arrives.
    Mute,
    /// From one frontend, both ways.
    OneLink,
}

impl Step {
    pub const ALL: [Self; 6] = [
        Self::Segment,
        Self::SegmentName,
        Self::BackendLog,
        Self::RaftLog,
        Self::Manifest,
        Self::ManifestName,
    ];

    fn sync(self) -> (&'static str, Synced) {
        match self {
            Self::Segment => ("be/segments", Synced::File),
            Self::SegmentName => ("be/segments", Synced::Names),
            Self::BackendLog => ("be/log", Synced::File),
            Self::RaftLog => ("fe/log", Synced::File),
            Self::Manifest => ("be/tablets", Synced::File),
            Self::ManifestName => ("be/tablets", Synced::Names),
        }
    }
}

impl Scene<'_> {
    pub fn inflict(&self, fault: Fault, node: usize, meanwhile: Meanwhile) -> Result<()> {
        self.struck.borrow_mut().push(node);
        self.catch_clients_at_work();
        let (cluster, machine) = (self.cluster, self.cluster.machine(node));
        ensure!(!cluster.has_exited(node)?, "node {node} has exited");
        let restart_after = |stopped: Result<()>| {
            stopped.and_then(|()| meanwhile())?;
            self.start(&[node])
        };
        match fault {
            Fault::Kill => restart_after(self.stop(&[node], None))?,
            Fault::PowerLoss(loss) => restart_after(self.stop(&[node], Some(loss)))?,
            Fault::Terminate => restart_after(self.terminate(node))?,
            Fault::TerminateInStagedQuery => restart_after(self.terminate_in_copy(node))?,
            Fault::Wipe => restart_after(cluster.wipe(node))?,
            Fault::Crash(step, moment, loss) => {
                self.crash(node, step, moment)?;
                restart_after(self.stop(&[node], loss))?;
            }
            Fault::Freeze => {
                cluster.freeze(node)?;
                let outcome = meanwhile();
                outcome.and(cluster.thaw(node))?;
            }
            Fault::Partition(cut) => self.partition(&self.links(node, cut)?, meanwhile)?,
            Fault::WrongClock { error_ms } => {
                machine.order(|orders| orders.clock_error_ms = error_ms)?;
                self.confirm(&[node], Event::ClockMisread)?;
                if error_ms.abs() > CLOCK_ERROR_BELIEVED_MS {
                    let has_yielded = || Ok(cluster.leader()? != node);
                    self.workload.wait_until("another leads", has_yielded)?;
                }
                meanwhile()?;
                machine.order(|orders| orders.clock_error_ms = 0)?;
            }
            Fault::FullDisk => self.fill_disk(node, meanwhile)?,
            Fault::FlippedBytes => self.flip_bytes(node, meanwhile)?,
        }
        self.struck.borrow_mut().pop();
        Ok(())
    }

    /// Returns once the node has been killed there.
    pub fn crash(&self, node: usize, step: Step, moment: Moment) -> Result<()> {
        let spared = self.random().random_range(0..4);
        self.order_crash(node, step, moment, spared)?;
        self.confirm(&[node], Event::Crashed)
    }

    /// The first `spared` syncs of that step pass.
    pub fn order_crash(&self, node: usize, step: Step, moment: Moment, spared: u32) -> Result<()> {
        let (directory, synced) = step.sync();
        let crash = Crash {
            directory: directory.into(),
            synced,
            moment,
            spared,
        };
        let machine = self.cluster.machine(node);
        machine.order(|orders| orders.crash = Some(crash))
    }

    /// Each link is a sender and a receiver.
    pub fn partition(&self, links: &[(usize, usize)], meanwhile: Meanwhile) -> Result<()> {
        let port = |node| self.cluster.ports(node).rpc;
        let cut = Vec::from_iter(links.iter().map(|(from, to)| (port(*from), port(*to))));
        let nodes = self.nodes();
        let mut machines = nodes.iter().map(|node| self.cluster.machine(*node));
        (machines.clone()).try_for_each(|it| it.order(|orders| orders.cut_links.extend(&cut)))?;
        self.confirm(&nodes, Event::PacketLost)?;
        meanwhile()?;
        // Those of a fault that began earlier stay.
        machines.try_for_each(|machine| {
            machine.order(|orders| {
                orders
                    .cut_links
                    .truncate(orders.cut_links.len() - cut.len())
            })
        })
    }

    fn links(&self, node: usize, cut: Cut) -> Result<Vec<(usize, usize)>> {
        let others = match cut {
            Cut::OneLink => vec![self.sound_frontend()?],
            _ => but(self.nodes(), node),
        };
        let links = |other| match cut {
            Cut::Deaf => vec![(other, node)],
            Cut::Mute => vec![(node, other)],
            Cut::Isolated | Cut::OneLink => vec![(other, node), (node, other)],
        };
        Ok(others.into_iter().flat_map(links).collect())
    }

    fn terminate(&self, node: usize) -> Result<()> {
        let exit = self.cluster.terminate(node)?;
        ensure!(exit.status.success(), "it ended with {}", exit.status);
        Ok(())
    }

    /// Tries until the signal falls within a copy, which must then write all its rows or none.
    fn terminate_in_copy(&self, node: usize) -> Result<()> {
        let explain = format!("EXPLAIN {}", copy_query(0));
        let mut session = Session::new(self.workload, self.sound_frontend()?);
        self.workload.wait_until("a copy is interrupted", || {
            let plan = self.query(&explain).unwrap_or_default();
            let trial = session.perform(Kind::Copy)?;
            if !plan.concat().concat().contains("Stage") || !trial.is_acknowledged() {
                return Ok(false);
            }
            let (copy, signalled) = thread::scope(|scope| {
                let copy = scope.spawn(|| session.perform(Kind::Copy));
                self.pause_up_to(trial.duration());
                let signalled = self.workload.now();
                self.terminate(node)?;
                anyhow::Ok((copy.join().ok().context("it panicked")??, signalled))
            })?;
            let is_interrupted = (copy.began..copy.ended).contains(&signalled);
            if !is_interrupted {
                self.start(&[node])?;
            }
            Ok(is_interrupted)
        })
    }

    /// A backend waits for room. A frontend stops, since it can neither vote nor append.
    fn fill_disk(&self, node: usize, meanwhile: Meanwhile) -> Result<()> {
        let machine = self.cluster.machine(node);
        machine.order(|orders| orders.is_disk_full = true)?;
        self.confirm(&[node], Event::WriteRefused)?;
        let is_frontend = self.cluster.frontends().contains(&node);
        if is_frontend {
            let exit = self.cluster.wait_for_exit(node)?;
            ensure!(exit.status.code() == Some(1), "{}", exit.status);
        }
        meanwhile()?;
        machine.order(|orders| orders.is_disk_full = false)?;
        self.start(Option::as_slice(&is_frontend.then_some(node)))
    }

    fn flip_bytes(&self, node: usize, meanwhile: Meanwhile) -> Result<()> {
        self.stop(&[node], None)?;
        flip_a_byte_in_every_segment(self.cluster, node)?;
        self.cluster.machine(node).disk()?.sync_everything()?;
        self.start(&[node])?;
        meanwhile()?;
        let mut checked = Ok(());
        let repaired = self.workload.wait_until("the damage is repaired", || {
            checked = self.check_every_table();
            Ok(checked.is_ok())
        });
        repaired.with_context(|| format!("{checked:?}"))?;
        let log = self.cluster.latest_log(node)?;
        ensure!(log.contains("is damaged") && log.contains("copied tablet"));
        Ok(())
    }

    /// Goes on after a failure, since a check is what finds the damage.
    fn check_every_table(&self) -> Result<()> {
        let mut client = self.connect()?;
        let tables = client.query("SHOW FULL TABLES")?;
        let tables = tables.iter().filter(|row| row[1] == "BASE TABLE");
        let check = |row: &Vec<String>| client.execute(&format!("ADMIN CHECK TABLE {}", row[0]));
        let outcomes = Vec::from_iter(tables.map(check));
        outcomes.into_iter().try_for_each(|it| it.map(drop))
    }
}

impl Fault {
    pub fn random(is_backend: bool, random: &mut impl Rng) -> Self {
        let loss = pick(&[Loss::Dropped, Loss::Torn], random);
        let moment = pick(&[Moment::Before, Moment::After], random);
        let mut steps = Step::ALL.to_vec();
        steps.retain(|step| (*step != Step::RaftLog) == is_backend);
        let error_ms = pick(&[700, 5_000, 86_400_000], random) * pick(&[-1, 1], random);
        let mut faults = vec![
            Self::Kill,
            Self::Terminate,
            Self::Freeze,
            Self::PowerLoss(loss),
            Self::Crash(pick(&steps, random), moment, None),
            Self::Crash(pick(&steps, random), moment, Some(loss)),
            Self::Partition(Cut::Isolated),
            Self::Partition(pick(&[Cut::Deaf, Cut::Mute], random)),
            Self::Partition(Cut::OneLink),
            Self::WrongClock { error_ms },
            Self::FullDisk,
            Self::Wipe,
        ];
        if is_backend {
            faults.extend([Self::FlippedBytes, Self::TerminateInStagedQuery]);
        }
        pick(&faults, random)
    }
}

pub fn pick<T: Copy>(choices: &[T], random: &mut impl Rng) -> T {
    *choices.choose(random).expect("there is a choice")
}

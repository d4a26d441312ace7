//! The faults that can happen to one node. Injecting a fault starts it, confirms that it took
//! effect, runs a callback while it lasts, and then repairs it.

use std::thread;

use anyhow::{Context, Result, ensure};
use freshet_machine::{CrashMoment, CrashPoint, FaultEvent, PowerLossMode, SyncTarget};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::scenario::{FaultScenario, without};
use crate::replicas::flip_a_byte_in_every_segment;
use crate::workload::{OperationKind, WorkloadClient, copy_query};

/// The largest clock error with which a frontend may still be the leader.
const LEADER_CLOCK_ERROR_MAX_MS: i64 = 1_000;

pub type DuringFault<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone, Copy, Debug)]
pub enum NodeFault {
    Kill,
    Terminate,
    Freeze,
    PowerLoss(PowerLossMode),
    /// A crash at one sync of a commit, optionally with a loss of power.
    Crash(SyncStep, CrashMoment, Option<PowerLossMode>),
    Partition(NetworkCut),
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
pub enum SyncStep {
    /// The sync of a segment file, for a large write or a checkpoint.
    Segment,
    SegmentName,
    /// The sync of the backend's log, for a staged write or a checkpoint.
    BackendLog,
    /// The sync of the Raft log, which is the commit point.
    RaftLog,
    Manifest,
    ManifestName,
}

#[derive(Clone, Copy, Debug)]
pub enum NetworkCut {
    /// The node is cut off from every other, in both directions.
    Isolated,
    /// The node receives nothing.
    Deaf,
    /// Nothing that the node sends arrives.
    Mute,
    /// The node is cut off from one frontend, in both directions.
    OneLink,
}

impl SyncStep {
    pub const ALL: [Self; 6] = [
        Self::Segment,
        Self::SegmentName,
        Self::BackendLog,
        Self::RaftLog,
        Self::Manifest,
        Self::ManifestName,
    ];

    fn sync(self) -> (&'static str, SyncTarget) {
        match self {
            Self::Segment => ("be/segments", SyncTarget::File),
            Self::SegmentName => ("be/segments", SyncTarget::Directory),
            Self::BackendLog => ("be/log", SyncTarget::File),
            Self::RaftLog => ("fe/log", SyncTarget::File),
            Self::Manifest => ("be/tablets", SyncTarget::File),
            Self::ManifestName => ("be/tablets", SyncTarget::Directory),
        }
    }
}

impl FaultScenario<'_> {
    pub fn inject(&self, fault: NodeFault, node: usize, meanwhile: DuringFault) -> Result<()> {
        self.faulty_nodes.borrow_mut().push(node);
        self.catch_clients_at_work();
        let (cluster, machine) = (self.cluster, self.cluster.machine(node));
        ensure!(!cluster.has_exited(node)?, "node {node} has exited");
        let restart_after = |stopped: Result<()>| {
            stopped.and_then(|()| meanwhile())?;
            self.start(&[node])
        };
        match fault {
            NodeFault::Kill => restart_after(self.stop(&[node], None))?,
            NodeFault::PowerLoss(loss) => restart_after(self.stop(&[node], Some(loss)))?,
            NodeFault::Terminate => restart_after(self.terminate(node))?,
            NodeFault::TerminateInStagedQuery => restart_after(self.terminate_in_copy(node))?,
            NodeFault::Wipe => restart_after(cluster.wipe(node))?,
            NodeFault::Crash(step, moment, loss) => {
                self.crash(node, step, moment)?;
                restart_after(self.stop(&[node], loss))?;
            }
            NodeFault::Freeze => {
                cluster.freeze(node)?;
                let outcome = meanwhile();
                outcome.and(cluster.thaw(node))?;
            }
            NodeFault::Partition(cut) => self.partition(&self.links(node, cut)?, meanwhile)?,
            NodeFault::WrongClock { error_ms } => {
                machine.configure(|settings| settings.clock_error_ms = error_ms)?;
                self.wait_for_event(&[node], FaultEvent::ClockMisread)?;
                if error_ms.abs() > LEADER_CLOCK_ERROR_MAX_MS {
                    let has_yielded = || Ok(cluster.leader()? != node);
                    self.workload.wait_until("another leads", has_yielded)?;
                }
                meanwhile()?;
                machine.configure(|settings| settings.clock_error_ms = 0)?;
            }
            NodeFault::FullDisk => self.fill_disk(node, meanwhile)?,
            NodeFault::FlippedBytes => self.flip_bytes(node, meanwhile)?,
        }
        self.faulty_nodes.borrow_mut().pop();
        Ok(())
    }

    /// Makes the node crash at a sync of this step, and waits until it has.
    pub fn crash(&self, node: usize, step: SyncStep, moment: CrashMoment) -> Result<()> {
        let syncs_to_skip = self.random().random_range(0..4);
        self.plan_crash(node, step, moment, syncs_to_skip)?;
        self.wait_for_event(&[node], FaultEvent::Crashed)
    }

    /// Sets the node to crash at a sync of this step, after `syncs_to_skip` of them have passed.
    pub fn plan_crash(
        &self,
        node: usize,
        step: SyncStep,
        moment: CrashMoment,
        syncs_to_skip: u32,
    ) -> Result<()> {
        let (directory, synced) = step.sync();
        let crash = CrashPoint {
            directory: directory.into(),
            synced,
            moment,
            syncs_to_skip,
        };
        let machine = self.cluster.machine(node);
        machine.configure(|settings| settings.crash = Some(crash))
    }

    /// Cuts `links` while `meanwhile` runs. Each link is a sender and a receiver.
    pub fn partition(&self, links: &[(usize, usize)], meanwhile: DuringFault) -> Result<()> {
        let port = |node| self.cluster.ports(node).rpc;
        let cut = Vec::from_iter(links.iter().map(|(from, to)| (port(*from), port(*to))));
        let nodes = self.nodes();
        let mut machines = nodes.iter().map(|node| self.cluster.machine(*node));
        (machines.clone())
            .try_for_each(|it| it.configure(|settings| settings.cut_links.extend(&cut)))?;
        self.wait_for_event(&nodes, FaultEvent::PacketLost)?;
        meanwhile()?;
        // Restore only these links. Those that an enclosing fault has cut stay cut.
        machines.try_for_each(|machine| {
            machine.configure(|settings| {
                settings
                    .cut_links
                    .truncate(settings.cut_links.len() - cut.len())
            })
        })
    }

    fn links(&self, node: usize, cut: NetworkCut) -> Result<Vec<(usize, usize)>> {
        let others = match cut {
            NetworkCut::OneLink => vec![self.healthy_frontend()?],
            _ => without(self.nodes(), node),
        };
        let links = |other| match cut {
            NetworkCut::Deaf => vec![(other, node)],
            NetworkCut::Mute => vec![(node, other)],
            NetworkCut::Isolated | NetworkCut::OneLink => vec![(other, node), (node, other)],
        };
        Ok(others.into_iter().flat_map(links).collect())
    }

    fn terminate(&self, node: usize) -> Result<()> {
        let exit = self.cluster.terminate(node)?;
        ensure!(exit.status.success(), "it ended with {}", exit.status);
        Ok(())
    }

    /// Sends SIGTERM during a distributed `INSERT ... SELECT`, and retries until the signal lands
    /// while one is running. The statement must write all its rows or none.
    fn terminate_in_copy(&self, node: usize) -> Result<()> {
        let explain = format!("EXPLAIN {}", copy_query(0));
        let mut session = WorkloadClient::new(self.workload, self.healthy_frontend()?);
        self.workload.wait_until("a copy is interrupted", || {
            let plan = self.query(&explain).unwrap_or_default();
            let trial = session.perform(OperationKind::Copy)?;
            if !plan.concat().concat().contains("Stage") || !trial.is_acknowledged() {
                return Ok(false);
            }
            let (copy, signalled) = thread::scope(|scope| {
                let copy = scope.spawn(|| session.perform(OperationKind::Copy));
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

    /// Fills the node's disk. A backend waits for free space. A frontend exits, since it can
    /// neither vote nor append to its log.
    fn fill_disk(&self, node: usize, meanwhile: DuringFault) -> Result<()> {
        let machine = self.cluster.machine(node);
        machine.configure(|settings| settings.is_disk_full = true)?;
        self.wait_for_event(&[node], FaultEvent::WriteRefused)?;
        let is_frontend = self.cluster.frontends().contains(&node);
        if is_frontend {
            let exit = self.cluster.wait_for_exit(node)?;
            ensure!(exit.status.code() == Some(1), "{}", exit.status);
        }
        meanwhile()?;
        machine.configure(|settings| settings.is_disk_full = false)?;
        self.start(Option::as_slice(&is_frontend.then_some(node)))
    }

    fn flip_bytes(&self, node: usize, meanwhile: DuringFault) -> Result<()> {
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

    /// Checks every table, even after one has failed, since it is the check that finds the damage.
    fn check_every_table(&self) -> Result<()> {
        let mut client = self.connect()?;
        let tables = client.query("SHOW FULL TABLES")?;
        let tables = tables.iter().filter(|row| row[1] == "BASE TABLE");
        let check = |row: &Vec<String>| client.execute(&format!("ADMIN CHECK TABLE {}", row[0]));
        let outcomes = Vec::from_iter(tables.map(check));
        outcomes.into_iter().try_for_each(|it| it.map(drop))
    }
}

impl NodeFault {
    pub fn random(is_backend: bool, random: &mut impl Rng) -> Self {
        let loss = pick(&[PowerLossMode::Dropped, PowerLossMode::Torn], random);
        let moment = pick(&[CrashMoment::Before, CrashMoment::After], random);
        let mut steps = SyncStep::ALL.to_vec();
        steps.retain(|step| (*step != SyncStep::RaftLog) == is_backend);
        let error_ms = pick(&[700, 5_000, 86_400_000], random) * pick(&[-1, 1], random);
        let mut faults = vec![
            Self::Kill,
            Self::Terminate,
            Self::Freeze,
            Self::PowerLoss(loss),
            Self::Crash(pick(&steps, random), moment, None),
            Self::Crash(pick(&steps, random), moment, Some(loss)),
            Self::Partition(NetworkCut::Isolated),
            Self::Partition(pick(&[NetworkCut::Deaf, NetworkCut::Mute], random)),
            Self::Partition(NetworkCut::OneLink),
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

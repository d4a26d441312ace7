//! A cluster on simulated machines, with clients at work on it, and the moves that faults are made of.

use std::cell::{RefCell, RefMut};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology};
use freshet_machine::{Event, Loss};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::workload::Workload;

/// About as long as an operation takes.
const STRIKE_DELAY_MAX: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    Leader,
    Follower,
    Backend,
}

/// What outlasts a workload.
pub struct Stage<'a> {
    pub cluster: &'a Cluster,
    pub random: RefCell<StdRng>,
    /// Those that have not been decommissioned.
    pub backends: RefCell<Vec<usize>>,
}

pub struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub stage: &'a Stage<'a>,
    pub workload: &'a Workload<'a>,
    /// The nodes that a fault holds now.
    pub struck: RefCell<Vec<usize>>,
}

impl<'a> Stage<'a> {
    pub fn new(cluster: &'a Cluster, random: StdRng) -> Self {
        let backends = match cluster.topology {
            Topology::Standalone => 0..1,
            _ => cluster.frontends().len()..cluster.node_count(),
        };
        Self {
            cluster,
            random: RefCell::new(random),
            backends: RefCell::new(backends.collect()),
        }
    }
}

impl Scene<'_> {
    pub fn random(&self) -> RefMut<'_, StdRng> {
        self.stage.random.borrow_mut()
    }

    pub fn backends(&self) -> Vec<usize> {
        self.stage.backends.borrow().clone()
    }

    pub fn nodes(&self) -> Vec<usize> {
        let mut nodes = [self.cluster.frontends(), self.backends()].concat();
        nodes.dedup();
        nodes
    }

    pub fn pick(&self, victim: Victim) -> Result<usize> {
        let candidates = match victim {
            Victim::Leader => vec![self.cluster.leader()?],
            Victim::Follower => but(self.cluster.frontends(), self.cluster.leader()?),
            Victim::Backend => self.backends(),
        };
        let picked = candidates.choose(&mut *self.random());
        picked.copied().context("there is no such node")
    }

    pub fn sound_frontend(&self) -> Result<usize> {
        let frontends = self.cluster.frontends().into_iter();
        let sound = frontends.filter(|node| !self.struck.borrow().contains(node));
        let picked = sound.choose(&mut *self.random());
        picked.context("every frontend is struck")
    }

    /// Runs `sql` on a new connection, through a frontend that no fault holds.
    pub fn query(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.connect()?.query(sql)
    }

    pub fn connect(&self) -> Result<Client> {
        self.workload.database.connect_to(self.sound_frontend()?)
    }

    /// Returns when the clients are in the midst of their operations.
    pub fn catch_clients_at_work(&self) {
        self.workload.rouse();
        self.pause_up_to(STRIKE_DELAY_MAX);
    }

    pub fn pause_up_to(&self, longest: Duration) {
        let share = self.random().random();
        thread::sleep(longest.mul_f64(share));
    }

    /// Waits until one of these machines tells that its latest orders have had an effect.
    pub fn confirm(&self, nodes: &[usize], event: Event) -> Result<()> {
        self.workload.wait_until(&format!("{event:?}"), || {
            self.workload.rouse();
            let has_told = |node: &usize| {
                let report = self.cluster.machine(*node).orders()?.report(event);
                anyhow::Ok(self.cluster.latest_log(*node)?.contains(&report))
            };
            // One may be down by another fault.
            Ok(nodes.iter().any(|node| has_told(node).unwrap_or(false)))
        })
    }

    /// Kills the nodes at once. With a `loss`, their disks forget what was not synced.
    pub fn stop(&self, nodes: &[usize], loss: Option<Loss>) -> Result<()> {
        nodes.iter().for_each(|node| self.cluster.kill(*node));
        for node in nodes {
            let machine = self.cluster.machine(*node);
            machine.order(|orders| (orders.crash, orders.is_disk_stalled) = (None, false))?;
            if let Some(loss) = loss {
                machine.disk()?.lose_power(loss, &mut *self.random())?;
            }
        }
        Ok(())
    }

    pub fn start(&self, nodes: &[usize]) -> Result<()> {
        let mut nodes = nodes.iter().copied();
        nodes
            .clone()
            .try_for_each(|node| self.cluster.launch(node))?;
        nodes.try_for_each(|node| self.cluster.wait_until_ready(node))
    }

    /// Waits until the cluster is whole and serves through every frontend.
    pub fn recover(&self) -> Result<()> {
        self.ensure_running()?;
        self.workload.advance_everywhere()?;
        let mut status = Default::default();
        let is_whole = || {
            self.ensure_running()?;
            status = self.cluster.admin_json(&["status"]).unwrap_or_default();
            let has_only = |role: &str, nodes: Vec<usize>| {
                let listed = status[role].as_array().map_or(&[][..], Vec::as_slice);
                let is_sound =
                    |it: &serde_json::Value| it["alive"] == true && it["is_voter"] != false;
                listed.len() == nodes.len() && listed.iter().all(is_sound)
            };
            Ok(has_only("frontends", self.cluster.frontends())
                && has_only("backends", self.backends())
                && status["under_replicated_tablets"] == 0)
        };
        let whole = self.workload.wait_until("the cluster is whole", is_whole);
        whole.with_context(|| status.to_string())
    }

    pub fn ensure_running(&self) -> Result<()> {
        for node in self.nodes() {
            ensure!(!self.cluster.has_exited(node)?, "node {node} has exited");
        }
        Ok(())
    }
}

pub fn but(mut nodes: Vec<usize>, left_out: usize) -> Vec<usize> {
    nodes.retain(|node| *node != left_out);
    nodes
}

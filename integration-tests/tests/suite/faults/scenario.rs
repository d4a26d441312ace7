//! A cluster on simulated machines with a workload running on it, and the actions from which faults
//! are built.

use std::cell::{RefCell, RefMut};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology};
use freshet_machine::{FaultEvent, PowerLossMode};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::workload::Workload;

/// The longest delay between waking the clients and a fault. An operation takes about this long.
const FAULT_DELAY_MAX: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultTarget {
    Leader,
    Follower,
    Backend,
}

/// The state of a fault test that lasts from one workload to the next.
pub struct FaultCluster<'a> {
    pub cluster: &'a Cluster,
    pub random: RefCell<StdRng>,
    /// The backends that have not been decommissioned.
    pub backends: RefCell<Vec<usize>>,
}

pub struct FaultScenario<'a> {
    pub cluster: &'a Cluster,
    pub fault_cluster: &'a FaultCluster<'a>,
    pub workload: &'a Workload<'a>,
    /// The nodes that have a fault at the moment.
    pub faulty_nodes: RefCell<Vec<usize>>,
}

impl<'a> FaultCluster<'a> {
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

impl FaultScenario<'_> {
    pub fn random(&self) -> RefMut<'_, StdRng> {
        self.fault_cluster.random.borrow_mut()
    }

    pub fn backends(&self) -> Vec<usize> {
        self.fault_cluster.backends.borrow().clone()
    }

    pub fn nodes(&self) -> Vec<usize> {
        let mut nodes = [self.cluster.frontends(), self.backends()].concat();
        nodes.dedup();
        nodes
    }

    pub fn pick(&self, victim: FaultTarget) -> Result<usize> {
        let candidates = match victim {
            FaultTarget::Leader => vec![self.cluster.leader()?],
            FaultTarget::Follower => without(self.cluster.frontends(), self.cluster.leader()?),
            FaultTarget::Backend => self.backends(),
        };
        let picked = candidates.choose(&mut *self.random());
        picked.copied().context("there is no such node")
    }

    pub fn healthy_frontend(&self) -> Result<usize> {
        let frontends = self.cluster.frontends().into_iter();
        let healthy = frontends.filter(|node| !self.faulty_nodes.borrow().contains(node));
        let picked = healthy.choose(&mut *self.random());
        picked.context("every frontend has a fault")
    }

    /// Runs `sql` on a new connection, through a frontend that has no fault.
    pub fn query(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.connect()?.query(sql)
    }

    pub fn connect(&self) -> Result<Client> {
        self.workload.database.connect_to(self.healthy_frontend()?)
    }

    /// Wakes the clients, and returns at a random point during their operations.
    pub fn catch_clients_at_work(&self) {
        self.workload.wake_clients();
        self.pause_up_to(FAULT_DELAY_MAX);
    }

    pub fn pause_up_to(&self, longest: Duration) {
        let fraction = self.random().random();
        thread::sleep(longest.mul_f64(fraction));
    }

    /// Waits until one of these machines reports `event` under its latest settings.
    pub fn wait_for_event(&self, nodes: &[usize], event: FaultEvent) -> Result<()> {
        self.workload.wait_until(&format!("{event:?}"), || {
            self.workload.wake_clients();
            let has_reported = |node: &usize| {
                let report = self.cluster.machine(*node).settings()?.report(event);
                anyhow::Ok(self.cluster.latest_log(*node)?.contains(&report))
            };
            // A node may be down because of another fault.
            Ok(nodes.iter().any(|node| has_reported(node).unwrap_or(false)))
        })
    }

    /// Kills the nodes at once. With a `loss`, their disks forget what was not synced.
    pub fn stop(&self, nodes: &[usize], loss: Option<PowerLossMode>) -> Result<()> {
        nodes.iter().for_each(|node| self.cluster.kill(*node));
        for node in nodes {
            let machine = self.cluster.machine(*node);
            machine
                .configure(|settings| (settings.crash, settings.is_disk_stalled) = (None, false))?;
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

    /// Waits until every node is up, every tablet is fully replicated, and every frontend serves.
    pub fn recover(&self) -> Result<()> {
        self.ensure_running()?;
        self.workload.advance_everywhere()?;
        let mut status = Default::default();
        let is_whole = || {
            self.ensure_running()?;
            status = self.cluster.admin_json(&["status"]).unwrap_or_default();
            let has_only = |role: &str, nodes: Vec<usize>| {
                let listed = status[role].as_array().map_or(&[][..], Vec::as_slice);
                let is_healthy =
                    |it: &serde_json::Value| it["alive"] == true && it["is_voter"] != false;
                listed.len() == nodes.len() && listed.iter().all(is_healthy)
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

pub fn without(mut nodes: Vec<usize>, left_out: usize) -> Vec<usize> {
    nodes.retain(|node| *node != left_out);
    nodes
}

//! What this frontend knows of the other members, from their replies to its peer heartbeats:
//! whether each is up, what its clock reads, and which snapshots it holds.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use freshet_rpc::ClusterCredentials;
use freshet_types::{ClusterVersion, Result, Tso};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::link::PeerLink;
use super::messages::{ClientPorts, PeerHeartbeat};
use crate::coordination::ClockReading;
use crate::raft::{GroupMembership, NodeId};

pub(crate) const PEER_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// A peer that takes longer to reply counts as down, and loses its table locks and labels.
pub(crate) const PEER_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the snapshots of a peer that is down are still kept readable.
const SNAPSHOT_LEASE: Duration = Duration::from_secs(30);

pub(crate) struct PeerDirectory {
    pub credentials: ClusterCredentials,
    known: Mutex<BTreeMap<NodeId, PeerStatus>>,
}

struct PeerStatus {
    link: PeerLink,
    /// When a heartbeat first failed. This is not the time of the last success, so that a frontend
    /// which wakes from a freeze does not blame its peers for the gap.
    down_since: Option<Instant>,
    clock: Option<ClockReading>,
    oldest_snapshot: Tso,
    version: Option<ClusterVersion>,
    ports: Option<ClientPorts>,
    offers_to_run_jobs: bool,
    job_hosts: Vec<NodeId>,
    _heartbeats: AbortOnDropHandle<()>,
}

impl PeerDirectory {
    pub fn new(credentials: ClusterCredentials) -> Self {
        Self {
            credentials,
            known: Mutex::default(),
        }
    }

    /// Makes the directory list exactly the members other than `own_id`. For each new peer,
    /// `start_heartbeats` starts a task, which is aborted when the peer leaves or moves.
    pub fn track(
        &self,
        members: &GroupMembership,
        own_id: NodeId,
        start_heartbeats: impl Fn(NodeId, PeerLink) -> JoinHandle<()>,
    ) {
        let mut known = self.known.lock();
        known.retain(|id, peer| {
            let node = members.get_node(id);
            node.is_some_and(|node| node.addr == peer.link.address)
        });
        for (&id, node) in members.nodes().filter(|(id, _)| **id != own_id) {
            if !known.contains_key(&id)
                && let Ok(link) = PeerLink::new(&node.addr, Some(id), &self.credentials)
            {
                let heartbeats = start_heartbeats(id, link.clone());
                let peer = PeerStatus {
                    link,
                    down_since: None,
                    clock: None,
                    oldest_snapshot: Tso::ZERO,
                    version: None,
                    ports: None,
                    offers_to_run_jobs: false,
                    job_hosts: Vec::new(),
                    _heartbeats: AbortOnDropHandle::new(heartbeats),
                };
                known.insert(id, peer);
            }
        }
    }

    /// Records a peer's reply to the heartbeat that was sent at `sent`, or that it gave none.
    pub fn record_heartbeat(
        &self,
        id: NodeId,
        address: &str,
        sent: Instant,
        reply: Result<PeerHeartbeat>,
    ) {
        let mut known = self.known.lock();
        let Some(peer) = known.get_mut(&id) else {
            return;
        };
        match reply {
            Ok(heartbeat) => {
                if peer.down_since.take().is_some() {
                    tracing::info!("frontend {address} is up");
                }
                peer.clock = ClockReading::new(heartbeat.clock, sent).or(peer.clock);
                peer.oldest_snapshot = heartbeat.oldest_snapshot;
                peer.version = Some(heartbeat.version);
                peer.ports = heartbeat.ports;
                peer.offers_to_run_jobs = heartbeat.offers_to_run_jobs;
                peer.job_hosts = heartbeat.job_hosts;
            }
            Err(cause) if peer.down_since.is_none() => {
                tracing::warn!("a frontend is down: {cause}");
                peer.down_since = Some(Instant::now());
                (peer.offers_to_run_jobs, peer.job_hosts) = (false, Vec::new());
            }
            Err(_) => {}
        }
    }

    pub fn link(&self, id: NodeId) -> Option<PeerLink> {
        self.known.lock().get(&id).map(|peer| peer.link.clone())
    }

    /// How long a peer has been down. It is `None` for a peer that is up, and for this frontend.
    pub fn down_for(&self, id: NodeId) -> Option<Duration> {
        Some(self.known.lock().get(&id)?.down_since?.elapsed())
    }

    pub fn is_up(&self, id: NodeId) -> bool {
        self.down_for(id).is_none()
    }

    /// Resolves when a peer goes down or leaves the group.
    pub async fn goes_down(&self, id: NodeId) {
        while self.link(id).is_some() && self.is_up(id) {
            sleep(PEER_HEARTBEAT_INTERVAL / 2).await;
        }
    }

    pub fn clock(&self, id: NodeId) -> Option<Tso> {
        self.known.lock().get(&id)?.clock?.now()
    }

    /// The highest cluster version that a peer last said it supports.
    pub fn version(&self, id: NodeId) -> Option<ClusterVersion> {
        self.known.lock().get(&id)?.version
    }

    pub fn ports(&self, id: NodeId) -> Option<ClientPorts> {
        self.known.lock().get(&id)?.ports
    }

    /// Whether a peer is up, and offers to run jobs.
    pub fn offers_to_run_jobs(&self, id: NodeId) -> bool {
        let known = self.known.lock();
        known.get(&id).is_some_and(|peer| peer.offers_to_run_jobs)
    }

    /// The frontends that a peer has chosen to run jobs. There are none unless it is up and leads.
    pub fn job_hosts(&self, id: NodeId) -> Vec<NodeId> {
        let known = self.known.lock();
        let hosts = known.get(&id).map(|peer| peer.job_hosts.clone());
        hosts.unwrap_or_default()
    }

    /// The oldest snapshot that a peer may be reading.
    pub fn oldest_snapshot(&self, id: NodeId) -> Tso {
        if self.down_for(id).is_some_and(|down| down > SNAPSHOT_LEASE) {
            return Tso::MAX;
        }
        let known = self.known.lock();
        known
            .get(&id)
            .map_or(Tso::ZERO, |peer| peer.oldest_snapshot)
    }

    pub fn forget_all(&self) {
        self.known.lock().clear();
    }
}

//! What a frontend knows of the others. It greets each of them several times a second, and learns
//! whether it is up, what its clock reads, which snapshots it holds and which backends it hears.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_rpc::Credentials;
use freshet_types::{ClusterVersion, Tso};
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::calls::{Call, Greeting, Link};
use super::clocks::Reading;
use super::types::{Members, NodeId};
use super::{ClientPorts, Meta};

pub(super) const GREETING_INTERVAL: Duration = Duration::from_millis(200);
/// A peer that takes longer is down, and loses its turns.
pub(super) const GREETING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the snapshots of a peer that is down are still kept readable.
const SNAPSHOT_LEASE: Duration = Duration::from_secs(30);

pub(super) struct Peers {
    pub credentials: Credentials,
    known: Mutex<BTreeMap<NodeId, Peer>>,
}

struct Peer {
    link: Link,
    /// Counted from a failure and not from the last success, so that a frontend which wakes from a
    /// freeze does not blame the others for it.
    down_since: Option<Instant>,
    clock: Option<Reading>,
    oldest_snapshot: Tso,
    version: Option<ClusterVersion>,
    ports: Option<ClientPorts>,
    _greeter: AbortOnDropHandle<()>,
}

impl Peers {
    pub fn new(credentials: Credentials) -> Self {
        Self {
            credentials,
            known: Mutex::default(),
        }
    }

    pub fn link(&self, id: NodeId) -> Option<Link> {
        self.known.lock().get(&id).map(|peer| peer.link.clone())
    }

    /// `None` for a peer that is up, and for this frontend itself.
    pub fn down_for(&self, id: NodeId) -> Option<Duration> {
        Some(self.known.lock().get(&id)?.down_since?.elapsed())
    }

    pub fn is_up(&self, id: NodeId) -> bool {
        self.down_for(id).is_none()
    }

    /// Also resolves if the peer leaves the group.
    pub async fn goes_down(&self, id: NodeId) {
        while self.link(id).is_some() && self.is_up(id) {
            sleep(GREETING_INTERVAL / 2).await;
        }
    }

    pub fn clock(&self, id: NodeId) -> Option<Tso> {
        self.known.lock().get(&id)?.clock?.now()
    }

    /// The highest that a peer last said it supports.
    pub fn version(&self, id: NodeId) -> Option<ClusterVersion> {
        self.known.lock().get(&id)?.version
    }

    pub fn ports(&self, id: NodeId) -> Option<ClientPorts> {
        self.known.lock().get(&id)?.ports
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

impl Meta {
    /// Greets exactly the other members from now on.
    pub(super) fn track_peers(self: &Arc<Self>, members: &Members) {
        let mut known = self.peers.known.lock();
        known.retain(|id, peer| {
            let node = members.get_node(id);
            node.is_some_and(|node| node.addr == peer.link.address)
        });
        for (&id, node) in members.nodes().filter(|(id, _)| **id != self.id) {
            if !known.contains_key(&id)
                && let Ok(link) = Link::new(&node.addr, Some(id), &self.peers.credentials)
            {
                let greeter = self.clone().keep_greeting(id, link.clone());
                let peer = Peer {
                    link,
                    down_since: None,
                    clock: None,
                    oldest_snapshot: Tso::ZERO,
                    version: None,
                    ports: None,
                    _greeter: AbortOnDropHandle::new(tokio::spawn(greeter)),
                };
                known.insert(id, peer);
            }
        }
    }

    pub(super) fn greeting(&self) -> Greeting {
        let members = self.role(|role| role.committed_membership_config.clone());
        let ids = members.nodes().map(|(id, _)| *id).collect();
        Greeting {
            id: self.id,
            address: self.place.address.clone(),
            cluster: self.identity.get().cluster,
            founders: self.place.founders.iter().cloned().sorted().collect(),
            members: (ids, members.log_id().map(|id| id.index)),
            clock: Tso::from_clock(),
            oldest_snapshot: self.oldest_own_snapshot(),
            backends: self.backends.silences(),
            version: ClusterVersion::LATEST,
            backend_versions: self.backends.versions(),
            ports: Some(self.place.ports),
        }
    }

    async fn keep_greeting(self: Arc<Self>, id: NodeId, link: Link) {
        loop {
            let sent = Instant::now();
            let reply = link.call::<Greeting>(&Call::Hello, GREETING_TIMEOUT).await;
            if let Ok(greeting) = &reply {
                self.backends.merge(sent, greeting);
                self.notice_removal(greeting);
            }
            if let Some(peer) = self.peers.known.lock().get_mut(&id) {
                match reply {
                    Ok(greeting) => {
                        if peer.down_since.take().is_some() {
                            tracing::info!("frontend {} is up", link.address);
                        }
                        peer.clock = Reading::new(greeting.clock, sent).or(peer.clock);
                        peer.oldest_snapshot = greeting.oldest_snapshot;
                        peer.version = Some(greeting.version);
                        peer.ports = greeting.ports;
                    }
                    Err(cause) if peer.down_since.is_none() => {
                        tracing::warn!("a frontend is down: {cause}");
                        peer.down_since = Some(Instant::now());
                    }
                    Err(_) => {}
                }
            }
            sleep(GREETING_INTERVAL).await;
        }
    }
}

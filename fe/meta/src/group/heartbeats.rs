//! Peer heartbeats. Each frontend calls every other five times a second, outside the log, and the
//! reply tells it what [`PeerHeartbeat`] lists.

use std::sync::Arc;
use std::time::Instant;

use freshet_types::{ClusterVersion, Tso};
use itertools::Itertools;
use tokio::time::sleep;

use super::MetaGroup;
use crate::peers::{
    PEER_HEARTBEAT_INTERVAL, PEER_HEARTBEAT_TIMEOUT, PeerHeartbeat, PeerLink, PeerMessage,
};
use crate::raft::{GroupMembership, NodeId};

impl MetaGroup {
    /// Sends heartbeats to exactly the other `members` from now on.
    pub(super) fn track_peers(self: &Arc<Self>, members: &GroupMembership) {
        self.peers.track(members, self.id, |id, link| {
            tokio::spawn(self.clone().run_heartbeats(id, link))
        });
    }

    pub(super) fn own_heartbeat(&self) -> PeerHeartbeat {
        let members = self.role(|role| role.committed_membership_config.clone());
        let ids = members.nodes().map(|(id, _)| *id).collect();
        PeerHeartbeat {
            id: self.id,
            address: self.member_config.address.clone(),
            cluster: self.identity.get().cluster,
            founders: self
                .member_config
                .founders
                .iter()
                .cloned()
                .sorted()
                .collect(),
            members: (ids, members.log_id().map(|id| id.index)),
            clock: Tso::from_clock(),
            oldest_snapshot: self.oldest_own_snapshot(),
            backends: self.backends.silences(),
            version: ClusterVersion::LATEST,
            backend_versions: self.backends.versions(),
            ports: Some(self.member_config.ports),
            offers_to_run_jobs: self.offers_to_run_jobs(),
            job_hosts: self.chosen_job_hosts(),
        }
    }

    async fn run_heartbeats(self: Arc<Self>, id: NodeId, link: PeerLink) {
        loop {
            let sent = Instant::now();
            let reply = link
                .call::<PeerHeartbeat>(&PeerMessage::Heartbeat, PEER_HEARTBEAT_TIMEOUT)
                .await;
            if let Ok(heartbeat) = &reply {
                self.backends
                    .merge(sent, &heartbeat.backends, &heartbeat.backend_versions);
                self.notice_removal(heartbeat);
            }
            self.peers.record_heartbeat(id, &link.address, sent, reply);
            sleep(PEER_HEARTBEAT_INTERVAL).await;
        }
    }
}

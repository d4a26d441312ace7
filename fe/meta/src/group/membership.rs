//! Changes to who is in the group, and to who leads it.
//!
//! A frontend joins as a learner and becomes a voter once it has caught up. The leader makes one
//! change at a time. Each change of voters passes through a joint membership, which a new leader
//! finishes if the old one did not.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use freshet_types::{ClusterVersion, Error, Result, bail, error};
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, timeout};

use super::MetaGroup;
use super::leader_requests::{REQUEST_TIMEOUT, RETRY_PAUSE};
use crate::peers::{
    AttemptFailure, ClientPorts, JoinRequest, LeaderRequest, PEER_HEARTBEAT_INTERVAL,
    PeerHeartbeat, PeerLink,
};
use crate::raft::NodeId;

/// How long one attempt waits for a member to catch up. A learner that needs longer asks again.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3);

/// A frontend, as this one sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMember {
    pub id: u64,
    /// The address of the frontend's RPC port.
    pub address: String,
    /// False while the frontend is still joining.
    pub is_voter: bool,
    pub is_leader: bool,
    pub is_alive: bool,
    /// The highest cluster version that the frontend last said it supports.
    pub version: Option<ClusterVersion>,
    /// `None` until the frontend has answered a peer heartbeat.
    pub ports: Option<ClientPorts>,
}

/// Holds the lock that lets one membership change run at a time.
type MembershipGuard = Arc<OwnedMutexGuard<()>>;

impl MetaGroup {
    /// The group's members, in order of address.
    pub fn members(&self) -> Vec<GroupMember> {
        let (members, leader) = (self.membership(), self.leader());
        let member = |(&id, node): (&NodeId, &BasicNode)| GroupMember {
            id,
            address: node.addr.clone(),
            is_voter: members.voter_ids().any(|voter| voter == id),
            is_leader: leader == Some(id),
            is_alive: self.peers.is_up(id),
            version: match id == self.id {
                true => Some(ClusterVersion::LATEST),
                false => self.peers.version(id),
            },
            ports: (id == self.id)
                .then_some(self.member_config.ports)
                .or_else(|| self.peers.ports(id)),
        };
        let mut members: Vec<_> = members.nodes().map(member).collect();
        members.sort_by(|a, b| a.address.cmp(&b.address));
        members
    }

    /// Transfers the leadership, and returns once the frontend at `address` leads.
    pub async fn transfer_leadership(&self, address: &str) -> Result<()> {
        let members = self.members_at(address).await?;
        let Some(voter) = members.iter().find(|member| member.is_voter) else {
            bail!(Invalid, "Frontend {address} is still joining");
        };
        self.ask_leader(LeaderRequest::HandOver(voter.id))
            .await
            .map(drop)
    }

    /// Removes the frontend at `address` from the group. If it is running, it stops once it learns
    /// of its removal.
    pub async fn remove_member(&self, address: &str) -> Result<()> {
        let members = self.members_at(address).await?;
        let ids: BTreeSet<_> = members.iter().map(|member| member.id).collect();
        let removes_self = ids.contains(&self.id);
        let reply = self.ask_leader(LeaderRequest::Remove(ids)).await?;
        if !removes_self {
            self.has_applied(reply.index, Instant::now() + REQUEST_TIMEOUT)
                .await;
        }
        Ok(())
    }

    /// Hands over the leadership, if this frontend has it and another can take it.
    pub async fn step_down(&self) {
        if self.is_leader()
            && let Some(successor) = self.successor()
            && self.raft.trigger().transfer_leader(successor).await.is_ok()
        {
            let wait = self.raft.wait(Some(HAND_OVER_TIMEOUT));
            let is_over = |leader: Option<NodeId>| leader.is_some_and(|leader| leader != self.id);
            let over = wait.metrics(|raft| is_over(raft.current_leader), "hand over");
            match over.await {
                Ok(_) => tracing::info!("another frontend has taken over the leadership"),
                Err(_) => tracing::warn!("the leadership was given up, but nobody has it yet"),
            }
        }
    }

    /// Runs until Raft stops. It keeps the peer heartbeats in step with the membership. On the
    /// leader it also finishes an interrupted membership change, and hands over the leadership if
    /// this machine's clock is wrong.
    pub(super) async fn maintain_membership(self: Arc<Self>) {
        let mut role = self.raft.server_metrics();
        let mut announced = None;
        loop {
            let members = self.membership();
            self.track_peers(&members);
            let leader = self.leader().and_then(|id| members.get_node(&id));
            let leader = leader.map(|node| node.addr.clone());
            if members.nodes().count() > 1 && leader.is_some() && leader != announced {
                announced = leader.inspect(|leader| tracing::info!("frontend {leader} leads"));
            }
            if self.is_leader() {
                self.finish_joint_membership();
                if self.proposal_clock().is_none()
                    && let Some(successor) = self.successor()
                {
                    tracing::warn!("this machine's clock is wrong, so it stops leading");
                    let _ = self.raft.trigger().transfer_leader(successor).await;
                }
            }
            if let Ok(Err(_stopped)) = timeout(PEER_HEARTBEAT_INTERVAL, role.changed()).await {
                return;
            }
        }
    }

    /// Stops this frontend if a peer has committed a later membership that lacks it.
    pub(super) fn notice_removal(&self, heartbeat: &PeerHeartbeat) {
        let (members, index) = &heartbeat.members;
        if let Some(admitted_at) = self.identity.get().admitted_at
            && *index > Some(admitted_at)
            && !members.contains(&self.id)
        {
            self.removal.cancel();
        }
    }

    /// Makes a joining frontend a voter. It replaces any other member at its address, which must be
    /// the same frontend from before it lost its disk.
    pub(super) async fn admit(&self, joiner: JoinRequest) -> Result<u64, AttemptFailure> {
        let JoinRequest { id, address, .. } = &joiner;
        let (guard, members) = self.begin_change().await?;
        PeerLink::new(address, None, &self.peers.credentials).map_err(AttemptFailure::Refused)?;
        let version = self.latest().cluster_version();
        (version.admit("this frontend", joiner.version)).map_err(AttemptFailure::Refused)?;
        let known = members.iter().find(|member| member.id == *id);
        let node = BTreeMap::from([(*id, BasicNode::new(address))]);
        match known {
            None if joiner.is_returning => return Err(AttemptFailure::Refused(removed_error())),
            None => {
                self.change_membership(&guard, ChangeMembers::AddNodes(node))
                    .await?
            }
            Some(known) if known.address == *address => {}
            Some(_) => {
                self.change_membership(&guard, ChangeMembers::SetNodes(node))
                    .await?
            }
        }
        if !known.is_some_and(|known| known.is_voter) {
            self.wait_until_caught_up(*id, address).await?;
            let (replaced, kept): (Vec<_>, Vec<_>) = (members.iter())
                .filter(|member| member.id != *id)
                .partition(|member| member.address == *address);
            let voters = kept.iter().filter(|member| member.is_voter);
            let voters = voters.map(|member| member.id).chain([*id]).collect();
            self.change_membership(&guard, ChangeMembers::ReplaceAllVoters(voters))
                .await?;
            self.drop_learners(&guard, replaced.iter().map(|member| member.id))
                .await?;
            tracing::info!("frontend {address} has joined");
        }
        self.confirm_leadership().await
    }

    pub(super) async fn remove_members(
        &self,
        ids: BTreeSet<NodeId>,
    ) -> Result<u64, AttemptFailure> {
        let (guard, members) = self.begin_change().await?;
        let voters = members.iter().filter(|member| member.is_voter);
        let (leaving, staying): (Vec<_>, Vec<_>) = voters.partition(|it| ids.contains(&it.id));
        if !leaving.is_empty() {
            let alive = staying.iter().filter(|member| member.is_alive).count();
            if alive * 2 <= staying.len() {
                return Err(AttemptFailure::Refused(match staying.len() {
                    0 => error!(Invalid, "The only frontend cannot be removed"),
                    left => error!(
                        Invalid,
                        "The removal would leave no majority, with {alive} of {left} frontends up"
                    ),
                }));
            }
            if ids.contains(&self.id) {
                self.step_down().await;
                return Err(AttemptFailure::Declined(
                    "the leader is handing over".into(),
                ));
            }
            let voters = staying.iter().map(|member| member.id).collect();
            self.change_membership(&guard, ChangeMembers::ReplaceAllVoters(voters))
                .await?;
        }
        self.drop_learners(&guard, ids.into_iter()).await?;
        self.confirm_leadership().await
    }

    /// Starts a transfer of the leadership, and then declines the request. The requester tries
    /// again, and succeeds when its request reaches the successor as the new leader.
    pub(super) async fn hand_over_to(&self, successor: NodeId) -> Result<u64, AttemptFailure> {
        if successor == self.id {
            return self.confirm_leadership().await;
        }
        if !self.candidates().contains(&successor) {
            // The successor may have come back a moment ago, so wait for its heartbeat.
            sleep(PEER_HEARTBEAT_INTERVAL * 2).await;
        }
        if !self.candidates().contains(&successor) {
            return Err(AttemptFailure::Refused(error!(
                Unavailable,
                "That frontend cannot lead: it is down, or its clock is wrong"
            )));
        }
        // Nothing commits during a transfer, so let the successor catch up before it starts.
        self.wait_until_caught_up(successor, "that is to lead")
            .await?;
        let _ = self.raft.trigger().transfer_leader(successor).await;
        let _ = timeout(HAND_OVER_TIMEOUT, self.leader_changes_from(self.id)).await;
        Err(AttemptFailure::Declined(
            "the leader is handing over".into(),
        ))
    }

    async fn members_at(&self, address: &str) -> Result<Vec<GroupMember>> {
        self.read_barrier().await?;
        let mut members = self.members();
        members.retain(|member| member.address == address);
        if members.is_empty() {
            bail!(Invalid, "No frontend has the address '{address}'");
        }
        Ok(members)
    }

    /// The other voters that could lead: those that are up and whose clocks are trusted.
    fn candidates(&self) -> Vec<NodeId> {
        let ids = self.trusted_clocks().into_iter().map(|(id, _)| id);
        ids.filter(|id| *id != self.id && self.peers.is_up(*id))
            .collect()
    }

    /// The candidate that has the most of the log.
    fn successor(&self) -> Option<NodeId> {
        let matched = self.raft.metrics().borrow_watched().replication.clone()?;
        let candidates = self.candidates().into_iter();
        candidates.max_by_key(|id| matched.get(id).copied().flatten())
    }

    async fn begin_change(&self) -> Result<(MembershipGuard, Vec<GroupMember>), AttemptFailure> {
        let busy = || AttemptFailure::Declined("another change of frontends is under way".into());
        let guard = self
            .membership_lock
            .clone()
            .try_lock_owned()
            .map_err(|_| busy())?;
        self.confirm_leadership().await?;
        if self.is_joint() {
            return Err(busy());
        }
        Ok((Arc::new(guard), self.members()))
    }

    /// Changes the membership in a task of its own, which finishes even if the caller gives up.
    pub(super) async fn change_membership(
        &self,
        guard: &MembershipGuard,
        change: ChangeMembers<NodeId, BasicNode>,
    ) -> Result<(), AttemptFailure> {
        let (raft, guard) = (self.raft.clone(), guard.clone());
        let change = tokio::spawn(async move {
            let _guard = guard;
            raft.change_membership(change, false).await.map(drop)
        });
        // Every failure leaves the change in doubt, since even a refusal may come after the first
        // of its two steps.
        let changed = change
            .await
            .map_err(|cause| AttemptFailure::Lost(cause.to_string()))?;
        changed.map_err(|cause| AttemptFailure::Lost(cause.to_string()))
    }

    /// Drops those of `ids` that are learners.
    async fn drop_learners(
        &self,
        guard: &MembershipGuard,
        ids: impl Iterator<Item = NodeId>,
    ) -> Result<(), AttemptFailure> {
        let members = self.membership();
        let learners: BTreeSet<_> = members.membership().learner_ids().collect();
        let ids: BTreeSet<_> = ids.filter(|id| learners.contains(id)).collect();
        match ids.is_empty() {
            true => Ok(()),
            false => {
                self.change_membership(guard, ChangeMembers::RemoveNodes(ids))
                    .await
            }
        }
    }

    /// Waits until a member has every entry that is committed now, and its clock is known.
    async fn wait_until_caught_up(&self, id: NodeId, name: &str) -> Result<(), AttemptFailure> {
        let committed = *self.applied_index.borrow();
        let has_caught_up = || {
            let matched = self.raft.metrics().borrow_watched().replication.clone();
            let matched = matched.and_then(|matched| *matched.get(&id)?);
            matched.is_some_and(|at| at.index >= committed) && self.peers.clock(id).is_some()
        };
        let deadline = Instant::now() + CATCH_UP_TIMEOUT;
        while !has_caught_up() {
            if Instant::now() > deadline {
                return Err(AttemptFailure::Declined(match self.peers.is_up(id) {
                    true => format!("the frontend {name} is still catching up"),
                    false => format!("the leader cannot reach the frontend {name}"),
                }));
            }
            sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    fn is_joint(&self) -> bool {
        self.membership().membership().get_joint_config().len() > 1
    }

    fn finish_joint_membership(&self) {
        if self.is_joint()
            && let Ok(guard) = self.membership_lock.clone().try_lock_owned()
        {
            let raft = self.raft.clone();
            tokio::spawn(async move {
                let no_more = ChangeMembers::AddVoterIds(BTreeSet::new());
                if raft.change_membership(no_more, false).await.is_err() {
                    sleep(PEER_HEARTBEAT_INTERVAL).await;
                }
                drop(guard);
            });
        }
    }
}

pub(super) fn removed_error() -> Error {
    error!(
        Invalid,
        "this frontend was removed from its cluster; to join again, it needs an empty data directory"
    )
}

//! How a frontend becomes a voter in its group.
//!
//! A group begins with one member, and all the others join it. Of several founders, the one with
//! the least address founds the group, and only after every one of them has said that it has no
//! cluster. So a founder that lost its disk joins again, or waits, and never founds a second
//! cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use freshet_rpc::ClusterCredentials;
use freshet_types::{ClusterId, ClusterVersion, ErrorKind, Password, Result, bail, error};
use futures::future::{join_all, select_ok};
use itertools::Itertools;
use openraft::{BasicNode, ChangeMembers, ReadPolicy, ServerState};
use tokio::time::sleep;

use super::leader_requests::REQUEST_TIMEOUT;
use super::membership::removed_error;
use super::{MetaGroup, unavailable};
use crate::peers::{
    ClientPorts, JoinRequest, PEER_HEARTBEAT_TIMEOUT, PeerHeartbeat, PeerLink, PeerMessage,
};
use crate::raft::MemberIdentity;
use crate::state::MetaCommand;

const JOIN_RETRY_PAUSE: Duration = Duration::from_millis(50);
/// This is longer than the member that is asked may take, so that its reason for failing arrives.
const JOIN_TIMEOUT: Duration = REQUEST_TIMEOUT.saturating_add(Duration::from_secs(2));

/// A frontend's address, and how it finds its cluster. With no founders and nothing to join, a new
/// frontend founds a cluster alone.
#[derive(Clone, Default)]
pub struct MemberConfig {
    /// The `HOST:PORT` by which other nodes reach its RPC port.
    pub address: String,
    pub ports: ClientPorts,
    /// Every founding frontend, this one included.
    pub founders: Vec<String>,
    /// Frontends of a running cluster.
    pub join: Vec<String>,
    pub credentials: ClusterCredentials,
    /// Used only if this frontend founds the cluster.
    pub root_password: Option<Password>,
}

/// The result of a step towards joining the group.
enum JoinProgress {
    Done,
    /// The step must be tried again once other frontends have acted. This says what it waits for.
    Waiting(String),
}

impl MetaGroup {
    /// Returns once this frontend is a voter and has caught up, however long the others take to
    /// start. [`Self::routes`] must be served meanwhile.
    pub async fn join_group(&self) -> Result<()> {
        loop {
            let cause = tokio::select! {
                progress = self.try_join() => match progress {
                    Ok(JoinProgress::Done) => return Ok(()),
                    Ok(JoinProgress::Waiting(cause)) => cause,
                    // A call to another frontend failed, and that frontend may yet start.
                    Err(cause) if cause.kind == ErrorKind::Unavailable => cause.message,
                    Err(cause) => return Err(cause),
                },
                () = self.removal.cancelled() => return Err(removed_error()),
            };
            if self.waiting_for.lock().replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::info!("waiting for other frontends: {cause}");
            }
            sleep(JOIN_RETRY_PAUSE).await;
        }
    }

    pub(super) fn require_joined(&self) -> Result<()> {
        if self.identity.get().admitted_at.is_some() {
            return Ok(());
        }
        let waiting_for = self.waiting_for.lock();
        let cause = waiting_for.as_deref().unwrap_or("it is starting");
        bail!(
            Unavailable,
            "This frontend has not joined its cluster yet: {cause}"
        )
    }

    /// Starts the group at once if this frontend depends on no other.
    pub(super) async fn join_if_alone(&self) -> Result<()> {
        let members = self.membership();
        if members.log_id().is_none() && self.seeds().next().is_none() {
            if let Some(cluster) = self.identity.get().cluster {
                bail!(
                    Invalid,
                    "this frontend was joining cluster {cluster}; start it with --join to finish"
                );
            }
            self.found_group().await?;
        } else if members.voter_ids().eq([self.id]) {
            let elected = self.raft.trigger().elect(false).await;
            elected.map_err(unavailable)?;
            self.lead_alone().await?;
        }
        if self.seeds().next().is_none() && self.membership().voter_ids().eq([self.id]) {
            self.record_admission().await?;
        }
        Ok(())
    }

    async fn try_join(&self) -> Result<JoinProgress> {
        if self.identity.get().cluster.is_none()
            && let waiting @ JoinProgress::Waiting(_) = self.find_cluster().await?
        {
            return Ok(waiting);
        }
        if !self.is_voter_here() {
            self.ask_to_join().await?;
        }
        self.catch_up().await?;
        if !self.is_voter_here() {
            return Ok(JoinProgress::Waiting(
                "this frontend is not a voter yet".into(),
            ));
        }
        // Wait for a majority of the founders. Until then, a commit would have fewer copies than
        // the operator asked for.
        let (voters, founders) = (
            self.membership().voter_ids().count(),
            self.member_config.founders.len(),
        );
        if self.identity.get().admitted_at.is_none() && voters * 2 <= founders {
            let cause = format!("{voters} of {founders} founders have joined");
            return Ok(JoinProgress::Waiting(cause));
        }
        self.record_admission().await?;
        Ok(JoinProgress::Done)
    }

    /// Learns the cluster's id from the other frontends, or founds the cluster if that is this
    /// frontend's job.
    async fn find_cluster(&self) -> Result<JoinProgress> {
        let links = self.links(self.seeds())?;
        let probe = async |link: &PeerLink| {
            link.call::<PeerHeartbeat>(&PeerMessage::Heartbeat, PEER_HEARTBEAT_TIMEOUT)
                .await
        };
        let replies = join_all(links.iter().map(probe)).await;
        let clusters = replies.iter().flatten().filter_map(|reply| reply.cluster);
        match clusters.unique().at_most_one() {
            Ok(Some(cluster)) => return self.adopt(cluster).await.map(|()| JoinProgress::Done),
            Ok(None) => {}
            Err(_) => bail!(
                Invalid,
                "the frontends at {} are not of one cluster",
                self.seeds().join(", ")
            ),
        }
        let replies: Vec<_> = replies.into_iter().try_collect()?;
        if self.member_config.founders.is_empty() {
            let cause = "the frontends to join have no cluster yet";
            return Ok(JoinProgress::Waiting(cause.into()));
        }
        if replies.iter().all(|reply| reply.id != self.id) {
            let address = &self.member_config.address;
            bail!(Invalid, "--peers must list this frontend too, {address}");
        }
        let own = self.own_heartbeat().founders;
        if let Some(other) = replies.iter().find(|reply| reply.founders != own) {
            let address = &other.address;
            let cause = format!("frontend {address} was given other --peers");
            return Ok(JoinProgress::Waiting(cause));
        }
        let first = replies
            .iter()
            .min_by_key(|reply| (&reply.address, reply.id));
        let first = first.expect("it is among them");
        if first.id != self.id {
            let cause = format!("{} is to found the cluster", first.address);
            return Ok(JoinProgress::Waiting(cause));
        }
        self.found_group().await?;
        Ok(JoinProgress::Done)
    }

    async fn found_group(&self) -> Result<()> {
        let initialized = self.raft.initialize(self.own_node()).await;
        initialized.map_err(unavailable)?;
        self.lead_alone().await
    }

    async fn lead_alone(&self) -> Result<()> {
        let wait = self.raft.wait(None);
        let leads = wait.state(ServerState::Leader, "start").await;
        leads.map_err(unavailable)?;
        // This has no time limit, since it waits for the log to be replayed.
        let read = self.raft.ensure_linearizable(ReadPolicy::ReadIndex);
        read.await.map_err(unavailable)?;
        if self.latest().cluster().is_none() {
            let found = MetaCommand::FoundCluster {
                cluster: ClusterId(rand::random()),
                root_password: self
                    .member_config
                    .root_password
                    .clone()
                    .unwrap_or(Password::None),
            };
            self.propose(found).await?;
            self.raise_version().await?;
        }
        let cluster = self.latest().cluster();
        self.adopt(cluster.expect("it has just been founded"))
            .await?;
        if !self.is_voter_here() {
            let moved = ChangeMembers::SetNodes(self.own_node());
            let moved = self.raft.change_membership(moved, true).await;
            moved.map_err(unavailable)?;
        }
        Ok(())
    }

    async fn adopt(&self, cluster: ClusterId) -> Result<()> {
        self.member_config.credentials.join(cluster)?;
        (self.identity.update(|own| own.cluster = Some(cluster))).await
    }

    /// Asks a member of the group to make this frontend a voter at its current address.
    async fn ask_to_join(&self) -> Result<()> {
        let members = self.members().into_iter().filter(|it| it.id != self.id);
        let members: Vec<_> = members.map(|member| member.address).collect();
        let links = self.links(self.seeds().chain(&members))?;
        if links.is_empty() {
            bail!(
                Invalid,
                "this frontend knows no other; start it with --join"
            );
        }
        let probe = |link: PeerLink| {
            Box::pin(async move {
                let reply: PeerHeartbeat = link
                    .call(&PeerMessage::Heartbeat, PEER_HEARTBEAT_TIMEOUT)
                    .await?;
                match reply.id != self.id && reply.members.0.contains(&reply.id) {
                    true => Ok(link),
                    false => Err(error!(Unavailable, "no member of the cluster answers")),
                }
            })
        };
        let (member, _) = select_ok(links.into_iter().map(probe)).await?;
        let joiner = JoinRequest {
            id: self.id,
            address: self.member_config.address.clone(),
            is_returning: self.identity.get().admitted_at.is_some(),
            version: ClusterVersion::LATEST,
        };
        member
            .call::<u64>(&PeerMessage::Join(joiner), JOIN_TIMEOUT)
            .await?;
        Ok(())
    }

    async fn record_admission(&self) -> Result<()> {
        let index = *self.applied_index.borrow();
        let admit = |own: &mut MemberIdentity| _ = own.admitted_at.get_or_insert(index);
        self.identity.update(admit).await
    }

    fn is_voter_here(&self) -> bool {
        let mut members = self.members().into_iter();
        members
            .any(|it| it.id == self.id && it.is_voter && it.address == self.member_config.address)
    }

    fn own_node(&self) -> BTreeMap<u64, BasicNode> {
        BTreeMap::from([(self.id, BasicNode::new(&self.member_config.address))])
    }

    /// The addresses from `--peers` and `--join`.
    fn seeds(&self) -> impl Iterator<Item = &String> {
        self.member_config
            .founders
            .iter()
            .chain(&self.member_config.join)
    }

    fn links<'a>(&self, addresses: impl Iterator<Item = &'a String>) -> Result<Vec<PeerLink>> {
        let link = |address: &String| PeerLink::new(address, None, &self.member_config.credentials);
        addresses.unique().map(link).collect()
    }
}

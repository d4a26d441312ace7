//! The messages that frontends send to each other.
//!
//! They travel as MessagePack with the names of their fields and variants, and a frontend of the
//! last release must be able to read them. So a renamed field or variant keeps its old name on the
//! wire, and a new field needs a default.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use freshet_types::{
    BackendId, ClusterId, ClusterVersion, Error, Result, TableId, Tso, WriteId, error,
};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::raft::{AppliedPosition, MetaRaftTypes, NodeId, Vote};
use crate::state::{CommandOutcome, MetaCommand, ProposalId};

/// A call from one frontend to another. The first five variants are Raft's own messages.
#[derive(Serialize, Deserialize)]
pub(crate) enum PeerMessage {
    Append(AppendEntriesRequest<MetaRaftTypes>),
    Vote(VoteRequest<MetaRaftTypes>),
    PreVote(VoteRequest<MetaRaftTypes>),
    Snapshot(Vote, AppliedPosition, Bytes),
    TransferLeader(TransferLeaderRequest<MetaRaftTypes>),
    /// Answered with a [`PeerHeartbeat`].
    #[serde(rename = "Hello")]
    Heartbeat,
    /// Sent to the leader. Answered with a `Result<LeaderReply, AttemptFailure>`.
    #[serde(rename = "Errand")]
    LeaderRequest(LeaderRequest),
    /// Sent to any member, which forwards it to the leader.
    Join(JoinRequest),
    /// Answered with the running loads that the frontend has planned. Needs cluster version 2.
    RunningLoads,
    /// Stops a running load. Needs cluster version 2.
    StopLoad(WriteId),
}

/// A request for something that only the leader can do. Each is safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost each commit an allocation"
)]
pub(crate) enum LeaderRequest {
    /// Appends a command to the log.
    Propose {
        /// Identifies the copies of this proposal. It is set just before the first attempt.
        id: Option<ProposalId>,
        command: MetaCommand,
        /// The tables on which the leader takes a shared lock. If it would have to wait for that,
        /// it proposes nothing and replies with no outcome.
        #[serde(rename = "yields_on")]
        tables_to_lock: BTreeSet<TableId>,
        /// The keys to lock in those of the tables that are not locked whole.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        keys_to_lock: BTreeMap<TableId, BTreeSet<u64>>,
    },
    /// Asks for the index that a linearizable read must wait for.
    ConfirmLeadership,
    /// Makes a frontend a voter.
    Admit(JoinRequest),
    /// Removes these members from the group.
    Remove(BTreeSet<NodeId>),
    /// Transfers the leadership to this member.
    HandOver(NodeId),
}

/// A frontend's request to be a voter at this address.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    pub id: NodeId,
    pub address: String,
    /// Whether the frontend has been a voter before. If so, and it is no member now, it was
    /// removed.
    pub is_returning: bool,
    /// The highest cluster version that the frontend supports.
    #[serde(default)]
    pub version: ClusterVersion,
}

/// The leader's reply to a request that it has handled.
#[derive(Serialize, Deserialize)]
pub(crate) struct LeaderReply {
    /// The index of a committed entry. Any state that includes it shows the request's effect.
    pub index: u64,
    /// The outcome, if the request was a proposal and no write lock was in its way.
    pub outcome: Option<Result<CommandOutcome>>,
}

/// Why one attempt at a leader request gave no reply.
#[derive(Serialize, Deserialize)]
pub(crate) enum AttemptFailure {
    /// The attempt had no effect, and another may succeed.
    Declined(String),
    /// The attempt may have taken effect, or may yet.
    Lost(String),
    /// The attempt had no effect, and another would fail in the same way.
    Refused(Error),
}

/// What a frontend says about itself in reply to a peer heartbeat.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerHeartbeat {
    pub id: NodeId,
    pub address: String,
    pub cluster: Option<ClusterId>,
    /// The frontend's `--peers`, sorted.
    pub founders: Vec<String>,
    /// The newest membership that the frontend knows to be committed, and that entry's index.
    pub members: (BTreeSet<NodeId>, Option<u64>),
    pub clock: Tso,
    /// The frontend holds no snapshot older than this, and will take none.
    pub oldest_snapshot: Tso,
    /// How long ago each backend was last heard from.
    pub backends: Vec<(BackendId, Duration)>,
    /// The highest cluster version that the frontend supports.
    #[serde(default)]
    pub version: ClusterVersion,
    /// The highest cluster version that each backend supports.
    #[serde(default)]
    pub backend_versions: BTreeMap<BackendId, ClusterVersion>,
    #[serde(default)]
    pub ports: Option<ClientPorts>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offers_to_run_jobs: bool,
    /// If the frontend leads, the frontends that are to run jobs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub job_hosts: Vec<NodeId>,
}

/// Where a frontend serves clients, on the host of its RPC port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientPorts {
    pub query: u16,
    pub http: u16,
}

pub(crate) fn encode(message: &impl Serialize) -> Bytes {
    let bytes = rmp_serde::to_vec_named(message);
    bytes.expect("messages serialize").into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| error!(Invalid, "a message between frontends is malformed: {cause}"))
}

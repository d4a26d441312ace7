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
use crate::state::{Command, Outcome, ProposalId};

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerMessage {
    Append(AppendEntriesRequest<MetaRaftTypes>),
    Vote(VoteRequest<MetaRaftTypes>),
    PreVote(VoteRequest<MetaRaftTypes>),
    Snapshot(Vote, AppliedPosition, Bytes),
    TransferLeader(TransferLeaderRequest<MetaRaftTypes>),
    /// Answered with a [`Greeting`].
    #[serde(rename = "Hello")]
    Heartbeat,
    /// For the leader. Answered with a `Result<Done, Miss>`.
    #[serde(rename = "Errand")]
    LeaderRequest(LeaderRequest),
    /// For any member, which takes it to the leader.
    Join(JoinRequest),
    /// Since cluster version 2. Answered with the loads that the frontend has planned.
    RunningLoads,
    /// Since cluster version 2.
    StopLoad(WriteId),
}

/// What only the leader can do. Each is safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum LeaderRequest {
    Propose {
        /// Set just before the first attempt.
        id: Option<ProposalId>,
        command: Command,
        /// It is put off if somebody has a turn at one of these.
        #[serde(rename = "yields_on")]
        tables_to_lock: BTreeSet<TableId>,
    },
    ConfirmLeadership,
    Admit(JoinRequest),
    Remove(BTreeSet<NodeId>),
    HandOver(NodeId),
}

/// A frontend that wants to be a voter at this address.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    pub id: NodeId,
    pub address: String,
    /// It has been one before, so if it is not one now, it was removed.
    pub is_returning: bool,
    /// The highest that it supports.
    #[serde(default)]
    pub version: ClusterVersion,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LeaderReply {
    /// A state that includes this committed entry shows the errand's effect.
    pub index: u64,
    /// A proposal's, unless it was put off.
    pub outcome: Option<Result<Outcome>>,
}

/// Why one attempt at an errand came to nothing.
#[derive(Serialize, Deserialize)]
pub(crate) enum AttemptFailure {
    /// It had no effect, and another may succeed.
    Declined(String),
    /// It may have had its effect, or may yet.
    Lost(String),
    /// It had no effect, and nor would another.
    Refused(Error),
}

/// What a frontend tells any other about itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerHeartbeat {
    pub id: NodeId,
    pub address: String,
    pub cluster: Option<ClusterId>,
    /// Its `--peers`, sorted.
    pub founders: Vec<String>,
    /// The newest membership that it knows to be committed, and that entry's index.
    pub members: (BTreeSet<NodeId>, Option<u64>),
    pub clock: Tso,
    /// It holds no older snapshot, and will take none.
    pub oldest_snapshot: Tso,
    /// How long ago each backend was last heard from.
    pub backends: Vec<(BackendId, Duration)>,
    /// The highest that it supports.
    #[serde(default)]
    pub version: ClusterVersion,
    /// The highest that each backend supports.
    #[serde(default)]
    pub backend_versions: BTreeMap<BackendId, ClusterVersion>,
    #[serde(default)]
    pub ports: Option<ClientPorts>,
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

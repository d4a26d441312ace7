//! What frontends say to one another, and the connection that carries it.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as _;
use std::iter::successors;
use std::time::Duration;

use bytes::Bytes;
use freshet_proto::GroupCall;
use freshet_proto::group_client::GroupClient;
use freshet_rpc::{Channel, Credentials};
use freshet_types::{
    BackendId, ClusterId, ClusterVersion, Error, ErrorKind, Result, TableId, Tso, WriteId, error,
};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ClientPorts;
use super::types::{NodeId, Progress, Types, Vote};
use crate::{Command, Outcome, ProposalId};

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(Vote, Progress, Bytes),
    TransferLeader(TransferLeaderRequest<Types>),
    /// Answered with a [`Greeting`].
    Hello,
    /// For the leader. Answered with a `Result<Done, Miss>`.
    Errand(Errand),
    /// For any member, which takes it to the leader.
    Join(Applicant),
    /// Since cluster version 2. Answered with the loads that the frontend has planned.
    RunningLoads,
    /// Since cluster version 2.
    StopLoad(WriteId),
}

/// What only the leader can do. Each is safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Errand {
    Propose {
        /// Set just before the first attempt.
        id: Option<ProposalId>,
        command: Command,
        /// It is put off if somebody has a turn at one of these.
        yields_on: BTreeSet<TableId>,
    },
    ConfirmLeadership,
    Admit(Applicant),
    Remove(BTreeSet<NodeId>),
    HandOver(NodeId),
}

/// A frontend that wants to be a voter at this address.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Applicant {
    pub id: NodeId,
    pub address: String,
    /// It has been one before, so if it is not one now, it was removed.
    pub is_returning: bool,
    /// The highest that it supports.
    #[serde(default)]
    pub version: ClusterVersion,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Done {
    /// A state that includes this committed entry shows the errand's effect.
    pub index: u64,
    /// A proposal's, unless it was put off.
    pub outcome: Option<Result<Outcome>>,
}

/// Why one attempt at an errand came to nothing.
#[derive(Serialize, Deserialize)]
pub(super) enum Miss {
    /// It had no effect, and another may succeed.
    Declined(String),
    /// It may have had its effect, or may yet.
    Lost(String),
    /// It had no effect, and nor would another.
    Refused(Error),
}

/// What a frontend tells any other about itself.
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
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

/// The way to one address. With a target, whoever else answers there refuses the call.
#[derive(Clone)]
pub(super) struct Link {
    pub address: String,
    pub client: GroupClient<Channel>,
    target: Option<NodeId>,
}

impl Link {
    pub fn new(address: &str, target: Option<NodeId>, credentials: &Credentials) -> Result<Self> {
        let client = GroupClient::new(credentials.channel(address)?);
        Ok(Self {
            address: address.to_owned(),
            client: client.max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX),
            target,
        })
    }

    pub async fn call<T: DeserializeOwned>(&self, call: &Call, limit: Duration) -> Result<T> {
        let reply = tokio::time::timeout(limit, self.send(call)).await;
        let late = |_| error!(Unavailable, "frontend {} does not answer", self.address);
        decode(&reply.map_err(late)?.map_err(|status| self.error(&status))?)
    }

    pub async fn run_errand(&self, errand: Errand) -> Result<Done, Miss> {
        match self.send(&Call::Errand(errand)).await {
            Ok(reply) => decode(&reply).map_err(|cause| Miss::Lost(cause.message))?,
            Err(status) => {
                let error = self.error(&status);
                let mut causes = successors(status.source(), |&cause| cause.source());
                let was_not_delivered = error.kind == ErrorKind::AccessDenied
                    || causes.any(|cause| cause.is::<tonic::ConnectError>());
                Err(match was_not_delivered {
                    true => Miss::Declined(error.message),
                    false => Miss::Lost(error.message),
                })
            }
        }
    }

    async fn send(&self, call: &Call) -> Result<Bytes, tonic::Status> {
        let call = GroupCall {
            target: self.target,
            call: encode(call),
        };
        Ok(self.client.clone().call(call).await?.into_inner().reply)
    }

    fn error(&self, status: &tonic::Status) -> Error {
        freshet_rpc::error_from(&format!("frontend {}", self.address), status)
    }
}

pub(super) fn encode(message: &impl Serialize) -> Bytes {
    let bytes = rmp_serde::to_vec_named(message);
    bytes.expect("messages serialize").into()
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| error!(Invalid, "a message between frontends is malformed: {cause}"))
}

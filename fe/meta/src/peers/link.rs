//! The gRPC connection to another frontend.

use std::error::Error as _;
use std::iter::successors;
use std::time::Duration;

use bytes::Bytes;
use freshet_proto::GroupCall;
use freshet_proto::group_client::GroupClient;
use freshet_rpc::{ClusterCredentials, RpcChannel};
use freshet_types::{Error, ErrorKind, Result, error};
use serde::de::DeserializeOwned;

use super::messages::{AttemptFailure, LeaderReply, LeaderRequest, PeerMessage, decode, encode};
use crate::raft::NodeId;

/// A connection to one address. If it has a target id, any other frontend that answers at that
/// address refuses its calls.
#[derive(Clone)]
pub(crate) struct PeerLink {
    pub address: String,
    pub client: GroupClient<RpcChannel>,
    target: Option<NodeId>,
}

impl PeerLink {
    pub fn new(
        address: &str,
        target: Option<NodeId>,
        credentials: &ClusterCredentials,
    ) -> Result<Self> {
        let client = GroupClient::new(credentials.channel(address)?);
        Ok(Self {
            address: address.to_owned(),
            client: client.max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX),
            target,
        })
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        message: &PeerMessage,
        limit: Duration,
    ) -> Result<T> {
        let reply = tokio::time::timeout(limit, self.send(message)).await;
        let late = |_| error!(Unavailable, "frontend {} does not answer", self.address);
        decode(&reply.map_err(late)?.map_err(|status| self.error(&status))?)
    }

    /// Sends a leader request once. A failure counts as having had no effect only if the request is
    /// known not to have been delivered.
    pub async fn ask_leader(&self, request: LeaderRequest) -> Result<LeaderReply, AttemptFailure> {
        match self.send(&PeerMessage::LeaderRequest(request)).await {
            Ok(reply) => decode(&reply).map_err(|cause| AttemptFailure::Lost(cause.message))?,
            Err(status) => {
                let error = self.error(&status);
                let mut causes = successors(status.source(), |&cause| cause.source());
                let was_not_delivered = error.kind == ErrorKind::AccessDenied
                    || causes.any(|cause| cause.is::<tonic::ConnectError>());
                Err(match was_not_delivered {
                    true => AttemptFailure::Declined(error.message),
                    false => AttemptFailure::Lost(error.message),
                })
            }
        }
    }

    async fn send(&self, message: &PeerMessage) -> Result<Bytes, tonic::Status> {
        let call = GroupCall {
            target: self.target,
            call: encode(message),
        };
        Ok(self.client.clone().call(call).await?.into_inner().reply)
    }

    fn error(&self, status: &tonic::Status) -> Error {
        freshet_rpc::error_from(&format!("frontend {}", self.address), status)
    }
}

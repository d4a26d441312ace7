//! Holding a running load's label at the leader, and listing or stopping the running loads of every
//! frontend.

use std::sync::Arc;
use std::time::Duration;

use freshet_proto::LabelRequest;
use freshet_types::{ClusterVersion, DatabaseId, Error, Result, WriteId};
use futures::future::join_all;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::MetaGroup;
use super::leader_requests::RETRY_PAUSE;
use crate::coordination::{LabelHold, LabelResult, LockGuards, RunningLoad};
use crate::peers::PeerMessage;
use crate::raft::NodeId;
use crate::state::LoadTransaction;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

impl MetaGroup {
    /// Holds a label for a load, or returns the id of the running load that has it.
    pub async fn hold_label(
        self: &Arc<Self>,
        database: DatabaseId,
        label: &str,
        write: WriteId,
    ) -> Result<LabelResult<LabelHold>> {
        let request = LabelRequest {
            holder: self.id,
            database: database.0,
            label: label.to_owned(),
            write: write.0,
        };
        let (mut leader, answer) = self.take_label(&request).await?;
        let mut held = match answer {
            Ok(held) => held,
            Err(owner) => return Ok(Err(owner)),
        };
        let meta = self.clone();
        let keep = async move {
            loop {
                meta.leader_changes_from(leader).await;
                drop(held);
                let Ok((next, Ok(again))) = meta.take_label(&request).await else {
                    return;
                };
                (leader, held) = (next, again);
                sleep(RETRY_PAUSE).await;
            }
        };
        Ok(Ok(LabelHold::new(tokio::spawn(keep))))
    }

    /// The leader's side of [`Self::hold_label`].
    pub(super) async fn take_label_here(&self, request: &LabelRequest) -> LabelResult<LockGuards> {
        let (database, write) = (DatabaseId(request.database), WriteId(request.write));
        self.labels.take(database, &request.label, write).await
    }

    async fn take_label(
        &self,
        request: &LabelRequest,
    ) -> Result<(NodeId, LabelResult<LockGuards>)> {
        let ask = |leader| self.ask_for_label(leader, request);
        self.get_from_leader(ask).await
    }

    async fn ask_for_label(
        &self,
        leader: NodeId,
        request: &LabelRequest,
    ) -> Option<LabelResult<LockGuards>> {
        if leader == self.id {
            return Some(self.take_label_here(request).await);
        }
        let mut client = self.peers.link(leader)?.client;
        let ask = async {
            let mut call = client.hold_label(request.clone()).await.ok()?.into_inner();
            Some(match call.message().await.ok()??.owner_write {
                Some(owner) => Err(WriteId(owner)),
                None => Ok(vec![Box::new(parking_lot::Mutex::new(call)) as _]),
            })
        };
        tokio::select! {
            answer = ask => answer,
            () = self.peers.goes_down(leader) => None,
        }
    }

    /// Lists a load as running. Its write has no fragments yet.
    pub fn add_running_load(&self, load: LoadTransaction, label: LabelHold) -> RunningLoad {
        self.running_loads.add(load, label)
    }

    /// The running loads of every frontend, and an error for each frontend that did not answer.
    pub async fn running_loads(&self) -> (Vec<Arc<LoadTransaction>>, Vec<Error>) {
        let (mut loads, mut gaps) = (self.running_loads.list(), Vec::new());
        for answer in self.call_peers::<Vec<_>>(&PeerMessage::RunningLoads).await {
            match answer {
                Ok(more) => loads.extend(more),
                Err(cause) => gaps.push(cause),
            }
        }
        (loads, gaps)
    }

    /// Stops a load on every frontend. Its abort must be in the log already, since that is what
    /// keeps it from committing. So if a frontend misses this call, the load only does needless
    /// work.
    pub async fn stop_running_load(&self, id: WriteId) {
        self.running_loads.stop(id);
        self.call_peers::<()>(&PeerMessage::StopLoad(id)).await;
    }

    /// Calls every peer that is up. One that is down has lost its labels, so its loads no longer
    /// count as running.
    async fn call_peers<T: DeserializeOwned>(&self, call: &PeerMessage) -> Vec<Result<T>> {
        if self.latest().cluster_version() < ClusterVersion::V2 {
            return Vec::new();
        }
        let alive = self.members().into_iter().filter(|member| member.is_alive);
        let links: Vec<_> = alive
            .filter_map(|member| self.peers.link(member.id))
            .collect();
        join_all(links.iter().map(|link| link.call(call, ANSWER_TIMEOUT))).await
    }
}

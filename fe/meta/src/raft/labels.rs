//! The labels of running loads, which the leader keeps in memory.
//!
//! A hold ends with its holder, so a load that is retried after a crash need not wait out the first
//! attempt's timeout. It is taken again from each new leader, and may be lost in between. Holds only
//! spare a second load its work: the check of the label at the commit is what makes it safe.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use dashmap::mapref::entry::Entry;
use freshet_proto::LabelRequest;
use freshet_types::{DatabaseId, Result, WriteId};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Meta;
use super::errands::RETRY_PAUSE;
use super::turns::Held;
use super::types::NodeId;

/// The hold of a load that has just ended takes a moment to be let go.
const RELEASE_WAIT: Duration = Duration::from_millis(500);

type Key = (DatabaseId, String);
/// The error is the load that has the label.
pub(super) type Answer<T> = std::result::Result<T, WriteId>;

#[derive(Default)]
pub(super) struct Labels(Arc<DashMap<Key, WriteId>>);

/// While it lives, other loads are refused the label.
pub struct LabelHold {
    _keeping: AbortOnDropHandle<()>,
}

struct Guard(Arc<DashMap<Key, WriteId>>, Key);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.remove(&self.1);
    }
}

impl Labels {
    pub async fn take(&self, request: &LabelRequest) -> Answer<Held> {
        let key = (DatabaseId(request.database), request.label.clone());
        let deadline = Instant::now() + RELEASE_WAIT;
        loop {
            let user = match self.0.entry(key.clone()) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    entry.insert(WriteId(request.write));
                    return Ok(vec![Box::new(Guard(self.0.clone(), key))]);
                }
            };
            // A load's own hold may linger through a frontend that has failed.
            if user.0 == request.write {
                return Ok(Held::new());
            }
            if Instant::now() >= deadline {
                return Err(user);
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

impl Meta {
    /// Holds a label for a load, or gives the id of the running load that has it.
    pub async fn hold_label(
        self: &Arc<Self>,
        database: DatabaseId,
        label: &str,
        write: WriteId,
    ) -> Result<Answer<LabelHold>> {
        let request = LabelRequest {
            holder: self.id,
            database: database.0,
            label: label.to_owned(),
            write: write.0,
        };
        let (mut leader, answer) = self.take_label(&request).await?;
        let mut held = match answer {
            Ok(held) => held,
            Err(user) => return Ok(Err(user)),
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
        let _keeping = AbortOnDropHandle::new(tokio::spawn(keep));
        Ok(Ok(LabelHold { _keeping }))
    }

    async fn take_label(&self, request: &LabelRequest) -> Result<(NodeId, Answer<Held>)> {
        let ask = |leader| self.ask_for_label(leader, request);
        self.get_from_leader(ask).await
    }

    async fn ask_for_label(&self, leader: NodeId, request: &LabelRequest) -> Option<Answer<Held>> {
        if leader == self.id {
            return Some(self.labels.take(request).await);
        }
        let mut client = self.peers.link(leader)?.client;
        let ask = async {
            let mut call = client.hold_label(request.clone()).await.ok()?.into_inner();
            Some(match call.message().await.ok()??.user {
                Some(user) => Err(WriteId(user)),
                None => Ok(vec![Box::new(parking_lot::Mutex::new(call)) as _]),
            })
        };
        tokio::select! {
            answer = ask => answer,
            () = self.peers.goes_down(leader) => None,
        }
    }
}

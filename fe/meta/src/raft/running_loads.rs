//! The loads that are still taking rows. The log knows nothing of them, so each frontend lists
//! those that it planned, in memory, and is asked when one is to be shown or aborted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use freshet_env::execution::Execution;
use freshet_types::{ClusterVersion, Error, Result, WriteId, error};
use futures::future::join_all;
use serde::de::DeserializeOwned;

use super::calls::Call;
use super::{LabelHold, Meta};
use crate::Load;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct RunningLoads {
    /// A load whose plan was lost on its way begins again, so its id can be here twice.
    entries: DashMap<u64, (Arc<Load>, LabelHold)>,
    next_key: AtomicU64,
}

/// Keeps a load listed, and its label held, until this is dropped or the load is stopped.
pub struct RunningLoad(Arc<Meta>, u64);

impl Drop for RunningLoad {
    fn drop(&mut self) {
        self.0.running_loads.entries.remove(&self.1);
    }
}

impl RunningLoads {
    pub fn list(&self) -> Vec<Arc<Load>> {
        self.entries.iter().map(|entry| entry.0.clone()).collect()
    }

    /// The label is freed at once, since the node that takes the rows may be frozen.
    pub fn stop(&self, id: WriteId) {
        self.entries.retain(|_, (load, _)| load.write.id != id);
        let cause = error!(Interrupted, "The load was aborted through _stream_load_2pc");
        Execution::join(id.0).stop(cause);
    }
}

impl Meta {
    /// `load` has no shares yet.
    pub fn add_running_load(self: &Arc<Self>, load: Load, label: LabelHold) -> RunningLoad {
        let key = self.running_loads.next_key.fetch_add(1, Ordering::Relaxed);
        self.running_loads
            .entries
            .insert(key, (Arc::new(load), label));
        RunningLoad(self.clone(), key)
    }

    /// Those of every frontend, and why any frontend's are missing.
    pub async fn running_loads(&self) -> (Vec<Arc<Load>>, Vec<Error>) {
        let (mut loads, mut gaps) = (self.running_loads.list(), Vec::new());
        for answer in self.call_peers::<Vec<_>>(&Call::RunningLoads).await {
            match answer {
                Ok(more) => loads.extend(more),
                Err(cause) => gaps.push(cause),
            }
        }
        (loads, gaps)
    }

    /// Its abort must be in the log already, which is what keeps it from committing. So a frontend
    /// that misses this call only lets the load work in vain.
    pub async fn stop_running_load(&self, id: WriteId) {
        self.running_loads.stop(id);
        self.call_peers::<()>(&Call::StopLoad(id)).await;
    }

    /// A frontend that is down has lost its labels, so it is not asked.
    async fn call_peers<T: DeserializeOwned>(&self, call: &Call) -> Vec<Result<T>> {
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

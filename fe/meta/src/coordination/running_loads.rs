//! The loads that are still taking rows.
//!
//! The log knows nothing of them. Each frontend lists in memory the loads that it planned, and the
//! others ask it when a load is to be shown or aborted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use freshet_env::execution::Execution;
use freshet_types::{WriteId, error};

use super::labels::LabelHold;
use crate::state::LoadTransaction;

#[derive(Default)]
pub(crate) struct RunningLoads {
    /// The key is not the load's id. A load is planned again if the reply with its plan was lost,
    /// so one id can be here twice.
    entries: DashMap<u64, (Arc<LoadTransaction>, LabelHold)>,
    next_key: AtomicU64,
}

/// Keeps a load listed, and its label held, until this is dropped or the load is stopped.
pub struct RunningLoad(Arc<RunningLoads>, u64);

impl Drop for RunningLoad {
    fn drop(&mut self) {
        self.0.entries.remove(&self.1);
    }
}

impl RunningLoads {
    pub fn add(self: &Arc<Self>, load: LoadTransaction, label: LabelHold) -> RunningLoad {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.entries.insert(key, (Arc::new(load), label));
        RunningLoad(self.clone(), key)
    }

    pub fn list(&self) -> Vec<Arc<LoadTransaction>> {
        self.entries.iter().map(|entry| entry.0.clone()).collect()
    }

    /// Stops a load. Its label is freed at once, without waiting for the node that takes the rows,
    /// which may be frozen.
    pub fn stop(&self, id: WriteId) {
        self.entries.retain(|_, (load, _)| load.write.id != id);
        let cause = error!(Interrupted, "The load was aborted through _stream_load_2pc");
        Execution::join(id.0).stop(cause);
    }
}

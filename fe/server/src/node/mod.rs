//! One frontend process: what its sessions share, and the servers that it runs.

mod backends;
mod feed;
mod placement;
mod servers;
mod snapshots;
mod turns;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use freshet_common::backend::Backend;
use freshet_common::settings::Settings;
use freshet_common::{BackendId, ClusterId, Result, Tso};
use freshet_meta::{Command, Meta};
use freshet_planner::Planner;

pub use servers::Listeners;
pub(crate) use servers::authenticate;
pub(crate) use snapshots::Snapshot;
pub(crate) use turns::Turn;

const DEFAULT_MEMORY_PERCENT: u64 = 60;

pub struct Node {
    pub(crate) settings: Settings,
    pub(crate) meta: Meta,
    pub(crate) planner: Planner,
    pub(crate) backends: backends::Backends,
    pub(crate) turns: turns::Turns,
    snapshots: Arc<snapshots::Snapshots>,
}

impl Node {
    pub async fn open(
        directory: &Path,
        settings: &Settings,
        rpc_address: String,
    ) -> Result<Arc<Self>> {
        let meta = Meta::open(directory, rpc_address).await?;
        if meta.latest().cluster().is_none() {
            meta.propose(Command::Found(ClusterId(rand::random())))
                .await?;
        }
        let memory_bytes = settings
            .mem_limit_bytes
            .unwrap_or_else(default_memory_bytes);
        Ok(Arc::new(Self {
            settings: settings.clone(),
            meta,
            planner: Planner::new(memory_bytes, &directory.join("spill"))?,
            backends: Default::default(),
            turns: Default::default(),
            snapshots: Default::default(),
        }))
    }

    /// Makes calls to a backend in this process go to it directly.
    pub fn attach_local_backend(&self, id: BackendId, backend: Arc<dyn Backend>) {
        self.backends.attach(id, backend);
    }

    /// A snapshot that holds every commit acknowledged before this call.
    pub(crate) async fn snapshot(&self) -> Result<Snapshot> {
        self.meta.linearize().await?;
        Ok(self.snapshots.take(&self.meta))
    }

    /// Returns once no commit can still take a TSO at or below `tso`, which must not lie ahead of
    /// the clock by more than its own millisecond.
    pub(crate) async fn settle(&self, tso: Tso) -> Result<()> {
        while self.meta.latest().last_tso() < tso {
            if Tso::from_clock() < tso {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            self.meta.propose(Command::Tick).await?;
        }
        Ok(())
    }
}

fn default_memory_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let container = system.cgroup_limits().map(|limits| limits.total_memory);
    let bytes = container.unwrap_or(system.total_memory()) / 100 * DEFAULT_MEMORY_PERCENT;
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

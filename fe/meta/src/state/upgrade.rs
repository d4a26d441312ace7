//! The cluster version, and what raising it does to the stored state.
//!
//! Until the version rises, old frontends apply the same log. So an entry must have exactly its old
//! effect, and the state must hold nothing that they cannot read.

use freshet_common::{ClusterVersion, Result, bail};

use super::State;

impl State {
    pub fn cluster_version(&self) -> ClusterVersion {
        self.counters.version
    }

    /// Fails, with the reason, if the cluster is not yet at the version that brings `feature`.
    pub fn require_version(&self, version: ClusterVersion, feature: &str) -> Result<()> {
        let current = self.cluster_version();
        if current < version {
            bail!(
                Unsupported,
                "{feature} needs cluster version {version}, and the cluster is at {current} until \
                 every node has been upgraded and is up"
            );
        }
        Ok(())
    }

    pub(super) fn raise_version(&mut self, version: ClusterVersion) {
        self.counters.version = version.max(self.counters.version);
    }
}

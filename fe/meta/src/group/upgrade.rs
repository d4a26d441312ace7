//! Raises the cluster version once every node supports a higher one.
//!
//! A node that is down holds the version back, since it may return on the old build. Once the
//! version has risen, a node that is too old is refused when it joins or registers.

use std::time::Duration;

use freshet_types::{BackendId, ClusterVersion, Result};

use super::MetaGroup;
use crate::state::MetaCommand;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A few of a backend's heartbeats. An older report may be from a process that has since been
/// replaced.
const REPORT_AGE_MAX: Duration = Duration::from_secs(2);

impl MetaGroup {
    /// Raises the version whenever it can, until it is the latest. This never returns.
    pub async fn keep_raising_version(&self) {
        while self.latest().cluster_version() < ClusterVersion::LATEST {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if let Err(cause) = self.raise_version().await {
                tracing::warn!("the cluster version was not raised: {cause}");
            }
        }
        std::future::pending().await
    }

    /// Raises the version, if this frontend leads and every node supports a higher one.
    pub async fn raise_version(&self) -> Result<()> {
        if !self.is_leader() || self.version_to_raise_to().is_none() {
            return Ok(());
        }
        // No frontend may join between checking the nodes' versions and raising the cluster's.
        let _guard = self.membership_lock.lock().await;
        self.catch_up().await?;
        if let Some(version) = self.version_to_raise_to() {
            self.propose(MetaCommand::RaiseVersion(version)).await?;
            tracing::info!("the cluster version is now {version}");
        }
        Ok(())
    }

    fn version_to_raise_to(&self) -> Option<ClusterVersion> {
        let state = self.latest();
        let frontends = self.members().into_iter();
        let frontends = frontends.map(|member| member.version.filter(|_| member.is_alive));
        let backends = state.backends().map(|(id, _)| self.reported_version(id));
        let lowest = frontends.chain(backends).min().flatten();
        lowest.filter(|lowest| *lowest > state.cluster_version())
    }

    fn reported_version(&self, backend: BackendId) -> Option<ClusterVersion> {
        let is_recent = self.backends.last_heard(backend)?.elapsed() < REPORT_AGE_MAX;
        self.backends.version(backend).filter(|_| is_recent)
    }
}

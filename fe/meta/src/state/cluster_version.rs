//! The cluster version, which gates new features during a rolling upgrade.
//!
//! Until the version rises, frontends of the last release apply the same log. So an entry must have
//! exactly its old effect, and the state must hold nothing that they cannot read.

use std::sync::Arc;

use freshet_api::backend::ChangeMode;
use freshet_types::schema::KeyModel;
use freshet_types::{ClusterVersion, Result, bail};

use super::MetaState;
use super::streams::Stream;

impl MetaState {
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
        for stream in self.streams.clone().values() {
            self.insert_stream(stream.clone());
        }
    }

    /// Adds or replaces a stream, and converts it if it is from cluster version 1 and the cluster
    /// is past that. Its table must have been inserted first.
    ///
    /// A converted stream goes on giving what it gave before: no deletes for removed partitions,
    /// and only appends from a Duplicate Key table.
    pub(super) fn insert_stream(&mut self, mut stream: Arc<Stream>) {
        if self.cluster_version() >= ClusterVersion::V2 && stream.on_truncate.is_none() {
            let table = self.tables.get(&stream.table);
            let stream = Arc::make_mut(&mut stream);
            stream.on_truncate = Some(stream.on_truncate());
            if table.is_some_and(|table| table.schema().model == KeyModel::Duplicate) {
                stream.mode = ChangeMode::AppendOnly;
            }
        }
        self.streams.insert(stream.id, stream);
    }
}

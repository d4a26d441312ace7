//! The snapshot: one synced file that holds the whole state as of one entry.
//!
//! The file is replaced atomically and never by an older one, since the log may already have been
//! purged up to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use bytes::Bytes;
use freshet_env::durable::{self, Format};
use freshet_types::{ClusterVersion, Error, Result};
use openraft::RaftSnapshotBuilder;
use openraft::type_config::alias::SnapshotOf;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::records;
use super::types::{Applied, Progress, Types};
use crate::State;

const SNAPSHOT: Format = Format {
    name: "metadata snapshot",
    tag: *b"FSNP",
    version: 2,
};

/// The contents of a snapshot file.
pub(super) type SnapshotBytes = Vec<u8>;
pub(super) type Snapshot = SnapshotOf<Types, SnapshotBytes>;

pub(super) struct SnapshotFile {
    path: PathBuf,
    /// How far the file goes. Locked while the file is read or replaced.
    saved: Mutex<Option<Progress>>,
    _open: TaskTrackerToken,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    progress: Progress,
    records: Vec<(Bytes, Bytes)>,
}

impl SnapshotFile {
    /// Also returns what the file holds, which is the empty state if there is no file.
    pub fn open(path: &Path, storage: &TaskTracker) -> Result<(Arc<Self>, Applied)> {
        let applied = SNAPSHOT.load(path)?.map(Contents::assemble).transpose()?;
        let file = Self {
            path: path.to_owned(),
            saved: Mutex::new(applied.as_ref().map(|applied| applied.progress.clone())),
            _open: storage.token(),
        };
        Ok((Arc::new(file), applied.unwrap_or_default()))
    }

    pub async fn read(self: &Arc<Self>) -> io::Result<Option<Snapshot>> {
        self.blocking(|file| {
            let saved = file.saved.lock();
            let Some(meta) = saved.clone() else {
                return Ok(None);
            };
            let bytes = fs::read(&file.path);
            let snapshot = bytes.map_err(|cause| Error::io(file.path.display(), cause))?;
            // Damage should stop this node, and not the one that it is sent to.
            SNAPSHOT.decode::<IgnoredAny>(&snapshot)?;
            Ok(Some(Snapshot { meta, snapshot }))
        })
        .await
    }

    /// Checks and saves another node's snapshot, and returns what it holds.
    pub async fn install(self: &Arc<Self>, bytes: SnapshotBytes) -> io::Result<Applied> {
        self.blocking(move |file| {
            let applied = SNAPSHOT.decode::<Contents>(&bytes)?.assemble()?;
            file.save(&applied.progress, &bytes)?;
            Ok(applied)
        })
        .await
    }

    fn save(&self, progress: &Progress, bytes: &[u8]) -> Result<()> {
        let mut saved = self.saved.lock();
        // A snapshot that was being built can be overtaken by one from the leader.
        if saved
            .as_ref()
            .is_none_or(|saved| saved.last_log_id <= progress.last_log_id)
        {
            durable::replace_file(&self.path, bytes)?;
            *saved = Some(progress.clone());
        }
        Ok(())
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let file = self.clone();
        spawn_blocking(move || work(&file))
            .await?
            .map_err(io::Error::other)
    }
}

impl Contents {
    fn of(applied: &Applied) -> Self {
        let mut records = Vec::new();
        records::differences(&State::default(), &applied.state, |record| {
            records.extend(record.new.map(|value| (record.key.into(), value.into())));
        });
        Self {
            progress: applied.progress.clone(),
            records,
        }
    }

    fn assemble(self) -> Result<Applied> {
        let state = records::assemble(self.records.into_iter().map(Ok))?;
        Ok(Applied {
            progress: self.progress,
            state,
        })
    }
}

pub(super) struct SnapshotBuilder {
    pub file: Arc<SnapshotFile>,
    pub applied: Applied,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotBytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let applied = self.applied.clone();
        let build = move |file: &SnapshotFile| {
            // The file is sent to followers, which may be old until the cluster version rises.
            let version = match applied.state.cluster_version() {
                ClusterVersion::V1 => 1,
                _ => SNAPSHOT.version,
            };
            let snapshot = Format {
                version,
                ..SNAPSHOT
            }
            .encode(&Contents::of(&applied));
            file.save(&applied.progress, &snapshot)?;
            Ok(Snapshot {
                meta: applied.progress,
                snapshot,
            })
        };
        self.file.blocking(build).await
    }
}

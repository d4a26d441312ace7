//! The Raft snapshot: one synced file that holds the whole state as of one entry. It lets the log
//! be purged, and is sent to a follower that needs purged entries.
//!
//! The file is replaced atomically and never by an older one, since the log may already have been
//! purged up to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use bytes::Bytes;
use freshet_env::durable::{self, StoredFormat};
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
use super::types::{AppliedPosition, AppliedState, MetaRaftTypes};
use crate::state::MetaState;

const SNAPSHOT: StoredFormat = StoredFormat {
    name: "metadata snapshot",
    tag: *b"FSNP",
    version: 2,
};

/// The contents of a snapshot file.
pub(crate) type SnapshotBytes = Vec<u8>;
pub(crate) type RaftSnapshot = SnapshotOf<MetaRaftTypes, SnapshotBytes>;

pub(crate) struct SnapshotFile {
    path: PathBuf,
    /// The last entry that the file includes. This is locked while the file is read or replaced.
    saved: Mutex<Option<AppliedPosition>>,
    /// The size of the file.
    pub bytes: Arc<AtomicU64>,
    _open: TaskTrackerToken,
}

#[derive(Serialize, Deserialize)]
struct SnapshotContents {
    progress: AppliedPosition,
    records: Vec<(Bytes, Bytes)>,
}

impl SnapshotFile {
    /// Opens the file and returns its state too, which is the empty state if there is no file.
    pub fn open(path: &Path, storage: &TaskTracker) -> Result<(Arc<Self>, AppliedState)> {
        let applied = SNAPSHOT
            .load(path)?
            .map(SnapshotContents::assemble)
            .transpose()?;
        let file = Self {
            path: path.to_owned(),
            saved: Mutex::new(applied.as_ref().map(|applied| applied.position.clone())),
            bytes: Arc::new(fs::metadata(path).map_or(0, |file| file.len()).into()),
            _open: storage.token(),
        };
        Ok((Arc::new(file), applied.unwrap_or_default()))
    }

    pub async fn read(self: &Arc<Self>) -> io::Result<Option<RaftSnapshot>> {
        self.blocking(|file| {
            let saved = file.saved.lock();
            let Some(meta) = saved.clone() else {
                return Ok(None);
            };
            let bytes = fs::read(&file.path);
            let snapshot = bytes.map_err(|cause| Error::io(file.path.display(), cause))?;
            // Verify the file here, so that damage stops this node and not the one that receives
            // it.
            SNAPSHOT.decode::<IgnoredAny>(&snapshot)?;
            Ok(Some(RaftSnapshot { meta, snapshot }))
        })
        .await
    }

    /// Checks and saves another node's snapshot, and returns what it holds.
    pub async fn install(self: &Arc<Self>, bytes: SnapshotBytes) -> io::Result<AppliedState> {
        self.blocking(move |file| {
            let applied = SNAPSHOT.decode::<SnapshotContents>(&bytes)?.assemble()?;
            file.save(&applied.position, &bytes)?;
            Ok(applied)
        })
        .await
    }

    fn save(&self, progress: &AppliedPosition, bytes: &[u8]) -> Result<()> {
        let mut saved = self.saved.lock();
        // A newer snapshot may have arrived from the leader while this one was being built.
        if saved
            .as_ref()
            .is_none_or(|saved| saved.last_log_id <= progress.last_log_id)
        {
            durable::replace_file(&self.path, bytes)?;
            *saved = Some(progress.clone());
            self.bytes.store(bytes.len() as u64, Ordering::Relaxed);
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

impl SnapshotContents {
    fn of(applied: &AppliedState) -> Self {
        let mut records = Vec::new();
        records::differences(&MetaState::default(), &applied.state, |record| {
            records.extend(record.new.map(|value| (record.key.into(), value.into())));
        });
        Self {
            progress: applied.position.clone(),
            records,
        }
    }

    fn assemble(self) -> Result<AppliedState> {
        let state = records::assemble(self.records.into_iter().map(Ok))?;
        Ok(AppliedState {
            position: self.progress,
            state,
        })
    }
}

pub(crate) struct SnapshotBuilder {
    pub file: Arc<SnapshotFile>,
    pub applied: AppliedState,
}

impl RaftSnapshotBuilder<MetaRaftTypes> for SnapshotBuilder {
    type SnapshotData = SnapshotBytes;

    async fn build_snapshot(&mut self) -> io::Result<RaftSnapshot> {
        let applied = self.applied.clone();
        let build = move |file: &SnapshotFile| {
            // The file is sent to followers, which may run the last release until the cluster
            // version rises.
            let version = match applied.state.cluster_version() {
                ClusterVersion::V1 => 1,
                _ => SNAPSHOT.version,
            };
            let snapshot = StoredFormat {
                version,
                ..SNAPSHOT
            }
            .encode(&SnapshotContents::of(&applied));
            file.save(&applied.position, &snapshot)?;
            Ok(RaftSnapshot {
                meta: applied.position,
                snapshot,
            })
        };
        self.file.blocking(build).await
    }
}

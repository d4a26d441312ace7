//! A backend: its identity, and what frontends ask of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use freshet_common::backend::{Backend, Batches, Check, Condition, Scan, Source, StagePart, Write};
use freshet_common::durable::{self, Format};
use freshet_common::settings::Settings;
use freshet_common::{BackendId, ClusterId, ErrorKind, Result, WriteId, bail};
use futures::stream::BoxStream;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::stage::{StagedWrite, receive};
use crate::storage::Storage;
use crate::{check, scan};

const IDENTITY: Format = Format {
    name: "backend identity",
    tag: *b"FBID",
    version: 1,
};

/// The storage engine of one data directory. Commits are applied only while [`Node::run`] runs.
pub struct Node {
    id: BackendId,
    cluster: Mutex<Option<ClusterId>>,
    identity_file: PathBuf,
    pub(crate) storage: Arc<Storage>,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    backend: BackendId,
    cluster: Option<ClusterId>,
}

impl Node {
    /// Creates or recovers a data directory, whose lock the caller holds. It blocks.
    pub fn open(directory: &Path, settings: &Settings) -> Result<Arc<Self>> {
        durable::create_directory(directory)?;
        let identity_file = directory.join("identity");
        let identity = match IDENTITY.load(&identity_file)? {
            Some(identity) => identity,
            // Under a new id, the data would be served by nobody and never cleaned up.
            None if directory.join("log").exists() => {
                bail!(Damaged, "{} is missing", identity_file.display())
            }
            None => {
                let identity = Identity {
                    // Positive as a signed number too, so that SQL can show it as a BIGINT.
                    backend: BackendId(rand::random::<u64>() >> 1),
                    cluster: None,
                };
                IDENTITY.save(&identity_file, &identity)?;
                identity
            }
        };
        Ok(Arc::new(Self {
            id: identity.backend,
            cluster: Mutex::new(identity.cluster),
            identity_file,
            storage: Arc::new(Storage::open(directory, settings)?),
        }))
    }

    pub fn id(&self) -> BackendId {
        self.id
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        *self.cluster.lock()
    }

    /// Ties the directory to the first cluster that accepts it.
    pub(crate) async fn join(&self, cluster: ClusterId) -> Result<()> {
        match self.cluster() {
            Some(own) if own == cluster => return Ok(()),
            Some(own) => bail!(
                AccessDenied,
                "this backend belongs to cluster {own}, but the frontend is in cluster {cluster}"
            ),
            None => {}
        }
        let path = self.identity_file.clone();
        let identity = Identity {
            backend: self.id,
            cluster: Some(cluster),
        };
        let save = move |_: &Storage| IDENTITY.save(&path, &identity);
        self.storage.spawn(save).await?;
        *self.cluster.lock() = Some(cluster);
        Ok(())
    }

    fn undecided(&self, ids: &[WriteId]) -> Result<Vec<Arc<StagedWrite>>> {
        let staging = &self.storage.staging;
        ids.iter().map(|id| staging.undecided(*id)).collect()
    }
}

#[async_trait]
impl Backend for Node {
    async fn stage(&self, write: Write, parts: BoxStream<'static, StagePart>) -> Result<()> {
        let storage = &self.storage;
        tokio::select! {
            biased;
            fault = storage.fault() => bail!(Unavailable, "the backend has stopped: {fault}"),
            () = storage.staging.wait_for_room() => {}
        }
        let received = receive(write, parts, &storage.segments, &storage.settings).await?;
        storage.staging.add(received).await.inspect_err(|cause| {
            // The log takes nothing more after a failed write.
            if cause.kind == ErrorKind::Io {
                storage.fail(cause);
            }
        })
    }

    async fn abort(&self, writes: Vec<WriteId>) -> Result<()> {
        self.storage.staging.abort(writes).await
    }

    async fn scan(&self, scan: Scan) -> Result<Batches> {
        let staged = match &scan.source {
            Source::Rows { staged } => self.undecided(staged)?,
            _ => Vec::new(),
        };
        let state = self.storage.state_at(scan.tablet, scan.version).await?;
        scan::scan(state, scan, staged).await
    }

    async fn check(&self, check: Check) -> Result<bool> {
        let write = self.storage.staging.undecided(check.write)?;
        let earlier = match &check.condition {
            Condition::KeysLive { earlier } => self.undecided(earlier)?,
            Condition::UnchangedSince(_) => Vec::new(),
        };
        let state = self.storage.state_at(check.tablet, check.version).await?;
        spawn_blocking(move || check::holds(&state, &check, &write, &earlier)).await?
    }

    async fn flush(&self) -> Result<()> {
        self.storage.spawn(Storage::checkpoint).await
    }
}

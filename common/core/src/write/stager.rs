//! Sending one write's rows to the backends that hold its tablets.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;

use crate::backend::{Backend, StagePart, Tally, Write};
use crate::{BackendId, Result, TabletId, WriteId, bail};

/// Batches that may wait for one backend before the writer does.
const BATCHES_IN_FLIGHT: usize = 16;

/// A write that is being staged. Dropping it ends each backend's stream without a seal, so that
/// nothing is kept.
pub struct Stager {
    write: Write,
    lanes: BTreeMap<BackendId, Lane>,
}

/// The stream of parts to one backend.
struct Lane {
    backend: Arc<dyn Backend>,
    parts: mpsc::Sender<StagePart>,
    call: JoinHandle<Result<()>>,
    tallies: BTreeMap<TabletId, Tally>,
}

impl Stager {
    pub fn new(write: Write) -> Self {
        Self {
            write,
            lanes: BTreeMap::new(),
        }
    }

    pub fn write(&self) -> &Write {
        &self.write
    }

    /// Sends rows to one replica. `connect` is called the first time that its backend is named.
    /// After an error the stager can only be dropped.
    pub async fn send(
        &mut self,
        backend: BackendId,
        connect: impl FnOnce() -> Result<Arc<dyn Backend>>,
        tablet: TabletId,
        batch: RecordBatch,
    ) -> Result<()> {
        let lane = match self.lanes.entry(backend) {
            Entry::Occupied(lane) => lane.into_mut(),
            Entry::Vacant(slot) => slot.insert(Lane::open(connect()?, self.write.clone())),
        };
        lane.tallies.entry(tablet).or_default().add(&batch);
        if lane
            .parts
            .send(StagePart::Rows { tablet, batch })
            .await
            .is_err()
        {
            (&mut lane.call).await??;
            bail!(
                Internal,
                "backend {backend} took a write that was not sealed"
            );
        }
        Ok(())
    }

    /// Returns once every backend has made its shares durable.
    pub async fn seal(self) -> Result<Staged> {
        let staged = Staged {
            id: self.write.id,
            backends: self
                .lanes
                .values()
                .map(|lane| lane.backend.clone())
                .collect(),
            may_be_committed: false,
        };
        let replies = join_all(self.lanes.into_values().map(Lane::seal)).await;
        replies.into_iter().collect::<Result<()>>()?;
        Ok(staged)
    }
}

impl Lane {
    fn open(backend: Arc<dyn Backend>, write: Write) -> Self {
        let (parts, receiver) = mpsc::channel(BATCHES_IN_FLIGHT);
        let callee = backend.clone();
        let call = async move {
            callee
                .stage(write, ReceiverStream::new(receiver).boxed())
                .await
        };
        Self {
            backend,
            parts,
            call: tokio::spawn(call),
            tallies: BTreeMap::new(),
        }
    }

    async fn seal(self) -> Result<()> {
        // If the backend has hung up, the call's result says why.
        let _ = self
            .parts
            .send(StagePart::Seal(self.tallies.into_iter().collect()))
            .await;
        drop(self.parts);
        self.call.await?
    }
}

/// A write that backends hold durably. Dropping it aborts the write, unless it may be committed.
pub struct Staged {
    id: WriteId,
    backends: Vec<Arc<dyn Backend>>,
    may_be_committed: bool,
}

impl Staged {
    pub fn id(&self) -> WriteId {
        self.id
    }

    /// Must be true from before a commit is proposed until that commit is known to have failed:
    /// aborting a committed write would lose its rows.
    pub fn set_may_be_committed(&mut self, may_be_committed: bool) {
        self.may_be_committed = may_be_committed;
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // A write that no abort reaches is dropped by its backend at its deadline.
        let (false, Ok(runtime)) = (self.may_be_committed, tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let id = self.id;
        for backend in self.backends.drain(..) {
            runtime.spawn(async move {
                if let Err(error) = backend.abort(vec![id]).await {
                    tracing::debug!("write {id} was not aborted: {error}");
                }
            });
        }
    }
}

//! The stream of one write's parts to one backend.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_api::backend::{Backend, Link, StagePart, Tally, Write};
use freshet_env::memory::{self, within_limit};
use freshet_types::{Error, Result, TabletId, WriteId, error};
use futures::{FutureExt, StreamExt};
use tokio::sync::{Notify, SetOnce, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

/// A backend with this many batches waiting is not keeping up.
const BATCHES_IN_FLIGHT: usize = 16;
/// Nor is one with this share of [`QUEUED_BYTES_MAX`] waiting.
const IN_FLIGHT_DIVISOR: usize = 4;
/// Parts that have left the queue and that the backend has not yet taken.
const HANDOVER_PARTS: usize = 4;
/// How far a backend may fall behind the others before a write goes on without it.
const QUEUED_BYTES_MAX: usize = 64 << 20;
/// It is at most this share of `mem_limit`.
const MEMORY_DIVISOR: usize = 8;
/// How long a backend may take to finish a write that a majority already holds.
const LATE_WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// The writer's end. The queue has no bound of its own: the stager waits for it or abandons it.
pub struct Lane {
    pub call: Arc<Call>,
    /// Each with the memory that it takes.
    parts: mpsc::UnboundedSender<(StagePart, usize)>,
    tallies: BTreeMap<TabletId, Tally>,
}

/// A call to [`Backend::stage`], which runs in a task of its own.
pub struct Call {
    backend: Arc<dyn Backend>,
    queued_batches: AtomicUsize,
    queued_bytes: AtomicUsize,
    outcome: SetOnce<Result<()>>,
    abandoned: CancellationToken,
}

impl Lane {
    /// `progress` is told whenever the backend takes a batch, and when the call ends.
    pub fn open(backend: Arc<dyn Backend>, write: Write, progress: Arc<Notify>) -> Self {
        let (parts, receiver) = mpsc::unbounded_channel();
        let call = Call::new(backend, SetOnce::new());
        tokio::spawn(Arc::clone(&call).run(write, receiver, progress));
        Self {
            call,
            parts,
            tallies: BTreeMap::new(),
        }
    }

    pub fn send(&mut self, tablet: TabletId, batch: &RecordBatch, bytes: usize) {
        let call = &self.call;
        if call.outcome().is_none() {
            self.tallies.entry(tablet).or_default().add(batch);
            call.queued_batches.fetch_add(1, Ordering::Relaxed);
            call.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
            let batch = batch.clone();
            // If the backend has hung up, the outcome will say why.
            let _ = self.parts.send((StagePart::Rows { tablet, batch }, bytes));
        }
    }

    pub fn seal(self) -> Arc<Call> {
        let tallies = self.tallies.into_iter().collect();
        let _ = self.parts.send((StagePart::Seal(tallies), 0));
        self.call
    }
}

impl Call {
    fn new(backend: Arc<dyn Backend>, outcome: SetOnce<Result<()>>) -> Arc<Self> {
        Arc::new(Self {
            backend,
            queued_batches: AtomicUsize::new(0),
            queued_bytes: AtomicUsize::new(0),
            outcome,
            abandoned: CancellationToken::new(),
        })
    }

    /// Stands for a call that another node made.
    pub fn finished(backend: Arc<dyn Backend>) -> Arc<Self> {
        Self::new(backend, SetOnce::from(Ok(())))
    }

    pub fn link(&self) -> &Link {
        self.backend.link()
    }

    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.outcome()?.as_ref().err()
    }

    pub fn is_held(&self) -> bool {
        self.outcome().is_some_and(Result::is_ok)
    }

    pub fn is_keeping_up(&self) -> bool {
        self.failure().is_none()
            && self.queued_batches.load(Ordering::Relaxed) < BATCHES_IN_FLIGHT
            && self.queued_bytes.load(Ordering::Relaxed) <= queued_bytes_max() / IN_FLIGHT_DIVISOR
    }

    pub fn is_overflowing(&self) -> bool {
        self.outcome().is_none()
            // One row may be larger than the bound.
            && self.queued_batches.load(Ordering::Relaxed) > 1
            && self.queued_bytes.load(Ordering::Relaxed) > queued_bytes_max()
    }

    /// If the write commits, the backend will get it from a peer.
    pub fn abandon(&self) {
        let cause = error!(Unavailable, "{} fell behind the write", self.link());
        let _ = self.outcome.set(Err(cause));
        self.abandoned.cancel();
    }

    /// Lets a call that the writer no longer waits for go on, within bounds of time and memory.
    pub fn finish_late(self: &Arc<Self>) {
        if self.outcome().is_some() {
            return;
        }
        let bytes = self.queued_bytes.load(Ordering::Relaxed);
        let is_affordable = bytes <= memory::SLIGHT_BYTES || !memory::is_tight();
        let room = self.link().admit_late_write(bytes);
        let Some(room) = room.filter(|_| is_affordable) else {
            return self.abandon();
        };
        let call = Arc::clone(self);
        tokio::spawn(async move {
            let _room = room;
            if timeout(LATE_WRITE_TIMEOUT, call.outcome.wait())
                .await
                .is_err()
            {
                call.abandon();
            }
        });
    }

    /// Waits for the call first, so that the abort cannot overtake the write.
    pub async fn abort(self: Arc<Self>, write: WriteId) {
        if self.outcome.wait().await.is_ok()
            && let Err(cause) = self.backend.abort(vec![write]).await
        {
            tracing::debug!("write {write} was not aborted: {cause}");
        }
    }

    async fn run(
        self: Arc<Self>,
        write: Write,
        parts: mpsc::UnboundedReceiver<(StagePart, usize)>,
        progress: Arc<Notify>,
    ) {
        // The transport may keep the stream long after the call, so the queue stays on this side.
        let (handover, taken) = mpsc::channel(HANDOVER_PARTS);
        let pump = async {
            let (handover, mut parts) = (handover, parts);
            while let Ok(slot) = handover.reserve().await
                && let Some((part, bytes)) = parts.recv().await
            {
                if let StagePart::Rows { .. } = &part {
                    self.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
                    self.queued_batches.fetch_sub(1, Ordering::Relaxed);
                    progress.notify_one();
                }
                slot.send(part);
            }
        };
        let taken = ReceiverStream::new(taken).boxed();
        let stage = AssertUnwindSafe(self.backend.stage(write, taken)).catch_unwind();
        let outcome = tokio::select! {
            biased;
            () = self.abandoned.cancelled() => return,
            never = pump.then(|()| std::future::pending()) => never,
            outcome = stage => outcome,
        };
        let outcome = outcome.unwrap_or_else(|_| Err(Error::internal("staging panicked")));
        let _ = self.outcome.set(outcome);
        progress.notify_one();
    }
}

fn queued_bytes_max() -> usize {
    within_limit(QUEUED_BYTES_MAX, MEMORY_DIVISOR)
}

//! The stream that carries one write's fragments to one backend.
//!
//! Each stream has its own queue and its own task, so a slow backend does not hold up the others.
//! The stream only measures how far its backend is behind. The stager decides whether to wait for
//! the backend or to go on without it.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_api::backend::{Backend, BackendLink, FragmentChecksum, StageMessage, WriteHeader};
use freshet_env::memory::{self, capped_by_limit};
use freshet_types::{Error, Result, TabletId, WriteId, error};
use futures::{FutureExt, StreamExt};
use tokio::sync::{Notify, SetOnce, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

/// A backend with this many batches waiting is not keeping up.
const BATCHES_IN_FLIGHT: usize = 16;
/// A backend is also not keeping up if more than `QUEUED_BYTES_MAX / IN_FLIGHT_DIVISOR` is waiting.
const IN_FLIGHT_DIVISOR: usize = 4;
/// How many messages may have left the queue without the backend having taken them.
const HANDOVER_MESSAGES: usize = 4;
/// How far a backend may fall behind the others before a write goes on without it.
const QUEUED_BYTES_MAX: usize = 64 << 20;
/// On a small node, the queue's limit is `mem_limit / MEMORY_DIVISOR` instead.
const MEMORY_DIVISOR: usize = 8;
/// How long a backend may take to finish a write that is already durable on a majority.
const LATE_WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// The writer's end of the stream. The queue has no bound of its own: the stager either waits for
/// it to drain or abandons the call.
pub struct ReplicaStream {
    pub call: Arc<StageCall>,
    /// The queue of messages, each with its size in memory.
    messages: mpsc::UnboundedSender<(StageMessage, usize)>,
    checksums: BTreeMap<TabletId, FragmentChecksum>,
}

/// A call to [`Backend::stage`], which runs in a task of its own.
pub struct StageCall {
    backend: Arc<dyn Backend>,
    queued_batches: AtomicUsize,
    queued_bytes: AtomicUsize,
    outcome: SetOnce<Result<()>>,
    abandoned: CancellationToken,
}

impl ReplicaStream {
    /// Starts the call. `progress` is notified whenever the backend takes a batch, and when the
    /// call ends.
    pub fn open(backend: Arc<dyn Backend>, write: WriteHeader, progress: Arc<Notify>) -> Self {
        let (messages, receiver) = mpsc::unbounded_channel();
        let call = StageCall::new(backend, SetOnce::new());
        tokio::spawn(Arc::clone(&call).run(write, receiver, progress));
        Self {
            call,
            messages,
            checksums: BTreeMap::new(),
        }
    }

    pub fn send(&mut self, tablet: TabletId, batch: &RecordBatch, bytes: usize) {
        let call = &self.call;
        if call.outcome().is_none() {
            self.checksums.entry(tablet).or_default().add(batch);
            call.queued_batches.fetch_add(1, Ordering::Relaxed);
            call.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
            let batch = batch.clone();
            // If the backend has ended the call, the call's result will say why.
            let _ = self
                .messages
                .send((StageMessage::Rows { tablet, batch }, bytes));
        }
    }

    /// Queues the last message. The call succeeds once the backend has made the write durable.
    pub fn seal(self) -> Arc<StageCall> {
        let checksums = self.checksums.into_iter().collect();
        let _ = self.messages.send((StageMessage::Seal(checksums), 0));
        self.call
    }
}

impl StageCall {
    fn new(backend: Arc<dyn Backend>, outcome: SetOnce<Result<()>>) -> Arc<Self> {
        Arc::new(Self {
            backend,
            queued_batches: AtomicUsize::new(0),
            queued_bytes: AtomicUsize::new(0),
            outcome,
            abandoned: CancellationToken::new(),
        })
    }

    /// Represents a successful call that another node made.
    pub fn finished(backend: Arc<dyn Backend>) -> Arc<Self> {
        Self::new(backend, SetOnce::from(Ok(())))
    }

    pub fn link(&self) -> &BackendLink {
        self.backend.link()
    }

    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.outcome()?.as_ref().err()
    }

    pub fn is_durable(&self) -> bool {
        self.outcome().is_some_and(Result::is_ok)
    }

    pub fn is_keeping_up(&self) -> bool {
        self.failure().is_none()
            && self.queued_batches.load(Ordering::Relaxed) < BATCHES_IN_FLIGHT
            && self.queued_bytes.load(Ordering::Relaxed) <= queued_bytes_max() / IN_FLIGHT_DIVISOR
    }

    /// Whether the queue is over its limit, so that the stager must wait or abandon the call.
    pub fn is_overflowing(&self) -> bool {
        self.outcome().is_none()
            // A single batch never counts as overflow, since one row may be larger than the limit.
            && self.queued_batches.load(Ordering::Relaxed) > 1
            && self.queued_bytes.load(Ordering::Relaxed) > queued_bytes_max()
    }

    /// Stops sending to the backend. If the write commits, the backend will fetch it from a peer.
    pub fn abandon(&self) {
        let cause = error!(Unavailable, "{} fell behind the write", self.link());
        let _ = self.outcome.set(Err(cause));
        self.abandoned.cancel();
    }

    /// Lets the call continue in the background after the writer has stopped waiting for it. The
    /// call is abandoned if memory is short, or if it takes too long.
    pub fn finish_late(self: &Arc<Self>) {
        if self.outcome().is_some() {
            return;
        }
        let bytes = self.queued_bytes.load(Ordering::Relaxed);
        let is_affordable = bytes <= memory::UNCHECKED_BYTES_MAX || !memory::is_tight();
        let permit = self.link().admit_late_write(bytes);
        let Some(permit) = permit.filter(|_| is_affordable) else {
            return self.abandon();
        };
        let call = Arc::clone(self);
        tokio::spawn(async move {
            let _permit = permit;
            if timeout(LATE_WRITE_TIMEOUT, call.outcome.wait())
                .await
                .is_err()
            {
                call.abandon();
            }
        });
    }

    /// Tells the backend to discard the write. It waits for the call to end first, so that the
    /// abort cannot overtake the write.
    pub async fn abort(self: Arc<Self>, write: WriteId) {
        if self.outcome.wait().await.is_ok()
            && let Err(cause) = self.backend.abort(vec![write]).await
        {
            tracing::debug!("write {write} was not aborted: {cause}");
        }
    }

    async fn run(
        self: Arc<Self>,
        write: WriteHeader,
        messages: mpsc::UnboundedReceiver<(StageMessage, usize)>,
        progress: Arc<Notify>,
    ) {
        // The transport may keep its stream long after the call has ended. So it gets only a short
        // channel, and the queue stays here, where it is freed when the call ends.
        let (handover, taken) = mpsc::channel(HANDOVER_MESSAGES);
        let pump = async {
            let (handover, mut messages) = (handover, messages);
            while let Ok(slot) = handover.reserve().await
                && let Some((message, bytes)) = messages.recv().await
            {
                if let StageMessage::Rows { .. } = &message {
                    self.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
                    self.queued_batches.fetch_sub(1, Ordering::Relaxed);
                    progress.notify_one();
                }
                slot.send(message);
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
    capped_by_limit(QUEUED_BYTES_MAX, MEMORY_DIVISOR)
}

//! The threads on which queries run.
//!
//! An operator can work for seconds without yielding, so queries have a Tokio runtime of their own,
//! apart from the one for Raft, heartbeats and sockets.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread::available_parallelism;

use datafusion::error::{DataFusionError, Result};
use freshet_env::execution::Execution;
use freshet_functions::external;
use freshet_types::Error;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;

use crate::error::too_much_text;

/// Threads need a large stack, because planning or evaluating a deeply nested statement recurses.
pub const THREAD_STACK_BYTES: usize = 64 << 20;
/// There are more threads than cores, so that the operating system can preempt operators that do
/// not yield.
const THREADS_PER_CORE: usize = 4;

static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let cores = available_parallelism().map_or(1, NonZero::get);
    let runtime = Builder::new_multi_thread()
        .worker_threads(THREADS_PER_CORE * cores.max(2))
        .thread_name("query")
        .thread_stack_size(THREAD_STACK_BYTES)
        .enable_all()
        .build();
    runtime.expect("the threads for queries start")
});

/// Runs `work` on the query threads. Dropping the returned future cancels it.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = AbortOnDropHandle::new(THREADS.spawn(work));
    async { task.await.map_err(panicked)? }
}

/// Produces the items on the query threads, one ahead of their reader. If the execution is stopped,
/// the producing stream is dropped at once, even if nobody is reading.
pub(crate) fn produce<T: Send + 'static>(
    execution: Execution,
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    let (sender, mut receiver) = mpsc::channel(1);
    let sending = async move {
        let mut items = std::pin::pin!(items);
        while let Ok(slot) = sender.reserve().await
            && let Some(item) = items.try_next().await?
        {
            slot.send(item);
        }
        Ok(())
    };
    let outcome = spawn(async move { execution.run(sending).await.map_err(external)? });
    let failure = stream::once(outcome).filter_map(async |outcome| outcome.err().map(Err));
    let items = stream::poll_fn(move |task| receiver.poll_recv(task));
    items.map(Ok).chain(failure).boxed()
}

fn panicked(cause: JoinError) -> DataFusionError {
    // Arrow's builders panic when they are full, so recognise that by the message.
    external(match cause.to_string().contains("offset overflow") {
        true => too_much_text(),
        false => Error::from(cause),
    })
}

//! The threads on which queries run.
//!
//! An operator can work for seconds without yielding, so queries have a Tokio runtime of their own,
//! apart from the one for Raft, heartbeats and sockets.

use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;

use datafusion::common::tree_node::TreeNode;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use freshet_env::execution::Execution;
use freshet_functions::external;
use freshet_types::Error;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;

use crate::read::Rows;
use crate::runtime::execution_of;
use crate::{ScanExec, wide_rows};

/// Threads need a large stack, because planning or evaluating a deeply nested statement recurses.
pub const THREAD_STACK_BYTES: usize = 64 << 20;
/// There are more threads than cores, so that the operating system can preempt operators that do
/// not yield.
const THREADS_PER_CORE: usize = 4;
/// A lookup of at most this many keys is not worth moving to another thread.
const SLIGHT_KEYS_MAX: u64 = 1024;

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

/// Runs a plan and returns its rows. Dropping the stream stops the query.
///
/// A plan whose nodes are all cheap runs on the caller's task. Any other runs on the query threads.
pub fn execute(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Rows> {
    if !plan.exists(|node| Ok(!is_slight(node.as_ref())))? {
        return Ok(execute_stream(plan, context)?.boxed());
    }
    let execution = execution_of(&context);
    let (reader, start) = (context.clone(), async { execute_stream(plan, context) });
    let rows = produce(execution, stream::once(start).try_flatten());
    Ok(wide_rows::counted(rows, &reader))
}

fn is_slight(node: &dyn ExecutionPlan) -> bool {
    match node.downcast_ref::<ScanExec>() {
        Some(scan) => scan.keys_max().is_some_and(|keys| keys <= SLIGHT_KEYS_MAX),
        None => {
            node.children().len() == 1 || node.is::<PlaceholderRowExec>() || node.is::<EmptyExec>()
        }
    }
}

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
        true => wide_rows::too_much_text(),
        false => Error::from(cause),
    })
}

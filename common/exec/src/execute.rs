//! Starts a physical plan. The frontend calls this for every query that it runs.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, TryStreamExt, stream};

use crate::ScanExec;
use crate::runtime::execution_of;
use crate::runtime::threads::produce;
use crate::stream::{RowStream, batch_size};

/// A lookup of at most this many keys is not worth moving to another thread.
const CHEAP_KEYS_MAX: u64 = 1024;

/// Runs a plan and returns its rows. Dropping the stream stops the query.
///
/// A plan whose nodes are all cheap runs on the caller's task. Any other runs on the query threads.
pub fn execute(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<RowStream> {
    if !plan.exists(|node| Ok(!is_cheap(node.as_ref())))? {
        return Ok(execute_stream(plan, context)?.boxed());
    }
    let execution = execution_of(&context);
    let (reader, start) = (context.clone(), async { execute_stream(plan, context) });
    let rows = produce(execution, stream::once(start).try_flatten());
    Ok(batch_size::metered(rows, &reader))
}

/// Whether a node adds little work: a lookup of a few keys, a constant, or an operator with one
/// input.
fn is_cheap(node: &dyn ExecutionPlan) -> bool {
    match node.downcast_ref::<ScanExec>() {
        Some(scan) => scan.keys_max().is_some_and(|keys| keys <= CHEAP_KEYS_MAX),
        None => {
            node.children().len() == 1 || node.is::<PlaceholderRowExec>() || node.is::<EmptyExec>()
        }
    }
}

//! Sorts a stream of batches within the query's memory, spilling to disk if needed.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use futures::StreamExt;

use super::leaf::as_plan;
use crate::stream::RowStream;

/// Sorts by the columns at the given positions. There must be at least one.
pub fn sorted(
    rows: RowStream,
    schema: SchemaRef,
    by: impl IntoIterator<Item = (usize, SortOptions)>,
    context: Arc<TaskContext>,
) -> Result<RowStream> {
    let order = by.into_iter().map(|(position, options)| {
        let column = Column::new(schema.field(position).name(), position);
        PhysicalSortExpr::new(Arc::new(column), options)
    });
    let order = LexOrdering::new(order).expect("there is a column to sort by");
    sorted_by(rows, schema, order, context)
}

pub fn sorted_by(
    rows: RowStream,
    schema: SchemaRef,
    order: LexOrdering,
    context: Arc<TaskContext>,
) -> Result<RowStream> {
    let sort = SortExec::new(order, as_plan(rows, schema)?);
    Ok(sort.execute(0, context)?.boxed())
}

//! A query whose names and types are settled.

use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, displayable, execute_stream};
use freshet_common::Result;
use freshet_common::backend::Batches;
use freshet_common::schema::ResultColumn;
use futures::{StreamExt, TryStreamExt};

use crate::from_datafusion;
use crate::scope::Rows;

pub struct Plan {
    session: SessionState,
    logical: LogicalPlan,
    columns: Vec<ResultColumn>,
}

impl Plan {
    pub(crate) fn new(session: SessionState, rows: Rows) -> Self {
        let described = rows.columns.into_iter().zip(rows.plan.schema().fields());
        let columns = described.map(|(column, field)| ResultColumn {
            name: column.name,
            declared: column.value.declared,
            data_type: field.data_type().clone(),
            nullable: field.is_nullable(),
        });
        Self {
            session,
            columns: columns.collect(),
            logical: rows.plan,
        }
    }

    pub fn columns(&self) -> &[ResultColumn] {
        &self.columns
    }

    /// Dropping the stream stops the query.
    pub async fn execute(&self) -> Result<Batches> {
        let batches = execute_stream(self.physical().await?, self.session.task_ctx());
        Ok(batches
            .map_err(from_datafusion)?
            .map_err(from_datafusion)
            .boxed())
    }

    /// One line for each step, indented under the step that it feeds.
    pub async fn explain(&self) -> Result<String> {
        let physical = self.physical().await?;
        Ok(displayable(physical.as_ref()).indent(false).to_string())
    }

    async fn physical(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let physical = self.session.create_physical_plan(&self.logical).await;
        physical.map_err(from_datafusion)
    }
}

//! Lets one query read another as a table. The inner one keeps its own settings, such as its time
//! zone, which a view that is bound in place would not.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use freshet_api::backend::BatchStream;
use freshet_exec::TemporaryTable;
use freshet_functions::external;
use freshet_types::Result;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::sync::OnceCell;

use crate::conditions::{calls_no_function, substituted};
use crate::error::from_datafusion;
use crate::{QueryPlan, nodes};

/// The rows of a query, which runs only when they are read. Clones share the query.
#[derive(Clone)]
pub struct QueryTable {
    schema: SchemaRef,
    query: Arc<QueryPlan>,
    /// Holds the rows of a query that might give others if it ran again.
    held: Option<Arc<OnceCell<TemporaryTable>>>,
    conditions: Vec<Expr>,
}

impl QueryTable {
    /// `schema` gives each of the query's columns a name, and a type that holds its values.
    pub fn new(query: QueryPlan, schema: SchemaRef) -> Result<Self> {
        Ok(Self {
            schema,
            held: (!query.is_repeatable()?).then(Arc::default),
            query: Arc::new(query),
            conditions: Vec::new(),
        })
    }

    /// Whether a condition on the table's columns can be put on the query's instead.
    fn can_apply(&self, condition: &Expr) -> bool {
        let fields = self.query.logical().schema().fields();
        let has_same_type = |name: &str| {
            let found = self.schema.fields().find(name);
            found.is_some_and(|(at, field)| field.data_type() == fields[at].data_type())
        };
        self.held.is_none()
            && calls_no_function(condition)
            && condition
                .column_refs()
                .iter()
                .all(|it| has_same_type(&it.name))
    }

    async fn rows(self, context: Arc<TaskContext>) -> Result<BatchStream> {
        let Some(held) = &self.held else {
            return self.run().await;
        };
        let filled = held.get_or_try_init(async || {
            let (table, rows) = (TemporaryTable::new(self.schema.clone()), self.run().await?);
            let appended = table.append(rows.map_err(external).boxed(), &context).await;
            appended.map(|_| table).map_err(from_datafusion)
        });
        Ok(filled.await?.rows().map_err(from_datafusion).boxed())
    }

    async fn run(&self) -> Result<BatchStream> {
        let columns = nodes::columns(self.query.logical());
        let conditions = self.conditions.iter().map(|condition| {
            substituted(condition.clone(), |column| {
                let found = self.schema.fields().find(&column.name);
                columns[found.expect("the condition is on this table").0].clone()
            })
        });
        let filtered = nodes::filter(self.query.logical().clone(), conditions.collect())?;
        let (query, schema) = (self.query.with_plan(filtered), self.schema.clone());
        let batches = query.execute().await?.map(move |batch| {
            let batch = batch?;
            let columns = batch.columns().iter().zip(schema.fields());
            let columns = columns.map(|(values, field)| cast(values, field.data_type()));
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            Ok(RecordBatch::try_new_with_options(
                schema.clone(),
                columns.try_collect()?,
                &options,
            )?)
        });
        Ok(batches.boxed())
    }
}

#[async_trait]
impl TableProvider for QueryTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match self.can_apply(filter) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let rows = Arc::new(Self {
            conditions: filters.to_vec(),
            ..self.clone()
        });
        let schema = self.schema.clone();
        let scan = StreamingTableExec::try_new(schema, vec![rows], projection, None, false, None)?;
        Ok(Arc::new(scan))
    }
}

impl PartitionStream for QueryTable {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = stream::once(self.clone().rows(context)).try_flatten();
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            rows.map_err(external),
        ))
    }
}

impl fmt::Debug for QueryTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("QueryTable")
    }
}

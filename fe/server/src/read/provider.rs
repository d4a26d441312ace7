//! A resolved table reference, as DataFusion sees it.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use freshet_common::backend::ScanColumn;
use freshet_common::schema::{ColumnType, TableSchema};
use freshet_functions::mark_json;
use freshet_meta::{Partition, Table};
use freshet_planner::{Relation, RelationColumn};
use freshet_scan::{Output, PartitionRead, ScanExec};

use super::prune;

/// The columns that a reference offers.
#[derive(Debug, Default)]
pub struct Columns {
    described: Vec<RelationColumn>,
    fields: Vec<Field>,
    outputs: Vec<Output>,
}

impl Columns {
    /// A table's own columns. Rows that are not `whole` may hold only their key.
    pub fn visible(schema: &TableSchema, whole: bool) -> Self {
        let mut columns = Self::default();
        for column in schema.visible() {
            columns.add(
                &column.name,
                column.column_type,
                Output::Stored(ScanColumn::Value(column.id)),
                false,
            );
            let field = columns.fields.last_mut().expect("one was just added");
            field.set_nullable(column.nullable || !whole);
        }
        columns
    }

    pub fn add(&mut self, name: &str, declared: ColumnType, output: Output, hidden: bool) {
        self.described.push(RelationColumn {
            name: name.to_owned(),
            declared,
            hidden,
        });
        let field = Field::new(name.to_lowercase(), declared.arrow(), true);
        self.fields.push(match declared {
            ColumnType::Json => mark_json(field),
            _ => field,
        });
        self.outputs.push(output);
    }
}

/// What one reference reads of a table, before the query's filters prune it.
#[derive(Debug)]
pub struct TableRead {
    name: String,
    table: Arc<Table>,
    columns: Vec<RelationColumn>,
    schema: SchemaRef,
    outputs: Vec<Output>,
    partitions: Vec<Arc<Partition>>,
    reads: Vec<PartitionRead>,
}

impl TableRead {
    pub fn new(name: &str, table: &Arc<Table>, columns: Columns) -> Self {
        Self {
            name: name.to_owned(),
            table: table.clone(),
            columns: columns.described,
            schema: Arc::new(Schema::new(columns.fields)),
            outputs: columns.outputs,
            partitions: Vec::new(),
            reads: Vec::new(),
        }
    }

    pub fn add(&mut self, partition: &Arc<Partition>, read: PartitionRead) {
        self.partitions.push(partition.clone());
        self.reads.push(read);
    }

    pub fn into_relation(mut self) -> Relation {
        Relation::Table {
            columns: std::mem::take(&mut self.columns),
            provider: Arc::new(self),
        }
    }
}

#[async_trait]
impl TableProvider for TableRead {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// Filters only rule out whole partitions. A key never changes partition, so that is safe
    /// below a fold too.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = match self.table.definition.partitioning.columns() {
            [] => TableProviderFilterPushDown::Unsupported,
            _ => TableProviderFilterPushDown::Inexact,
        };
        Ok(vec![support; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let definition = &self.table.definition;
        let needed = prune::needed(session, &self.schema, filters, definition, &self.partitions)?;
        let reads = self.reads.iter().zip(needed).filter(|(_, needed)| *needed);
        let projection = projection
            .cloned()
            .unwrap_or_else(|| (0..self.outputs.len()).collect());
        Ok(Arc::new(ScanExec::new(
            self.name.clone(),
            definition.schema.clone(),
            reads.map(|(read, _)| read.clone()).collect(),
            self.table.partitions.len(),
            projection
                .iter()
                .map(|index| self.outputs[*index])
                .collect(),
            Arc::new(self.schema.project(&projection)?),
            session.config().target_partitions(),
        )))
    }
}

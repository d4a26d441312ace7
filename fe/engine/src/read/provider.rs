//! A resolved table reference, as DataFusion sees it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use freshet_api::backend::ScanColumn;
use freshet_exec::{PartitionRead, ScanExec, ScanOutput};
use freshet_meta::Table;
use freshet_planner::{Relation, RelationColumn};
use freshet_types::partition::Partition;
use freshet_types::schema::{ColumnType, TableSchema};

use super::filters::{FilterColumn, HashKeyValues};
use super::prune;

/// The columns that a reference offers.
#[derive(Debug, Default)]
pub struct OutputColumns {
    described: Vec<RelationColumn>,
    fields: Vec<Field>,
    outputs: Vec<ScanOutput>,
}

impl OutputColumns {
    /// A table's visible columns. Without `has_values`, a row may hold only its key, so every
    /// column is nullable.
    pub fn visible(schema: &TableSchema, has_values: bool) -> Self {
        let mut columns = Self::default();
        for column in schema.visible() {
            columns.add(
                &column.name,
                column.column_type,
                ScanOutput::Stored(ScanColumn::Value(column.id)),
                false,
            );
            let field = columns.fields.last_mut().expect("one was just added");
            field.set_nullable(column.nullable || !has_values);
        }
        columns
    }

    pub fn add(&mut self, name: &str, declared: ColumnType, output: ScanOutput, hidden: bool) {
        self.described.push(RelationColumn {
            name: name.to_owned(),
            declared,
            hidden,
        });
        let field = Field::new(name.to_lowercase(), declared.arrow(), true);
        self.fields.push(field);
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
    outputs: Vec<ScanOutput>,
    partitions: Vec<Arc<Partition>>,
    reads: Vec<PartitionRead>,
}

impl TableRead {
    pub fn new(name: &str, table: &Arc<Table>, columns: OutputColumns) -> Self {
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

    /// Counts the table's partitions, together with the retired ones that this reference reads.
    fn partition_count(&self) -> usize {
        let all = self.table.partitions.iter().chain(&self.partitions);
        BTreeSet::from_iter(all.map(|partition| partition.id)).len()
    }

    /// The table's stored columns that any of the conditions refers to.
    fn operands<'a>(&'a self, conditions: impl Iterator<Item = &'a Expr>) -> Vec<FilterColumn<'a>> {
        let names = conditions
            .flat_map(Expr::column_refs)
            .map(|it| it.name.as_str());
        let operand = |name| match self.outputs[self.schema.index_of(name).ok()?] {
            ScanOutput::Stored(ScanColumn::Value(id)) => {
                let column = self.table.schema().column(id)?;
                Some(FilterColumn { name, column })
            }
            _ => None,
        };
        BTreeSet::from_iter(names)
            .into_iter()
            .filter_map(operand)
            .collect()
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

    /// A pushed filter only saves reading, and DataFusion still applies it. Partitions, buckets and
    /// keys are also pruned before net changes are computed. That is safe because all the records
    /// of a key are kept or skipped together.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let is_partitioned = !self.table.definition.partitioning.columns().is_empty();
        let support = |filter: &&Expr| {
            let operands = self.operands([*filter].into_iter());
            match is_partitioned || operands.iter().any(|it| it.is_confined_by(filter)) {
                true => TableProviderFilterPushDown::Inexact,
                false => TableProviderFilterPushDown::Unsupported,
            }
        };
        Ok(filters.iter().map(support).collect())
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
        let mut ranges = Vec::new();
        for operand in self.operands(filters.iter()) {
            ranges.extend(operand.filter(filters)?);
        }
        let (hashed, mut buckets) = (
            HashKeyValues::new(&definition.hashed, &ranges)?,
            HashMap::new(),
        );
        let mut reads = Vec::new();
        for position in (0..needed.len()).filter(|position| needed[*position]) {
            let (mut read, all) = (
                self.reads[position].clone(),
                &self.partitions[position].tablets,
            );
            if let Some(hashed) = &hashed {
                let buckets = buckets.entry(all.len());
                let buckets = buckets.or_insert_with(|| hashed.buckets(all.len()));
                let wanted: BTreeSet<_> = buckets.iter().map(|bucket| all[*bucket]).collect();
                read.tablets.retain(|read| wanted.contains(&read.tablet));
            }
            reads.push(read);
        }
        let projection = projection
            .cloned()
            .unwrap_or_else(|| (0..self.outputs.len()).collect());
        let scan = ScanExec::new(
            self.name.clone(),
            definition.schema.clone(),
            reads,
            self.partition_count(),
            projection
                .iter()
                .map(|index| self.outputs[*index])
                .collect(),
            Arc::new(self.schema.project(&projection)?),
            session.config().target_partitions(),
        );
        Ok(Arc::new(scan.with_filters(ranges)))
    }
}

//! A resolved table reference, as DataFusion sees it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use freshet_api::backend::ScanColumn;
use freshet_client::write::WriteTarget;
use freshet_types::ColumnId;
use freshet_types::partition::Partitions;

use super::filters::FilterColumn;
use super::{PartitionRead, ScanExec, ScanOutput, ScanSelection};

/// Lists what a reference reads of its partitions. It is asked only about those that pruning leaves.
pub trait TabletSource: Send + Sync {
    /// Returns the reads of the partition at `position`. With `buckets`, which are sorted, it
    /// returns only the reads of those.
    fn read(
        &self,
        position: usize,
        buckets: Option<&[usize]>,
    ) -> freshet_types::Result<PartitionRead>;
}

/// What one reference reads of a table, before the query's filters prune it.
pub struct ScanTarget {
    pub name: String,
    pub table: Arc<WriteTarget>,
    pub schema: SchemaRef,
    /// Where each field of `schema` comes from.
    pub outputs: Vec<ScanOutput>,
    pub partitions: Partitions,
    /// Whether `partitions` can be searched. They cannot if some have left the table, since those
    /// may overlap the others.
    pub are_searchable: bool,
    /// The table's partitions, together with the retired ones that the reference reads.
    pub partition_count: usize,
    pub source: Box<dyn TabletSource>,
}

/// Clones refer to the same reference.
#[derive(Clone)]
pub struct ScanProvider {
    pub(super) target: Arc<ScanTarget>,
    /// The rows that the reference has with no filters, once that has been estimated.
    pub(super) stored_rows: Arc<OnceLock<u64>>,
}

impl ScanProvider {
    pub fn new(target: ScanTarget) -> Self {
        Self {
            target: Arc::new(target),
            stored_rows: Arc::default(),
        }
    }

    /// Returns the stored column that a field shows, if it shows one.
    pub fn column_id(&self, field: &str) -> Option<ColumnId> {
        match self.target.outputs[self.target.schema.fields().find(field)?.0] {
            ScanOutput::Stored(ScanColumn::Value(id)) => Some(id),
            _ => None,
        }
    }

    /// Whether backends are sent a filter for this condition.
    pub fn filters_by(&self, condition: &Expr) -> bool {
        let operands = self.operands([condition].into_iter());
        operands.iter().any(|it| it.is_confined_by(condition))
    }

    /// The table's stored columns that any of the conditions refers to.
    pub(super) fn operands<'a>(
        &'a self,
        conditions: impl Iterator<Item = &'a Expr>,
    ) -> Vec<FilterColumn<'a>> {
        let names = conditions.flat_map(Expr::column_refs);
        let operand = |name| {
            let column = self.target.table.schema.column(self.column_id(name)?)?;
            Some(FilterColumn { name, column })
        };
        BTreeSet::from_iter(names.map(|it| it.name.as_str()))
            .into_iter()
            .filter_map(operand)
            .collect()
    }
}

#[async_trait]
impl TableProvider for ScanProvider {
    fn schema(&self) -> SchemaRef {
        self.target.schema.clone()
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
        let is_partitioned = !self.target.table.partitioned_by.is_empty();
        let support = |filter: &&Expr| match is_partitioned || self.filters_by(filter) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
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
        let config = session.config();
        let selection = ScanSelection::new(self, filters, config.options())?;
        let all = || (0..self.target.outputs.len()).collect();
        let fields = projection.cloned().unwrap_or_else(all);
        let scan = ScanExec::new(selection, &fields, config.target_partitions())?;
        Ok(Arc::new(scan))
    }
}

impl fmt::Debug for ScanProvider {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.target.name)
    }
}

//! The leaf of a DataFusion plan that reads some partitions of one table.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use freshet_api::backend::ColumnFilter;
use freshet_types::schema::{KeyModel, TableSchema};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::scan::ScanReader;
use crate::stream::batch_size;
use crate::{PartitionRead, ScanOutput, TabletRead};

/// Scans a table. Each output stream takes an equal part of the tablets, and reads them one after
/// another.
#[derive(Clone, Debug)]
pub struct ScanExec {
    pub(crate) name: String,
    pub(crate) table: Arc<TableSchema>,
    partitions: Vec<PartitionRead>,
    /// How many partitions the table has, including those that are not read.
    partition_count: usize,
    pub(crate) outputs: Arc<[ScanOutput]>,
    pub(crate) filters: Arc<[ColumnFilter]>,
    properties: Arc<PlanProperties>,
}

impl ScanExec {
    pub fn new(
        name: String,
        table: Arc<TableSchema>,
        partitions: Vec<PartitionRead>,
        partition_count: usize,
        outputs: Arc<[ScanOutput]>,
        schema: SchemaRef,
        parallelism: usize,
    ) -> Self {
        let tablets: usize = partitions
            .iter()
            .map(|partition| partition.tablets.len())
            .sum();
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(tablets.min(parallelism).max(1)),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            name,
            table,
            partitions,
            partition_count,
            outputs,
            filters: Arc::default(),
            properties: Arc::new(properties),
        }
    }

    pub fn with_filters(mut self, filters: Vec<ColumnFilter>) -> Self {
        self.filters = filters.into();
        self
    }

    /// Returns the most keys that the scan can read, if its filters list the values of every key
    /// column of a Unique Key table.
    pub(crate) fn keys_max(&self) -> Option<u64> {
        let mut keys = self.table.keys().iter();
        let first = (self.table.model == KeyModel::Unique).then_some(1_u64)?;
        keys.try_fold(first, |count, key| {
            let filter = self.filters.iter().find(|filter| filter.column == key.id)?;
            Some(count.saturating_mul(filter.points()?.len() as u64))
        })
    }

    pub(crate) fn tablets(&self) -> impl Iterator<Item = &Arc<TabletRead>> {
        let partitions = self.partitions.iter();
        partitions.flat_map(|partition| &partition.tablets)
    }

    /// Splits the reads into units that one stream must read together. Each pairing group is a
    /// unit, and so is each read that belongs to no group.
    pub(crate) fn units(&self) -> Vec<Vec<Arc<TabletRead>>> {
        let (mut units, mut groups) = (Vec::new(), HashMap::new());
        for read in self.tablets() {
            let unit = match read.group {
                Some(group) => *groups.entry(group.id).or_insert(units.len()),
                None => units.len(),
            };
            units.resize_with(units.len().max(unit + 1), Vec::new);
            units[unit].push(read.clone());
        }
        units
    }

    /// Returns a scan of only the `wanted` reads. It has as many output streams as this one, even
    /// if some are then empty.
    pub(crate) fn narrowed(&self, wanted: &[Arc<TabletRead>]) -> Self {
        let wanted: HashSet<_> = wanted.iter().map(Arc::as_ptr).collect();
        let mut scan = self.clone();
        for partition in &mut scan.partitions {
            partition
                .tablets
                .retain(|read| wanted.contains(&Arc::as_ptr(read)));
        }
        scan
    }

    pub(crate) fn with_streams(mut self, streams: usize) -> Self {
        Arc::make_mut(&mut self.properties).partitioning =
            Partitioning::UnknownPartitioning(streams);
        self
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        let partitions = self.partitions.iter();
        let described: Vec<_> = partitions
            .map(|p| format!("{}: {}", p.name, p.description))
            .collect();
        write!(
            formatter,
            "Scan: {}, partitions={}/{} [{}]",
            self.name,
            self.partitions.len(),
            self.partition_count,
            described.join("; ")
        )?;
        if !self.filters.is_empty() {
            let columns = (self.filters.iter()).filter_map(|it| self.table.column(it.column));
            let names = columns.map(|column| &column.name).join(", ");
            let tablets = self.tablets().count();
            write!(formatter, ", tablets={tablets}, pruned by [{names}]")?;
        }
        Ok(())
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "ScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let partitions = self.properties.partitioning.partition_count();
        let units = self.units().into_iter().skip(partition).step_by(partitions);
        let reader = ScanReader {
            table: self.table.clone(),
            filters: self.filters.clone(),
            context: context.clone(),
        };
        let (outputs, schema) = (self.outputs.clone(), self.schema());
        let batches = stream::iter(units)
            .then(move |reads| reader.clone().open(reads, outputs.clone(), schema.clone()))
            .try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batch_size::metered(batches.boxed(), &context),
        )))
    }
}

//! The leaf of a DataFusion plan that reads some partitions of one table.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use freshet_api::backend::{ColumnFilter, ScanColumn};
use freshet_types::schema::{Column, TableSchema};
use futures::{StreamExt, stream};
use itertools::Itertools;

use super::selection::TabletList;
use super::{PartitionRead, ScanOutput, ScanReader, ScanSelection, TABLETS_AT_ONCE, TabletRead};
use crate::stream::batch_size;

/// Scans a table. Each output stream takes an equal part of the tablets, and reads them one after
/// another.
#[derive(Clone, Debug)]
pub struct ScanExec {
    pub(crate) name: String,
    pub(crate) table: Arc<TableSchema>,
    pub(crate) outputs: Arc<[ScanOutput]>,
    pub(crate) filters: Arc<[ColumnFilter]>,
    /// `None` for a task's share of a distributed scan, whose tablets are given.
    selection: Option<Arc<ScanSelection>>,
    /// The tablets are listed only when they are needed, since a join may prune the scan first.
    tablets: Arc<OnceLock<Result<TabletList, Arc<DataFusionError>>>>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl ScanExec {
    pub(super) fn new(
        selection: ScanSelection,
        fields: &[usize],
        parallelism: usize,
    ) -> Result<Self> {
        let target = selection.target();
        let mut streams = parallelism;
        if streams > 1 && selection.positions().len() < streams {
            streams = streams.min(selection.list(selection.positions())?.tablets().count());
        }
        Ok(Self {
            name: target.name.clone(),
            table: selection.schema().clone(),
            outputs: fields.iter().map(|field| target.outputs[*field]).collect(),
            filters: selection.filters.clone().into(),
            properties: properties(Arc::new(target.schema.project(fields)?), streams.max(1)),
            selection: Some(Arc::new(selection)),
            tablets: Arc::default(),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// Builds a scan of exactly these tablets.
    pub(crate) fn of_tablets(
        name: String,
        table: Arc<TableSchema>,
        tablets: Vec<Arc<TabletRead>>,
        outputs: Arc<[ScanOutput]>,
        filters: Arc<[ColumnFilter]>,
        schema: SchemaRef,
        streams: usize,
    ) -> Self {
        let all = PartitionRead {
            name: String::new(),
            description: String::new(),
            tablets,
        };
        let list = TabletList {
            partitions: vec![all],
            ..TabletList::default()
        };
        Self {
            name,
            table,
            outputs,
            filters,
            selection: None,
            tablets: Arc::new(Ok(list).into()),
            properties: properties(schema, streams),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// Returns a scan of only the `wanted` reads. It has as many output streams as this one, even
    /// if some are then empty.
    pub(crate) fn narrowed(&self, wanted: Vec<Arc<TabletRead>>) -> Self {
        Self::of_tablets(
            self.name.clone(),
            self.table.clone(),
            wanted,
            self.outputs.clone(),
            self.filters.clone(),
            self.schema(),
            self.properties.partitioning.partition_count(),
        )
    }

    /// Returns the stored column behind an output, if a join's keys can prune the scan by it.
    pub(crate) fn prunable_column(&self, output: usize) -> Option<&Column> {
        match (self.outputs[output], &self.selection) {
            (ScanOutput::Stored(ScanColumn::Value(id)), Some(_)) => self.table.column(id),
            _ => None,
        }
    }

    /// Returns a scan that may leave out the rows whose `output` is not among `keys`, if that is
    /// worth doing. It has as many output streams as this one.
    pub(crate) fn with_keys(
        &self,
        output: usize,
        keys: &[ArrayRef],
        allows_null: bool,
    ) -> Result<Option<Self>> {
        let Some((column, selection)) = self.prunable_column(output).zip(self.selection.as_ref())
        else {
            return Ok(None);
        };
        let selection = selection.with_keys(column.id, keys, allows_null)?;
        Ok(selection.map(|selection| Self {
            filters: selection.filters.clone().into(),
            selection: Some(Arc::new(selection)),
            tablets: Arc::default(),
            ..self.clone()
        }))
    }

    pub(crate) fn keys_max(&self) -> Option<u64> {
        self.selection.as_ref()?.keys_max()
    }

    fn list(&self) -> Result<&TabletList> {
        let list = self.tablets.get_or_init(|| {
            let selection = self.selection.as_ref().expect("or the tablets were given");
            selection.list(selection.positions()).map_err(Arc::new)
        });
        (list.as_ref()).map_err(|cause| DataFusionError::Shared(cause.clone()))
    }

    pub(crate) fn tablets(&self) -> Result<impl Iterator<Item = &Arc<TabletRead>>> {
        Ok(self.list()?.tablets())
    }

    /// Returns the groups of reads that one stream must read together.
    pub(crate) fn units(&self) -> Result<Vec<Vec<Arc<TabletRead>>>> {
        Ok(self.list()?.units())
    }
}

fn properties(schema: SchemaRef, streams: usize) -> Arc<PlanProperties> {
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        Partitioning::UnknownPartitioning(streams),
        EmissionType::Incremental,
        Boundedness::Bounded,
    ))
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Scan: {}", self.name)?;
        let list = match self.list() {
            Ok(list) => list,
            Err(cause) => return write!(formatter, ", which would fail: {cause}"),
        };
        if let Some(selection) = &self.selection {
            let (read, all) = (&list.partitions, selection.target().partition_count);
            let described = read
                .iter()
                .map(|it| format!("{}: {}", it.name, it.description));
            let described = described.format("; ");
            write!(formatter, ", partitions={}/{all} [{described}]", read.len())?;
        }
        if self.selection.is_none() || !self.filters.is_empty() {
            write!(formatter, ", tablets={}", list.tablets().count())?;
        }
        if !self.filters.is_empty() {
            let columns = (self.filters.iter()).filter_map(|it| self.table.column(it.column));
            let names = columns.map(|column| &column.name).format(", ");
            write!(formatter, ", pruned by [{names}]")?;
        }
        let indexes = self.selection.iter().flat_map(|it| it.indexes());
        match indexes.map(|index| &index.name).join(", ") {
            none if none.is_empty() => Ok(()),
            names => write!(formatter, ", indexes=[{names}]"),
        }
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

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (list, streams) = (self.list()?, self.properties.partitioning.partition_count());
        let units = list.units().into_iter().skip(partition).step_by(streams);
        // A search gives few rows, so its time goes to waiting for each tablet's answer.
        let mut columns = self.filters.iter().filter(|it| it.points().is_some());
        let is_search = (self.selection.as_ref())
            .is_some_and(|selection| columns.any(|it| selection.can_search(&[it.column])));
        let reader = ScanReader {
            table: self.table.clone(),
            filters: self.filters.clone(),
            context: context.clone(),
        };
        let at_once = if is_search { TABLETS_AT_ONCE } else { 1 };
        let outputs = self.outputs.clone();
        let rows = reader.read(list, units.collect(), outputs, self.schema(), at_once);
        let mut rows = batch_size::metered(rows, &context);
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let measured = stream::poll_fn(move |task| -> Poll<_> {
            let _timer = metrics.elapsed_compute().timer();
            metrics.record_poll(rows.poll_next_unpin(task))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            measured,
        )))
    }
}

//! Rows that are spilled to disk, either to one file or to several by the hash of their keys. Joins
//! and temporary tables use them.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::error::Result;
use datafusion::execution::{SpillFile, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::stream::RowStream;

const PARTS: usize = 16;
/// Differs from the seeds with which DataFusion repartitions these rows and builds hash tables, so
/// that the hashes are independent.
const FIRST_SEED: u64 = 0x5eed;

/// Rows in a temporary file, which can be read many times. The file is deleted when the last clone
/// is dropped.
#[derive(Clone)]
pub(crate) struct SpilledRows {
    files: Arc<SpillManager>,
    /// `None` if there are no rows.
    file: Option<Arc<dyn SpillFile>>,
}

impl SpilledRows {
    /// Writes all of the rows to one file.
    pub async fn write(
        mut rows: impl Stream<Item = Result<RecordBatch>> + Unpin,
        schema: SchemaRef,
        context: &TaskContext,
    ) -> Result<Self> {
        let files = files(schema, context);
        let mut writer = files.create_in_progress_file("a join")?;
        while let Some(batch) = rows.try_next().await? {
            writer.append_batch(&batch)?;
        }
        let file = writer.finish()?;
        Ok(Self { files, file })
    }

    pub fn read(&self) -> Result<RowStream> {
        Ok(match &self.file {
            Some(file) => self.files.read_spill_as_stream(file.clone(), None)?.boxed(),
            None => stream::empty().boxed(),
        })
    }
}

/// Splits rows into parts by the hash of their keys. Equal keys go to the same part on both sides
/// of a join. Each `depth` uses another hash, so that a part can be split again.
pub(crate) async fn split(
    mut rows: RowStream,
    schema: SchemaRef,
    keys: Vec<PhysicalExprRef>,
    depth: u64,
    context: &TaskContext,
) -> Result<Vec<SpilledRows>> {
    let files = files(schema, context);
    let writers = (0..PARTS).map(|_| files.create_in_progress_file("a join"));
    let mut writers: Vec<_> = writers.try_collect()?;
    let hasher = RandomState::with_seed(FIRST_SEED + depth);
    while let Some(batch) = rows.try_next().await? {
        let values = keys
            .iter()
            .map(|key| key.evaluate(&batch)?.into_array(batch.num_rows()));
        let values: Vec<_> = values.try_collect()?;
        let mut hashes = vec![0; batch.num_rows()];
        create_hashes(&values, &hasher, &mut hashes)?;
        let mut rows_by_part = vec![Vec::new(); PARTS];
        for (row, hash) in (0_u32..).zip(hashes) {
            rows_by_part[(hash >> 32) as usize % PARTS].push(row);
        }
        for (writer, rows) in writers
            .iter_mut()
            .zip(rows_by_part)
            .filter(|(_, it)| !it.is_empty())
        {
            writer.append_batch(&take_record_batch(&batch, &UInt32Array::from(rows))?)?;
        }
    }
    let parts = writers.iter_mut().map(|writer| {
        Ok(SpilledRows {
            files: files.clone(),
            file: writer.finish()?,
        })
    });
    parts.collect()
}

fn files(schema: SchemaRef, context: &TaskContext) -> Arc<SpillManager> {
    let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
    Arc::new(SpillManager::new(context.runtime_env(), metrics, schema))
}

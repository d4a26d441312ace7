//! Reads a few rows by key or by index, with no physical plan. Building one would take several
//! times as long as the read.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use freshet_api::backend::ColumnFilter;
use freshet_env::memory::batch_bytes;
use futures::TryStreamExt;

use super::{ScanReader, ScanSelection, TABLETS_AT_ONCE};

const KEYS_MAX: usize = 1024;
const PARTITIONS_MAX: usize = 64;
const ROWS_MAX: usize = 4096;
const BYTES_MAX: usize = 1 << 20;

impl ScanSelection {
    /// Returns the given fields of the rows that pass the filters, and perhaps of some others.
    ///
    /// Returns `None` if the filters give a backend nothing to search for, or if there
    /// turn out to be many rows. The caller then runs a plan, which can share the work out.
    pub async fn look_up(
        &self,
        fields: &[usize],
        context: Arc<TaskContext>,
    ) -> Result<Option<Vec<RecordBatch>>> {
        let first_key = self.schema().keys().first().map(|key| key.id);
        let leading = self.indexes().map(|index| index.columns[0]);
        let sought = Vec::from_iter(leading.chain(first_key));
        let is_few = |it: &ColumnFilter| sought.contains(&it.column) && it.lows().len() <= KEYS_MAX;
        if !self.filters.iter().any(is_few) || self.positions().len() > PARTITIONS_MAX {
            return Ok(None);
        }
        let (target, tablets) = (self.target(), self.list(self.positions())?);
        let reader = ScanReader {
            table: self.schema().clone(),
            filters: self.filters.clone().into(),
            context,
        };
        let outputs = fields.iter().map(|field| target.outputs[*field]).collect();
        let schema = Arc::new(target.schema.project(fields)?);
        let mut rows = reader.read(&tablets, tablets.units(), outputs, schema, TABLETS_AT_ONCE);
        let (mut batches, mut count, mut bytes) = (Vec::new(), 0, 0);
        while let Some(batch) = rows.try_next().await? {
            (count, bytes) = (count + batch.num_rows(), bytes + batch_bytes(&batch));
            if count > ROWS_MAX || bytes > BYTES_MAX {
                return Ok(None);
            }
            batches.push(batch);
        }
        Ok(Some(batches))
    }
}

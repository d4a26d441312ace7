//! Holds rows that a query computes once and reads several times, as a recursive query does.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use freshet_env::memory::{Reservation, batch_bytes};
use freshet_functions::external;
use futures::{StreamExt, TryStreamExt, stream};

use super::counted::CountedTable;
use crate::runtime::execution_of;
use crate::stream::RowStream;
use crate::stream::spill::SpilledRows;

/// When the rows in memory would pass this size, they move to a file.
const HELD_BYTES_MAX: usize = 4 << 20;
const MERGED_ROWS_MAX: usize = 1024;

/// A table that lives for one query. A scan gives the rows that the table has when the scan starts
/// to run, in the order in which they were added. Clones share the rows.
#[derive(Clone)]
pub struct TemporaryTable {
    schema: SchemaRef,
    contents: Arc<Mutex<TemporaryRows>>,
    /// How many rows were added since the table was last cleared, for the optimizer.
    added: Arc<AtomicUsize>,
}

#[derive(Default)]
struct TemporaryRows {
    files: Vec<SpilledRows>,
    /// The rows that follow those in the files.
    batches: Vec<RecordBatch>,
    reservation: Option<Reservation>,
}

impl TemporaryTable {
    pub fn new(schema: SchemaRef) -> Self {
        let (contents, added) = Default::default();
        Self {
            schema,
            contents,
            added,
        }
    }

    pub fn provider(&self) -> Result<Arc<dyn TableProvider>> {
        let table = StreamingTable::try_new(self.schema.clone(), vec![Arc::new(self.clone())])?;
        let (table, rows) = (Arc::new(table), self.added.clone());
        Ok(Arc::new(CountedTable { table, rows }))
    }

    pub fn empty_copy(&self) -> Self {
        Self::new(self.schema.clone())
    }

    /// Moves the rows to `other`, replacing its own. This table is left empty.
    pub fn move_to(&self, other: &Self) {
        *other.contents() = std::mem::take(&mut self.contents());
    }

    pub fn clear(&self) {
        *self.contents() = TemporaryRows::default();
        self.added.store(0, Ordering::Relaxed);
    }

    /// Adds rows that have the table's types, and returns how many. Nothing may scan the table
    /// meanwhile.
    pub async fn append(&self, rows: RowStream, context: &TaskContext) -> Result<usize> {
        let (schema, mut count) = (self.schema.clone(), 0);
        let mut rows = rows.and_then(|batch| {
            count += batch.num_rows();
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            let columns = batch.columns().to_vec();
            let renamed = RecordBatch::try_new_with_options(schema.clone(), columns, &options);
            std::future::ready(renamed.map_err(Into::into))
        });
        while let Some(batch) = rows.try_next().await? {
            if let Some(held) = self.hold(batch, context)? {
                let all = stream::iter(held).map(Ok).chain(&mut rows);
                let file = SpilledRows::write(all, self.schema.clone(), context).await?;
                self.contents().files.push(file);
                break;
            }
        }
        drop(rows);
        self.added.fetch_add(count, Ordering::Relaxed);
        Ok(count)
    }

    pub fn rows(&self) -> RowStream {
        let contents = self.contents();
        let files = stream::iter(contents.files.clone()).map(|file| file.read());
        let held = stream::iter(contents.batches.clone()).map(Ok);
        files.try_flatten().chain(held).boxed()
    }

    /// Adds a batch in memory. If that passes the limit, it removes all the batches in memory and
    /// returns them to be spilled.
    fn hold(&self, batch: RecordBatch, context: &TaskContext) -> Result<Option<Vec<RecordBatch>>> {
        let (contents, bytes) = (&mut *self.contents(), batch_bytes(&batch));
        // Merge small batches, since a recursive query may add one row at a time and read them all
        // again at each step.
        let small =
            (contents.batches).pop_if(|last| last.num_rows() + batch.num_rows() <= MERGED_ROWS_MAX);
        contents.batches.push(match small {
            Some(small) => concat_batches(&self.schema, [&small, &batch])?,
            None => batch,
        });
        let reservation =
            (contents.reservation).get_or_insert_with(|| execution_of(context).reserve());
        if reservation.bytes() + bytes <= HELD_BYTES_MAX {
            reservation.grow(bytes).map_err(external)?;
            return Ok(None);
        }
        contents.reservation = None;
        Ok(Some(std::mem::take(&mut contents.batches)))
    }

    fn contents(&self) -> MutexGuard<'_, TemporaryRows> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PartitionStream for TemporaryTable {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            self.rows(),
        ))
    }
}

impl fmt::Debug for TemporaryTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("TemporaryTable")
    }
}

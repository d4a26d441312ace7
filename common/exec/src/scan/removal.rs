//! Reads the rows of a dropped or replaced partition as deletes.
//!
//! The backend gives the rows as it would for any scan, and this module adds the op, TSO and LSN of
//! a delete. The LSNs follow the order in which the tablet's rows were written, which every replica
//! agrees on. That takes a sort, so it is done only for a query that reads the LSN.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int8Array, Int64Array, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::SortOptions;
use datafusion::error::Result;
use freshet_api::backend::ScanColumn;
use freshet_types::Tso;
use freshet_types::schema::{BinlogRecording, KeyModel};
use futures::{StreamExt, TryStreamExt, future};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::TabletRead;
use crate::scan::{ScanReader, position};
use crate::stream::RowStream;
use crate::stream::sort::sorted;

/// The TSO, LSNs and op that the rows of one removed tablet get as deletes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PartitionRemoval {
    pub tso: Tso,
    /// The first row's LSN is one more than this.
    pub after_lsn: i64,
    /// The op code of a delete, which differs between binlog records and changes.
    pub op: i8,
}

impl PartitionRemoval {
    pub(crate) async fn read(
        self,
        reader: &ScanReader,
        read: &TabletRead,
        columns: &[ScanColumn],
    ) -> Result<RowStream> {
        let table = &reader.table;
        let has_values = table.model == KeyModel::Duplicate
            || table.recording == BinlogRecording::RecordsAndBeforeImages;
        let source_of = |column: &ScanColumn| match *column {
            ScanColumn::Value(id) | ScanColumn::Before(id) => {
                let is_shown = has_values || table.keys().iter().any(|key| key.id == id);
                is_shown.then_some(ScanColumn::Value(id))
            }
            ScanColumn::Op | ScanColumn::Tso | ScanColumn::Lsn => None,
        };
        let mut stored: Vec<_> = columns.iter().filter_map(source_of).unique().collect();
        let sources = columns
            .iter()
            .map(|column| (*column, source_of(column).map(|it| position(&stored, it))));
        let sources: Vec<_> = sources.collect();

        let rows = if columns.contains(&ScanColumn::Lsn) {
            let written = [stored.len(), stored.len() + 1].map(|at| (at, SortOptions::default()));
            stored.extend([ScanColumn::Tso, ScanColumn::Lsn]);
            // Read without filters, because leaving rows out would change the LSNs of the others.
            let rows = read.stored_rows(reader, &stored, &[]).await?;
            sorted(
                rows,
                reader.batch_schema(&stored)?,
                written,
                reader.context.clone(),
            )?
        } else {
            read.stored_rows(reader, &stored, &reader.filters_on_identity())
                .await?
        };

        let (batch_schema, mut last_lsn) = (reader.batch_schema(columns)?, self.after_lsn);
        let labelled = rows.and_then(move |batch| {
            let count = batch.num_rows();
            let lsns = last_lsn + 1..last_lsn + 1 + count as i64;
            last_lsn += count as i64;
            let arrays =
                sources
                    .iter()
                    .zip(batch_schema.fields())
                    .map(|(source, field)| -> ArrayRef {
                        match source {
                            (_, Some(position)) => batch.column(*position).clone(),
                            (ScanColumn::Op, _) => Arc::new(Int8Array::from_value(self.op, count)),
                            (ScanColumn::Tso, _) => {
                                Arc::new(Int64Array::from_value(self.tso.0, count))
                            }
                            (ScanColumn::Lsn, _) => {
                                Arc::new(Int64Array::from_iter_values(lsns.clone()))
                            }
                            _ => new_null_array(field.data_type(), count),
                        }
                    });
            let options = RecordBatchOptions::new().with_row_count(Some(count));
            let batch =
                RecordBatch::try_new_with_options(batch_schema.clone(), arrays.collect(), &options);
            future::ready(batch.map_err(Into::into))
        });
        Ok(labelled.boxed())
    }
}

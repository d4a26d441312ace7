//! Verifying a replica's files, and summing up its rows and its binlog.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::row::{RowConverter, SortField};
use freshet_api::backend::{Audit, Digest, Scan, ScanColumn, Source, Sum};
use freshet_types::{Result, Window};
use futures::TryStreamExt;
use tokio::task::spawn_blocking;
use xxhash_rust::xxh3::xxh3_64;

use crate::scan::scan;
use crate::storage::Storage;
use crate::tablet::State;

/// `state` has reached the audit's version.
pub async fn digest(storage: &Arc<Storage>, state: Arc<State>, audit: Audit) -> Result<Digest> {
    for file in state.files().cloned().collect::<Vec<_>>() {
        spawn_blocking(move || file.verify()).await??;
    }
    let ids = || audit.schema.columns.iter().map(|column| column.id);
    let row = || {
        ids()
            .map(ScanColumn::Value)
            .chain([ScanColumn::Tso, ScanColumn::Lsn])
    };
    let record = row()
        .chain(ids().map(ScanColumn::Before))
        .chain([ScanColumn::Op]);
    let (row, record) = (row().collect(), record.collect());
    let sum = |source, columns| {
        let request = Scan {
            tablet: audit.tablet,
            version: audit.version,
            schema: Arc::clone(&audit.schema),
            source,
            columns,
            filters: Vec::new(),
        };
        sum(storage, Arc::clone(&state), request)
    };
    let kept = Window {
        after: audit.records_after,
        ..Window::ALL
    };
    Ok(Digest {
        rows: sum(Source::Rows { staged: Vec::new() }, row).await?,
        records: sum(Source::Records(kept), record).await?,
    })
}

/// Adding the rows' hashes leaves out their order, but not how often each comes.
async fn sum(storage: &Arc<Storage>, state: Arc<State>, request: Scan) -> Result<Sum> {
    let mut batches = scan(storage, state, request, Vec::new()).await?;
    let mut sum = Sum::default();
    while let Some(batch) = batches.try_next().await? {
        sum.count += batch.num_rows() as u64;
        let hash = spawn_blocking(move || hash_rows(&batch)).await??;
        sum.hash = sum.hash.wrapping_add(hash);
    }
    Ok(sum)
}

fn hash_rows(batch: &RecordBatch) -> Result<u64> {
    let types = batch.columns().iter().map(|c| c.data_type().clone());
    let converter = RowConverter::new(types.map(SortField::new).collect())?;
    let rows = converter.convert_columns(batch.columns())?;
    let hashes = rows.iter().map(|row| xxh3_64(row.as_ref()));
    Ok(hashes.fold(0, u64::wrapping_add))
}

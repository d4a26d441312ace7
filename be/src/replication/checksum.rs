//! One replica's part in a consistency check. It verifies the replica's files, then hashes its rows
//! and its binlog so that a frontend can compare the result with the other replicas'.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::row::{RowConverter, SortField};
use freshet_api::backend::{
    ChecksumRequest, CountAndHash, ReplicaChecksum, ScanColumn, ScanRequest, ScanSource,
};
use freshet_types::{Result, TsoRange};
use futures::TryStreamExt;
use tokio::task::spawn_blocking;
use xxhash_rust::xxh3::xxh3_64;

use crate::scan::scan;
use crate::storage::Storage;
use crate::tablet::TabletState;

/// Verifies and hashes a replica. `state` must have reached the request's version.
pub async fn replica_checksum(
    storage: &Arc<Storage>,
    state: Arc<TabletState>,
    request: ChecksumRequest,
) -> Result<ReplicaChecksum> {
    for file in state.files().cloned().collect::<Vec<_>>() {
        spawn_blocking(move || file.verify()).await??;
    }
    let ids = || request.schema.columns.iter().map(|column| column.id);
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
        let tablet_scan = ScanRequest {
            tablet: request.tablet,
            version: request.version,
            schema: Arc::clone(&request.schema),
            source,
            columns,
            filters: Vec::new(),
        };
        sum(storage, Arc::clone(&state), tablet_scan)
    };
    let kept = TsoRange {
        after: request.records_after,
        ..TsoRange::ALL
    };
    Ok(ReplicaChecksum {
        rows: sum(ScanSource::Rows { staged: Vec::new() }, row).await?,
        records: sum(ScanSource::Records(kept), record).await?,
    })
}

/// Counts and hashes the rows of a scan. The rows' hashes are added up, so the result ignores the
/// order of the rows but still notices duplicates.
async fn sum(
    storage: &Arc<Storage>,
    state: Arc<TabletState>,
    tablet_scan: ScanRequest,
) -> Result<CountAndHash> {
    let mut batches = scan(storage, state, tablet_scan, Vec::new()).await?;
    let mut sum = CountAndHash::default();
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

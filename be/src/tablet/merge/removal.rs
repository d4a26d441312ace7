//! Deletes rows of a Duplicate Key table. Keys repeat there, so a removal names each row by its
//! key, TSO and LSN.
//!
//! The record of such a delete has the removed row as its before-image, along with the TSO that
//! inserted the row. A read of the past needs that TSO to tell whether the row existed then.

use std::sync::Arc;

use freshet_api::backend::{RecordOp, WriteKind};
use freshet_types::Result;
use freshet_types::schema::BinlogRecording;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{ResolvedCommit, StoreBatch, delete_rows, find_removed};
use crate::segment::{BatchBudget, RowGather, RowRef, SegmentRows, stored_batch};
use crate::tablet::{BinlogRun, BinlogRunBuilder, CommitSpan, DataPart};

/// Applies the commit's removals, and returns their binlog runs. A removal names only rows that
/// existed before it, so it is safe to apply all removals after all inserts.
pub fn remove(
    parts: &mut [DataPart],
    commit: &ResolvedCommit,
    store: StoreBatch,
) -> Result<Vec<BinlogRun>> {
    let writes = commit.writes.iter();
    let removals = writes.filter(|write| write.kind == WriteKind::Removal);
    let mut records = Vec::new();
    for run in removals.flat_map(|write| write.runs(commit.tablet)) {
        let removal = run.rows()?;
        let found = find_removed(parts, &removal, commit.schema, commit.tso)?;
        let mut deletes = vec![RoaringBitmap::new(); parts.len()];
        let removed = (0..).zip(found).filter_map(|(row, at)| Some((row, at?)));
        let removed = removed.filter(|(_, at)| deletes[at.source as usize].insert(at.row));
        let removed: Vec<_> = removed.collect();
        if commit.recording == BinlogRecording::RecordsAndBeforeImages {
            records.extend(record(parts, &removal, &removed, commit, store)?);
        }
        delete_rows(parts, commit.tso, deletes);
    }
    Ok(records)
}

/// Builds the binlog runs of a removal. `removed` pairs its rows, in order, with the stored rows
/// that they name.
fn record(
    parts: &[DataPart],
    removal: &Arc<SegmentRows>,
    removed: &[(u32, RowRef)],
    commit: &ResolvedCommit,
    store: StoreBatch,
) -> Result<Vec<BinlogRun>> {
    let schema = commit.schema;
    let stored: Vec<_> = parts.iter().map(|part| part.segment.rows()).try_collect()?;
    let (mut rest, mut runs) = (removed, Vec::new());
    while !rest.is_empty() {
        let mut budget = BatchBudget::new(schema, commit.segment_bytes);
        let last = rest.iter().position(|(_, at)| {
            budget.spend(*at, &stored);
            budget.is_spent()
        });
        let chunk;
        (chunk, rest) = rest.split_at(last.map_or(rest.len(), |last| last + 1));

        let named = chunk.iter().map(|(row, _)| RowRef::new(0, *row));
        let keys = RowGather::new(std::slice::from_ref(removal), named).columns(schema)?;
        let lsns = chunk.iter().map(|(row, _)| removal.lsn(*row)).collect();
        let rows = store(stored_batch(schema, keys, None, Some(lsns))?)?;

        let old = || chunk.iter().map(|(_, at)| *at);
        let values = RowGather::new(&stored, old()).columns(schema)?;
        let written = old().map(|at| {
            at.of(parts)
                .span
                .tso_of(at.of(&stored[..]).as_ref(), at.row)
                .0
        });
        let before = store(stored_batch(schema, values, Some(written.collect()), None)?)?;

        let mut ops = BinlogRunBuilder::default();
        (0..chunk.len() as u32).for_each(|row| ops.insert(row, RecordOp::Delete));
        runs.push(ops.into_run(rows, CommitSpan::only(commit.tso), Some(before)));
    }
    let mut sources = stored.iter().chain([removal]);
    sources.try_for_each(|rows| rows.check_intact())?;
    Ok(runs)
}

//! Deleting rows of a Duplicate Key table.
//!
//! The record of such a delete has the removed row as its before-image, along with the TSO that
//! wrote that row. Earlier versions need it to tell whether they had the row.

use std::sync::Arc;

use freshet_api::backend::{RecordOp, WriteKind};
use freshet_types::Result;
use freshet_types::schema::Recording;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{Commit, Keep, find_removed, kill};
use crate::segment::{Budget, Gather, RowRef, Rows, stored_batch};
use crate::tablet::{Ops, Part, RecordRun, Span};

/// A removal names rows that were there before it, so all removals can follow all inserts.
pub fn remove(parts: &mut [Part], commit: &Commit, keep: Keep) -> Result<Vec<RecordRun>> {
    let writes = commit.writes.iter();
    let removals = writes.filter(|write| write.kind == WriteKind::Removal);
    let mut records = Vec::new();
    for run in removals.flat_map(|write| write.runs(commit.tablet)) {
        let removal = run.rows()?;
        let found = find_removed(parts, &removal, commit.schema, commit.tso)?;
        let mut kills = vec![RoaringBitmap::new(); parts.len()];
        let removed = (0..).zip(found).filter_map(|(row, at)| Some((row, at?)));
        let removed = removed.filter(|(_, at)| kills[at.source as usize].insert(at.row));
        let removed: Vec<_> = removed.collect();
        if commit.recording == Recording::RecordsAndBeforeImages {
            records.extend(record(parts, &removal, &removed, commit, keep)?);
        }
        kill(parts, commit.tso, kills);
    }
    Ok(records)
}

/// `removed` has rows of the removal, in order, each with the stored row that it names.
fn record(
    parts: &[Part],
    removal: &Arc<Rows>,
    removed: &[(u32, RowRef)],
    commit: &Commit,
    keep: Keep,
) -> Result<Vec<RecordRun>> {
    let schema = commit.schema;
    let stored: Vec<_> = parts.iter().map(|part| part.segment.rows()).try_collect()?;
    let (mut rest, mut runs) = (removed, Vec::new());
    while !rest.is_empty() {
        let mut budget = Budget::new(schema, commit.segment_bytes);
        let last = rest.iter().position(|(_, at)| {
            budget.spend(*at, &stored);
            budget.is_spent()
        });
        let chunk;
        (chunk, rest) = rest.split_at(last.map_or(rest.len(), |last| last + 1));

        let named = chunk.iter().map(|(row, _)| RowRef::new(0, *row));
        let keys = Gather::new(std::slice::from_ref(removal), named).columns(schema)?;
        let lsns = chunk.iter().map(|(row, _)| removal.lsn(*row)).collect();
        let rows = keep(stored_batch(schema, keys, None, Some(lsns))?)?;

        let old = || chunk.iter().map(|(_, at)| *at);
        let values = Gather::new(&stored, old()).columns(schema)?;
        let written = old().map(|at| {
            at.of(parts)
                .span
                .tso_of(at.of(&stored[..]).as_ref(), at.row)
                .0
        });
        let before = keep(stored_batch(schema, values, Some(written.collect()), None)?)?;

        let mut ops = Ops::default();
        (0..chunk.len() as u32).for_each(|row| ops.insert(row, RecordOp::Delete));
        runs.push(ops.into_run(rows, Span::only(commit.tso), Some(before)));
    }
    let mut sources = stored.iter().chain([removal]);
    sources.try_for_each(|rows| rows.check_intact())?;
    Ok(runs)
}

//! Detects write conflicts by comparing rows, before a write is committed.
//!
//! A frontend asks for a check when the metadata cannot rule out that a key which a statement wrote
//! has changed since the statement read it. It also asks whether the keys of a partial update
//! exist. The answer holds only for one version of the tablet, so the commit must still require
//! that nothing has changed since.

use std::sync::Arc;

use freshet_api::backend::{CheckCondition, CheckRequest, REMOVED_TSO_FIELD, RowAction, WriteKind};
use freshet_types::schema::{KeyModel, TableSchema};
use freshet_types::{Result, Tso};
use itertools::Itertools;

use super::merge::{KeyProbe, PROBE_ROWS, find_removed};
use super::{ApplyContext, DataPart, TabletState};
use crate::segment::{RowRef, SegmentRows, read_intact};
use crate::wal::StagedRows;

/// Whether the check's condition holds for every row of `write`. `state` must have reached the
/// check's version, and `earlier` are the writes that the condition names.
pub fn condition_holds(
    state: &TabletState,
    check: &CheckRequest,
    write: &StagedRows,
    earlier: &[Arc<StagedRows>],
    context: ApplyContext,
) -> Result<bool> {
    let schema = &*check.schema;
    let present = state.parts_at(check.version)?;
    let every_run = |test: &dyn Fn(&SegmentRows) -> Result<bool>| {
        let outcomes = write.runs(check.tablet).iter().map(|run| {
            let rows = [run.rows()?];
            read_intact(&rows, || test(&rows[0]))
        });
        outcomes.process_results(|mut outcomes| outcomes.all(|holds| holds))
    };
    match check.condition {
        CheckCondition::UnchangedSince(_) if write.kind == WriteKind::Removal => {
            every_run(&|run| {
                let found = find_removed(&present, run, schema, Tso::MAX)?;
                let tsos = run.numbers(REMOVED_TSO_FIELD);
                let mut rows = tsos.iter().zip(found);
                Ok(rows.all(|(tso, found)| Tso(*tso) == Tso::MAX || found.is_some()))
            })
        }
        // An insert into a Duplicate Key table depends on no row.
        _ if schema.model == KeyModel::Duplicate => Ok(true),
        CheckCondition::UnchangedSince(since) => {
            let past = state.parts_at(since)?;
            every_run(&|run| {
                Ok(identities(&past, run, schema)? == identities(&present, run, schema)?)
            })
        }
        CheckCondition::KeysLive { .. } => {
            let parts = state.overlay(check.version, check.tablet, schema, earlier, context)?;
            every_run(&|run| {
                let mut rows = (0..).zip(identities(&parts, run, schema)?);
                Ok(rows.all(|(row, live)| live.is_some() || run.action(row) != RowAction::Put))
            })
        }
    }
}

/// For each key of a staged run, returns the TSO and LSN of the live row with that key, if any.
fn identities(
    parts: &[DataPart],
    run: &SegmentRows,
    schema: &TableSchema,
) -> Result<Vec<Option<(Tso, i64)>>> {
    let sources: Vec<_> = parts.iter().map(|part| part.segment.rows()).try_collect()?;
    let identity = |at: RowRef| {
        let (part, rows) = (at.of(parts), at.of(&sources));
        let identity = (part.span.tso_of(rows, at.row), rows.lsn(at.row));
        part.is_live(at.row).then_some(identity)
    };
    let keys = run.keys(schema.keys())?;
    let mut probe = KeyProbe::new(parts, schema)?;
    let mut identities = Vec::with_capacity(run.len() as usize);
    for rows in &(0..run.len()).chunks(PROBE_ROWS) {
        let wanted: Vec<_> = rows.map(|row| (&*keys, row)).collect();
        let found = probe.find(&wanted).into_iter();
        identities.extend(found.map(|at| at.and_then(identity)));
    }
    sources.iter().try_for_each(|rows| rows.check_intact())?;
    Ok(identities)
}

//! Testing a staged write against a tablet's rows, before the write is committed.

use std::sync::Arc;

use freshet_api::backend::{Action, Check, Condition, REMOVED_TSO_FIELD, WriteKind};
use freshet_types::schema::{KeyModel, TableSchema};
use freshet_types::{Result, Tso};
use itertools::Itertools;

use super::merge::{PROBE_ROWS, Probe, find_removed};
use super::{Context, Part, State};
use crate::segment::{RowRef, Rows, read_intact};
use crate::wal::StagedWrite;

/// `state` has reached the check's version, and `earlier` are the writes that the condition names.
pub fn holds(
    state: &State,
    check: &Check,
    write: &StagedWrite,
    earlier: &[Arc<StagedWrite>],
    context: Context,
) -> Result<bool> {
    let schema = &*check.schema;
    let present = state.parts_at(check.version)?;
    let every_run = |test: &dyn Fn(&Rows) -> Result<bool>| {
        let outcomes = write.runs(check.tablet).iter().map(|run| {
            let rows = [run.rows()?];
            read_intact(&rows, || test(&rows[0]))
        });
        outcomes.process_results(|mut outcomes| outcomes.all(|holds| holds))
    };
    match check.condition {
        Condition::UnchangedSince(_) if write.kind == WriteKind::Removal => every_run(&|run| {
            let found = find_removed(&present, run, schema, Tso::MAX)?;
            let tsos = run.numbers(REMOVED_TSO_FIELD);
            let mut rows = tsos.iter().zip(found);
            Ok(rows.all(|(tso, found)| Tso(*tso) == Tso::MAX || found.is_some()))
        }),
        // An insert into a Duplicate Key table depends on no row.
        _ if schema.model == KeyModel::Duplicate => Ok(true),
        Condition::UnchangedSince(since) => {
            let past = state.parts_at(since)?;
            every_run(&|run| {
                Ok(identities(&past, run, schema)? == identities(&present, run, schema)?)
            })
        }
        Condition::KeysLive { .. } => {
            let parts = state.overlay(check.version, check.tablet, schema, earlier, context)?;
            every_run(&|run| {
                let mut rows = (0..).zip(identities(&parts, run, schema)?);
                Ok(rows.all(|(row, live)| live.is_some() || run.action(row) != Action::Put))
            })
        }
    }
}

/// The TSO and LSN of the live row with each of a run's keys.
fn identities(parts: &[Part], run: &Rows, schema: &TableSchema) -> Result<Vec<Option<(Tso, i64)>>> {
    let sources: Vec<_> = parts.iter().map(|part| part.segment.rows()).try_collect()?;
    let identity = |at: RowRef| {
        let (part, rows) = (at.of(parts), at.of(&sources));
        let identity = (part.span.tso_of(rows, at.row), rows.lsn(at.row));
        part.is_live(at.row).then_some(identity)
    };
    let keys = run.keys(schema.keys())?;
    let mut probe = Probe::new(parts, schema)?;
    let mut identities = Vec::with_capacity(run.len() as usize);
    for rows in &(0..run.len()).chunks(PROBE_ROWS) {
        let wanted: Vec<_> = rows.map(|row| (&*keys, row)).collect();
        let found = probe.find(&wanted).into_iter();
        identities.extend(found.map(|at| at.and_then(identity)));
    }
    sources.iter().try_for_each(|rows| rows.check_intact())?;
    Ok(identities)
}

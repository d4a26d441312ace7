//! Decides what a commit's rows do to each key of a Unique Key table: upserts, partial updates,
//! deletes and the sequence column.

use std::slice;
use std::sync::Arc;

use freshet_api::backend::{RecordOp, RowAction};
use freshet_types::schema::BinlogRecording;
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result};
use roaring::RoaringBitmap;

use super::output::{KeyOutcome, KeyStatus, MergeOutput};
use super::{KeyProbe, MergeInputs, PROBE_ROWS, ReplacedRows, ResolvedCommit, keys_of};
use crate::segment::{KeyColumns, RowRef};
use crate::tablet::DataPart;

/// Sends the outcome of each changed key to `output`, and returns the rows that were replaced.
pub(super) fn upsert(
    parts: &[DataPart],
    inputs: &MergeInputs,
    commit: &ResolvedCommit,
    output: &mut MergeOutput,
) -> Result<ReplacedRows> {
    let schema = commit.schema;
    let has_expired = |at: RowRef, own_tso| {
        let rows = at.of(&inputs.rows);
        at.of(parts).span.tso_of(rows, at.row) <= commit.tombstones_expired_for(own_tso)
    };
    let mut key = KeyMerger::new(inputs, schema)?;
    let mut probe = KeyProbe::new(parts, schema)?;
    let mut replaced = ReplacedRows {
        by_part: vec![RoaringBitmap::new(); parts.len()],
        by_commit: Vec::new(),
    };
    let mut staged = inputs.staged_by_key().peekable();
    let (mut rows, mut ends, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
    while staged.peek().is_some() {
        rows.clear();
        ends.clear();
        wanted.clear();
        while wanted.len() < PROBE_ROWS
            && let Some(first) = staged.next()
        {
            wanted.push((&**first.of(&inputs.keys), first.row));
            rows.push(first);
            while let Some(row) = staged.next_if(|row| row.compare(first, &inputs.keys).is_eq()) {
                rows.push(row);
            }
            ends.push(rows.len());
        }

        let mut start = 0;
        let found = probe.find(&wanted);
        // These are read in a loop of their own, so that their waits for memory overlap.
        let text_bytes = Vec::from_iter(found.iter().map(|stored| {
            let kept =
                stored.filter(|_| commit.recording == BinlogRecording::RecordsAndBeforeImages);
            kept.map_or(0, |at| at.of(&inputs.rows).text_bytes(at.row))
        }));
        for (&end, stored, text_bytes) in itertools::izip!(&ends, found, text_bytes) {
            let before = stored.filter(|at| !at.of(parts).tombstones.contains(at.row));
            let own_tso = rows[start].of(&inputs.rows).own_tso(rows[start].row);
            let standing = before.or_else(|| stored.filter(|at| !has_expired(*at, own_tso)));
            if key.decide(standing, before.is_some(), &rows[start..end]) {
                match (stored, own_tso) {
                    (Some(at), Some(tso)) => replaced.by_commit.push((tso, at)),
                    (Some(at), None) => drop(replaced.by_part[at.source as usize].insert(at.row)),
                    (None, _) => {}
                }
                output.push(&key.outcome(before, text_bytes))?;
            }
            start = end;
        }
    }
    Ok(replaced)
}

/// The state of one key while the commit's writes are applied to it. It is reused from key to key.
struct KeyMerger<'a> {
    inputs: &'a MergeInputs<'a>,
    /// The sequence column, and its values in each input.
    sequence: Option<(ColumnId, Vec<Arc<KeyColumns>>)>,
    status: KeyStatus,
    /// A whole row, followed by the partial updates of it.
    layers: Vec<RowRef>,
}

impl<'a> KeyMerger<'a> {
    fn new(inputs: &'a MergeInputs, schema: &TableSchema) -> Result<Self> {
        let mut sequence = None;
        if let Some(column) = schema.sequence.and_then(|id| schema.column(id)) {
            sequence = Some((column.id, keys_of(&inputs.rows, slice::from_ref(column))?));
        }
        Ok(Self {
            inputs,
            sequence,
            status: KeyStatus::Absent,
            layers: Vec::new(),
        })
    }

    /// Applies the key's staged rows to its stored row. Returns whether any of them took effect.
    fn decide(&mut self, stored: Option<RowRef>, is_live: bool, staged: &[RowRef]) -> bool {
        self.status = match stored {
            None => KeyStatus::Absent,
            Some(_) if is_live => KeyStatus::Live,
            Some(_) => KeyStatus::Tombstone,
        };
        self.layers.clear();
        self.layers.extend(stored);
        let inputs = self.inputs;
        let write_of = |row: &RowRef| inputs.run(*row).map(|run| run.write);
        let mut took_effect = false;
        for rows in staged.chunk_by(|left, right| write_of(left) == write_of(right)) {
            if let Some(winner) = self.winner(rows) {
                self.take(winner);
                took_effect = true;
            }
        }
        took_effect
    }

    /// Picks the row that counts among one write's rows for the key: the last one that does not
    /// lose on the sequence column.
    fn winner(&self, rows: &[RowRef]) -> Option<RowRef> {
        let Some((column, values)) = &self.sequence else {
            return rows.last().copied();
        };
        let has_value = self.status != KeyStatus::Absent;
        let mut highest = has_value.then(|| self.inputs.layer_with(&self.layers, *column));
        let mut winner = None;
        for &row in rows {
            if self.action(row) == RowAction::Delete {
                highest = None;
            } else if self.inputs.gives(row, *column) {
                if highest.is_some_and(|highest| row.compare(highest, values).is_lt()) {
                    continue;
                }
                highest = Some(row);
            }
            winner = Some(row);
        }
        winner
    }

    fn take(&mut self, row: RowRef) {
        let (status, keeps_values) = match (self.action(row), &self.sequence) {
            (RowAction::Put, _) => {
                let is_partial = self.inputs.given(row).is_some();
                (
                    KeyStatus::Live,
                    is_partial && self.status == KeyStatus::Live,
                )
            }
            (RowAction::DeleteSign, Some((column, _))) => {
                let omits_sequence = !self.inputs.gives(row, *column);
                let keeps_sequence = omits_sequence && self.status != KeyStatus::Absent;
                (KeyStatus::Tombstone, keeps_sequence)
            }
            (RowAction::DeleteSign | RowAction::Delete, _) => (KeyStatus::Absent, false),
        };
        if !keeps_values {
            self.layers.clear();
        }
        self.layers.push(row);
        self.status = status;
    }

    fn action(&self, row: RowRef) -> RowAction {
        row.of(&self.inputs.rows).action(row.row)
    }

    fn outcome(&self, before: Option<RowRef>, before_text_bytes: usize) -> KeyOutcome<'_> {
        let op = match (before.is_some(), self.status == KeyStatus::Live) {
            (false, true) => Some(RecordOp::Append),
            (true, true) => Some(RecordOp::Update),
            (true, false) => Some(RecordOp::Delete),
            (false, false) => None,
        };
        KeyOutcome {
            layers: &self.layers,
            status: self.status,
            op,
            before,
            before_text_bytes,
        }
    }
}

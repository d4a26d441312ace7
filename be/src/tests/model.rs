//! A simple model of what a tablet should hold. It works row by row, and keeps a full copy of every
//! version.

use std::collections::{BTreeMap, BTreeSet};

use freshet_api::backend::{
    ChangeMode, ChangeOp, RecordOp, RowAction, ScanColumn, ScanSource, WriteHeader, WriteKind,
};
use freshet_types::schema::{BinlogRecording, Column, KeyModel, TableSchema};
use freshet_types::{ColumnId, Tso, TsoRange};

use super::harness::RowCells;

#[derive(Clone, Debug, Default)]
pub struct ModelRow {
    pub key: RowCells,
    pub values: BTreeMap<ColumnId, Option<i64>>,
    pub tso: Tso,
    pub lsn: i64,
}

impl ModelRow {
    pub fn get(&self, column: &Column) -> Option<i64> {
        let backfill = column.backfill.as_ref().map(|text| text.parse().unwrap());
        self.values.get(&column.id).copied().unwrap_or(backfill)
    }

    fn key_only(&self, schema: &TableSchema) -> Self {
        let mut row = self.clone();
        let nulls = schema.values().iter().map(|column| (column.id, None));
        row.values.extend(nulls);
        row
    }

    fn stamped(&self, like: &Self) -> Self {
        let (tso, lsn) = (like.tso, like.lsn);
        Self {
            tso,
            lsn,
            ..self.clone()
        }
    }
}

/// One tablet's fragment of a write.
#[derive(Clone)]
pub struct ModelFragment {
    pub write: WriteHeader,
    pub rows: Vec<RowCells>,
}

impl ModelFragment {
    pub fn key(&self, cells: &RowCells) -> RowCells {
        cells[..self.write.schema.key_count].to_vec()
    }

    pub fn action(cells: &RowCells) -> RowAction {
        [RowAction::Put, RowAction::DeleteSign, RowAction::Delete]
            [cells[cells.len() - 2].unwrap() as usize]
    }

    /// Returns the TSO and LSN that a row of a removal names.
    pub fn removed(&self, cells: &RowCells) -> (Tso, i64) {
        let named = &cells[self.write.schema.key_count..];
        (Tso(named[0].unwrap()), named[1].unwrap())
    }
}

#[derive(Clone, Default)]
pub struct ModelContents {
    pub live: Vec<ModelRow>,
    /// The sequence value that a delete sign left for each key, and its TSO.
    tombstones: BTreeMap<RowCells, (Option<i64>, Tso)>,
    /// The rows that the last commit removed, each with the TSO and LSN of its removal.
    removed: Vec<ModelRow>,
}

impl ModelContents {
    pub fn find(&self, key: &RowCells) -> Option<&ModelRow> {
        self.live.iter().find(|row| row.key == *key)
    }

    /// Applies the fragments, and returns the rows that took effect, in order.
    pub fn write(
        &mut self,
        fragments: &[ModelFragment],
        schema: &TableSchema,
        tso: Tso,
    ) -> Vec<ModelRow> {
        let mut effective = Vec::new();
        self.removed.clear();
        for fragment in fragments {
            let at_start = self.clone();
            for cells in &fragment.rows {
                if fragment.write.kind == WriteKind::Removal {
                    let (removed_tso, lsn) = fragment.removed(cells);
                    let identity = (removed_tso.min(tso), lsn);
                    let named = self
                        .live
                        .extract_if(.., |row| (row.tso, row.lsn) == identity);
                    let lsn = cells[cells.len() - 1].unwrap();
                    self.removed
                        .extend(named.map(|row| ModelRow { tso, lsn, ..row }));
                    continue;
                }
                let ids = fragment.write.schema.columns.iter().map(|column| column.id);
                let row = ModelRow {
                    key: fragment.key(cells),
                    values: ids.zip(cells.iter().copied()).collect(),
                    tso,
                    lsn: cells[cells.len() - 1].unwrap(),
                };
                let (action, kind) = (ModelFragment::action(cells), &fragment.write.kind);
                if schema.model == KeyModel::Duplicate {
                    self.live.push(row.clone());
                } else if !self.upsert(row.clone(), action, kind, &at_start, schema) {
                    continue;
                }
                effective.push(row);
            }
        }
        effective
    }

    fn sequence(&self, key: &RowCells, column: &Column) -> Option<Option<i64>> {
        let live = self.find(key).map(|row| row.get(column));
        live.or(self.tombstones.get(key).map(|(value, _)| *value))
    }

    fn upsert(
        &mut self,
        mut row: ModelRow,
        action: RowAction,
        kind: &WriteKind,
        at_start: &Self,
        schema: &TableSchema,
    ) -> bool {
        let omits = |id| matches!(kind, WriteKind::Partial { given } if !given.contains(&id));
        let sequence = schema.sequence.and_then(|id| schema.column(id));
        if let Some(column) = sequence
            && action != RowAction::Delete
            && !omits(column.id)
            && Some(row.get(column)) < self.sequence(&row.key, column)
        {
            return false;
        }
        self.live.retain(|live| live.key != row.key);
        self.tombstones.remove(&row.key);
        if action == RowAction::Put {
            if let Some(stored) = at_start.find(&row.key) {
                let kept = schema.values().iter().filter(|column| omits(column.id));
                let kept = kept.map(|column| (column.id, stored.get(column)));
                row.values.extend(kept);
            }
            self.live.push(row);
        } else if let (RowAction::DeleteSign, Some(column)) = (action, sequence) {
            let stored = at_start.sequence(&row.key, column);
            let value = stored.filter(|_| omits(column.id));
            let value = value.unwrap_or(row.get(column));
            self.tombstones.insert(row.key, (value, row.tso));
        }
        true
    }
}

struct ModelRecord {
    op: RecordOp,
    /// For a delete, only the key, TSO and LSN mean anything.
    row: ModelRow,
    before: Option<ModelRow>,
}

/// A row of a scan: its values, op and before-image.
type ModelOutput = (ModelRow, i8, Option<ModelRow>);

#[derive(Default)]
pub struct TabletModel {
    pub versions: BTreeMap<Tso, ModelContents>,
    records: Vec<ModelRecord>,
    /// The last version that has no records, or whose records were purged.
    pub earliest: Tso,
}

impl TabletModel {
    pub fn version_at(&self, tso: Tso) -> Tso {
        let last = self.versions.range(..=tso).next_back();
        last.map_or(Tso::ZERO, |(version, _)| *version)
    }

    pub fn at(&self, tso: Tso) -> ModelContents {
        let contents = self.versions.get(&self.version_at(tso));
        contents.cloned().unwrap_or_default()
    }

    pub fn overlaid(
        &self,
        version: Tso,
        staged: &[ModelFragment],
        schema: &TableSchema,
    ) -> ModelContents {
        let mut contents = self.at(version);
        contents.write(staged, schema, Tso::MAX);
        contents
    }

    pub fn commit(
        &mut self,
        tso: Tso,
        fragments: &[ModelFragment],
        schema: &TableSchema,
        expired: Option<Tso>,
    ) {
        let (old, mut new) = (self.at(tso), self.at(tso));
        new.tombstones
            .retain(|_, (_, written)| Some(*written) > expired);
        let effective = new.write(fragments, schema, tso);
        if schema.recording == BinlogRecording::Off {
            self.earliest = tso;
        } else if schema.model == KeyModel::Duplicate {
            let (op, before) = (RecordOp::Append, || None);
            self.records
                .extend(effective.into_iter().map(|row| ModelRecord {
                    op,
                    row,
                    before: before(),
                }));
            self.records
                .extend(new.removed.iter().map(|row| ModelRecord {
                    op: RecordOp::Delete,
                    row: row.clone(),
                    before: Some(row.clone()),
                }));
        } else {
            let last: BTreeMap<_, _> = effective.iter().map(|row| (&row.key, row)).collect();
            for (key, written) in last {
                let (op, row) = match (old.find(key), new.find(key)) {
                    (None, None) => continue,
                    (None, Some(row)) => (RecordOp::Append, row),
                    (Some(_), Some(row)) => (RecordOp::Update, row),
                    (Some(_), None) => (RecordOp::Delete, written),
                };
                let keeps_before = schema.recording == BinlogRecording::RecordsAndBeforeImages;
                let (row, before) = (row.clone(), old.find(key).filter(|_| keeps_before).cloned());
                self.records.push(ModelRecord { op, row, before });
            }
        }
        self.versions.insert(tso, new);
    }

    pub fn scan(
        &self,
        version: Tso,
        source: &ScanSource,
        staged: &[ModelFragment],
        schema: &TableSchema,
        columns: &[ScanColumn],
    ) -> Vec<RowCells> {
        let plain = |rows: Vec<ModelRow>| rows.into_iter().map(|row| (row, 0, None)).collect();
        let is_unique = schema.model == KeyModel::Unique;
        let outputs: Vec<ModelOutput> = match *source {
            ScanSource::Rows { .. } => plain(self.overlaid(version, staged, schema).live),
            ScanSource::RowsAt(tso) => plain(self.at(tso.min(version)).live),
            ScanSource::Changes(tso_range, ChangeMode::MinDelta) if is_unique => {
                self.net_changes(tso_range, version, schema)
            }
            ScanSource::Records(tso_range)
            | ScanSource::Changes(tso_range, _)
            | ScanSource::Deletes(tso_range) => {
                let records = self.records_in(tso_range, version);
                let outputs = records.flat_map(|record| record.outputs(source, schema));
                outputs.collect()
            }
        };
        let cells = outputs.iter().map(|(row, op, before)| {
            let cells = columns.iter().map(|column| match *column {
                ScanColumn::Value(id) => row.get(schema.column(id).unwrap()),
                ScanColumn::Before(id) => before.as_ref()?.get(schema.column(id).unwrap()),
                ScanColumn::Op => Some(i64::from(*op)),
                ScanColumn::Tso => Some(row.tso.0),
                ScanColumn::Lsn => Some(row.lsn),
            });
            cells.collect()
        });
        itertools::sorted(cells).collect()
    }

    fn records_in(&self, tso_range: TsoRange, version: Tso) -> impl Iterator<Item = &ModelRecord> {
        let tsos = tso_range.after.next()..=tso_range.through.min(version);
        let records = self.records.iter();
        records.filter(move |record| tsos.contains(&record.row.tso))
    }

    /// Compares the table at the two ends of the range. The records only supply the TSOs and LSNs.
    fn net_changes(
        &self,
        tso_range: TsoRange,
        version: Tso,
        schema: &TableSchema,
    ) -> Vec<ModelOutput> {
        let (start, end) = (
            self.at(tso_range.after),
            self.at(tso_range.through.min(version)),
        );
        let rows = || {
            self.records_in(tso_range, version)
                .map(|record| &record.row)
        };
        let mut outputs = Vec::new();
        let mut push = |row, op: ChangeOp| outputs.push((row, op as i8, None));
        for key in rows().map(|row| &row.key).collect::<BTreeSet<_>>() {
            let history: Vec<_> = rows().filter(|row| row.key == *key).collect();
            let (first, last) = (history[0], history[history.len() - 1]);
            match (start.find(key), end.find(key)) {
                (None, Some(new)) => push(new.stamped(last), ChangeOp::Append),
                (Some(old), None) => push(old.stamped(last), ChangeOp::Delete),
                (Some(old), Some(new)) if schema.visible().any(|c| old.get(c) != new.get(c)) => {
                    push(old.stamped(first), ChangeOp::UpdateBefore);
                    push(new.stamped(last), ChangeOp::UpdateAfter);
                }
                _ => {}
            }
        }
        outputs
    }
}

impl ModelRecord {
    fn outputs(&self, source: &ScanSource, schema: &TableSchema) -> Vec<ModelOutput> {
        let new = self.row.clone();
        let old = self.before.as_ref().map(|before| before.stamped(&new));
        let old = old.unwrap_or_else(|| new.key_only(schema));
        let change = |row, op: ChangeOp| (row, op as i8, None);
        match (source, self.op) {
            (ScanSource::Records(_), op @ RecordOp::Delete) => {
                vec![(old, op as i8, self.before.clone())]
            }
            (ScanSource::Records(_), op) => vec![(new, op as i8, self.before.clone())],
            (ScanSource::Deletes(_), RecordOp::Append | RecordOp::Update) => Vec::new(),
            (_, RecordOp::Append) => vec![change(new, ChangeOp::Append)],
            (ScanSource::Changes(_, ChangeMode::AppendOnly | ChangeMode::MinDelta), _) => {
                Vec::new()
            }
            (_, RecordOp::Delete) => vec![change(old, ChangeOp::Delete)],
            (_, RecordOp::Update) => vec![
                change(old, ChangeOp::UpdateBefore),
                change(new, ChangeOp::UpdateAfter),
            ],
        }
    }
}

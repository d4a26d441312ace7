//! Finds stored rows by searching the sorted parts, so that a tablet needs no separate key index.

use std::sync::Arc;

use freshet_api::backend::{REMOVED_LSN_FIELD, REMOVED_TSO_FIELD};
use freshet_types::schema::TableSchema;
use freshet_types::{Result, Tso};

use crate::segment::{KeyColumns, RowRef, SegmentRows};
use crate::tablet::DataPart;

/// How many keys to look up at a time.
pub const PROBE_ROWS: usize = 4096;

/// Looks up keys in a Unique Key tablet, in ascending order. The search of each part goes on from
/// where the previous key left it.
pub struct KeyProbe<'a> {
    cursors: Vec<PartCursor<'a>>,
}

struct PartCursor<'a> {
    part: &'a DataPart,
    keys: Arc<KeyColumns>,
    /// The rows before this position are at or below the last key that was sought.
    position: u32,
}

impl<'a> KeyProbe<'a> {
    pub fn new(parts: &'a [DataPart], schema: &TableSchema) -> Result<Self> {
        let cursors = parts.iter().map(|part| {
            Ok(PartCursor {
                part,
                keys: part.segment.rows()?.keys(schema.keys())?,
                position: 0,
            })
        });
        let cursors = cursors.collect::<Result<_>>()?;
        Ok(Self { cursors })
    }

    /// Returns each key's live row or tombstone. Keys must not decrease, within a call or between
    /// calls.
    pub fn find(&mut self, wanted: &[(&KeyColumns, u32)]) -> Vec<Option<RowRef>> {
        let mut found = vec![None; wanted.len()];
        let mut missing: Vec<usize> = (0..wanted.len()).collect();
        for (source, cursor) in self.cursors.iter_mut().enumerate().rev() {
            let last_row = cursor.part.segment.row_count() - 1;
            let compare = |key: usize, row| wanted[key].0.compare(wanted[key].1, &cursor.keys, row);
            let start = missing.partition_point(|key| compare(*key, 0).is_lt());
            let end = missing.partition_point(|key| compare(*key, last_row).is_le());
            let sought = Vec::from_iter(missing[start..end].iter().map(|key| wanted[*key]));
            for (&key, after) in missing[start..end].iter().zip(cursor.pass(&sought)) {
                let row = cursor.live_row(wanted[key], after);
                found[key] = row.map(|row| RowRef::new(source, row));
            }
            if start < end {
                missing.retain(|key| found[*key].is_none());
            }
            if missing.is_empty() {
                break;
            }
        }
        found
    }
}

impl PartCursor<'_> {
    /// Advances past the keys, and returns the first row above each of them.
    fn pass(&mut self, sought: &[(&KeyColumns, u32)]) -> Vec<u32> {
        let rest = self.position..self.part.segment.row_count();
        let places = self.keys.first_above(rest, sought);
        self.position = *places.last().unwrap_or(&self.position);
        places
    }

    fn live_row(&self, (keys, key): (&KeyColumns, u32), after: u32) -> Option<u32> {
        let compare = |row| self.keys.compare(row, keys, key);
        // Search from the newest row, since a key's older rows are the deleted ones.
        let earlier = (0..after).rev();
        let mut equal = earlier.take_while(|row| compare(*row).is_eq());
        equal.find(|row| !self.part.deleted.contains(*row))
    }
}

/// For each row of a removal, finds the stored row that it names, if that is live. Rows that the
/// removal's own transaction inserted are sought under `own_tso`.
pub fn find_removed(
    parts: &[DataPart],
    removal: &SegmentRows,
    schema: &TableSchema,
    own_tso: Tso,
) -> Result<Vec<Option<RowRef>>> {
    let keys = removal.keys(schema.keys())?;
    let lsns = removal.numbers(REMOVED_LSN_FIELD);
    let named = removal.numbers(REMOVED_TSO_FIELD);
    let tsos = named.iter().map(|tso| match Tso(*tso) {
        Tso::MAX => own_tso,
        committed => committed,
    });
    let mut by_tso: Vec<(Tso, u32)> = tsos.zip(0..).collect();
    by_tso.sort_unstable();

    let mut found = vec![None; by_tso.len()];
    for (source, part) in parts.iter().enumerate() {
        let start = by_tso.partition_point(|(tso, _)| *tso < part.span.first);
        let end = by_tso.partition_point(|(tso, _)| *tso <= part.span.last);
        if start == end {
            continue;
        }
        let rows = part.segment.rows()?;
        let stored_keys = rows.keys(schema.keys())?;
        for &(tso, wanted) in &by_tso[start..end] {
            let identity = (tso, lsns[wanted as usize]);
            let compare = |row| {
                let by_age = || (part.span.tso_of(&rows, row), rows.lsn(row)).cmp(&identity);
                stored_keys.compare(row, &keys, wanted).then_with(by_age)
            };
            let row = KeyColumns::seek(0..rows.len(), |row| compare(row).is_lt());
            if row < rows.len() && compare(row).is_eq() && part.is_live(row) {
                found[wanted as usize] = Some(RowRef::new(source, row));
            }
        }
        rows.check_intact()?;
    }
    removal.check_intact()?;
    Ok(found)
}

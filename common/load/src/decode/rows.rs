//! Turns the decoded fields of a piece into the rows to write. It computes derived columns, applies
//! `where`, and sets aside the rows that have errors.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter;
use freshet_env::time_zone::TimeZone;
use freshet_types::value::{Misfit, TextFormatter, convert};
use freshet_types::{Error, ErrorKind, Result};

use super::ambiguity::Evidence;
use super::cells::Cells;
use super::{BAD_ROWS_MAX, BadRow, Place, Tolerance};
use crate::mapping::Formula;
use crate::{Mapping, Slot};

/// The most bytes that a value takes in an array, not counting its text.
const VALUE_BYTES_MAX: usize = 32;

/// The rows of one piece.
pub struct Batch {
    /// One array for each stored slot.
    pub columns: Vec<ArrayRef>,
    /// Where each row of `columns` starts in the file.
    pub places: Vec<Place>,
    pub unselected_rows: u64,
    pub filtered_rows: u64,
    /// The first few filtered rows, with their causes.
    pub bad_rows: Vec<BadRow>,
    pub evidence: Evidence,
}

/// The first error of each row. An error in a slot that a delete does not need counts only if the
/// row turns out not to be a delete.
#[derive(Default)]
pub struct Faults {
    certain: BTreeMap<usize, Fault>,
    unless_deleted: BTreeMap<usize, Fault>,
}

type Fault = (Option<usize>, String);

impl Faults {
    pub fn blame_row(&mut self, row: usize, cause: String) {
        self.certain.entry(row).or_insert((None, cause));
    }

    pub fn blame_slot(
        &mut self,
        row: usize,
        index: usize,
        slot: &Slot,
        cause: impl FnOnce() -> String,
    ) {
        let faults = match slot.matters_to_deletes || slot.is_read {
            true => &mut self.certain,
            false => &mut self.unless_deleted,
        };
        faults.entry(row).or_insert_with(|| (Some(index), cause()));
    }

    /// Returns one error for each row that has any, given which rows are deletes.
    fn settle(mut self, deletes: impl Fn(usize) -> bool) -> BTreeMap<usize, Fault> {
        for (row, fault) in self.unless_deleted {
            let is_first = self.certain.get(&row).is_none_or(|other| fault.0 < other.0);
            if is_first && !deletes(row) {
                self.certain.insert(row, fault);
            }
        }
        self.certain
    }
}

/// A derived value whose conversion would be lossy. That is an error only if `where` selects its
/// row.
struct Guess {
    row: usize,
    slot: usize,
    cause: Error,
}

pub struct Mapper {
    pub mapping: Mapping,
    pub tolerance: Tolerance,
    pub time_zone: TimeZone,
    derived: Vec<Formula>,
    filter: Option<Formula>,
    /// Whether fields have positions in a line, which error messages can then give.
    is_positional: bool,
}

impl Mapper {
    pub fn new(mapping: Mapping, tolerance: Tolerance, is_positional: bool) -> Result<Self> {
        let slots = mapping.slots.iter().enumerate();
        let derived = slots
            .filter_map(|(index, slot)| Some(mapping.compile(slot.expression.as_ref()?, index)));
        let compile = |filter| mapping.compile(filter, mapping.slots.len());
        Ok(Self {
            derived: derived.collect::<Result<_>>()?,
            filter: mapping.filter.as_ref().map(compile).transpose()?,
            time_zone: mapping.time_zone.parse()?,
            mapping,
            tolerance,
            is_positional,
        })
    }

    /// Estimates the most bytes that a row's slots take, not counting text from the file.
    pub fn row_bytes(&self) -> usize {
        let bytes = |slot: &Slot| VALUE_BYTES_MAX + slot.default.as_ref().map_or(0, String::len);
        self.mapping.slots.iter().map(bytes).sum()
    }

    /// Converts values of any type to a slot's type. If any fails, they are converted one by one to
    /// find the bad rows.
    pub fn fit(&self, values: &ArrayRef, index: usize, cells: &mut Cells) -> Result<ArrayRef> {
        if let Ok(converted) = convert(values, &self.mapping.slots[index].column) {
            return Ok(converted);
        }
        cells.open(index, values.len());
        self.push_each(values, 0, index, cells)?;
        Ok(cells.close(index, values.len()))
    }

    pub fn finish(
        &self,
        mut values: Vec<ArrayRef>,
        mut cells: Cells,
        places: &[Place],
    ) -> Result<Batch> {
        let rows = places.len();
        let mut guesses = Vec::new();
        for formula in &self.derived {
            let (inputs, index) = (formula.inputs(&values, rows)?, values.len());
            values.push(self.derive(formula, &inputs, index, &mut cells, &mut guesses)?);
        }
        let (mut kept, failures) = match &self.filter {
            Some(filter) => select(filter, &filter.inputs(&values, rows)?),
            None => (vec![true; rows], BTreeMap::new()),
        };
        for Guess { row, slot, cause } in guesses {
            if kept[row] || failures.contains_key(&row) {
                cells.blame_misfit(row, slot, || self.in_column(&cause, slot));
            }
        }
        let mut faults = cells.faults;
        for (row, cause) in failures {
            faults.blame_row(row, format!("{cause}, in `where`"));
        }
        let signs = self
            .mapping
            .delete_sign
            .map(|slot| values[slot].as_boolean());
        let deletes = |row| signs.is_some_and(|signs| signs.is_valid(row) && signs.value(row));
        let mut faults = faults.settle(deletes);
        for (index, slot) in self.mapping.slots.iter().enumerate() {
            if !slot.is_stored || slot.column.nullable || values[index].null_count() == 0 {
                continue;
            }
            let matters = |row: &usize| kept[*row] && (slot.matters_to_deletes || !deletes(*row));
            let cause = || {
                (
                    Some(index),
                    Misfit::NullValue.error(&slot.column, "").message,
                )
            };
            for row in (0..rows).filter(|row| values[index].is_null(*row) && matters(row)) {
                faults.entry(row).or_insert_with(cause);
            }
        }
        faults.keys().for_each(|row| kept[*row] = false);

        let stored = self.mapping.slots.iter().zip(values);
        let stored = stored.filter_map(|(slot, values)| slot.is_stored.then_some(values));
        let (mut columns, mut kept_places): (Vec<_>, _) = (stored.collect(), places.to_vec());
        if kept.contains(&false) {
            let marked = places.iter().zip(&kept);
            kept_places = marked
                .filter_map(|(place, kept)| kept.then_some(*place))
                .collect();
            let kept = BooleanArray::from(kept);
            let filtered = columns.iter().map(|column| filter(column, &kept));
            columns = filtered.collect::<Result<_, _>>()?;
        }
        let positions = if self.is_positional {
            self.mapping.fields().len()
        } else {
            0
        };
        let bad_row = |(row, (slot, cause)): (usize, Fault)| BadRow {
            place: places[row],
            field: slot.filter(|slot| *slot < positions).map(|slot| slot + 1),
            cause,
        };
        Ok(Batch {
            columns,
            unselected_rows: (rows - kept_places.len() - faults.len()) as u64,
            places: kept_places,
            filtered_rows: faults.len() as u64,
            bad_rows: faults.into_iter().take(BAD_ROWS_MAX).map(bad_row).collect(),
            evidence: Evidence::default(),
        })
    }

    fn derive(
        &self,
        formula: &Formula,
        inputs: &RecordBatch,
        index: usize,
        cells: &mut Cells,
        guesses: &mut Vec<Guess>,
    ) -> Result<ArrayRef> {
        if let Ok(values) = formula.evaluate(inputs) {
            return self.fit(&values, index, cells);
        }
        // The error does not say which row caused it, so evaluate the rows one by one.
        let rows = inputs.num_rows();
        cells.open(index, rows);
        for row in 0..rows {
            match formula.evaluate(&inputs.slice(row, 1)) {
                Ok(value) => self.push_each(&value, row, index, cells)?,
                Err(cause)
                    if matches!(cause.kind, ErrorKind::Truncated | ErrorKind::DivisionByZero) =>
                {
                    cells.push_null(index);
                    guesses.push(Guess {
                        row,
                        slot: index,
                        cause,
                    });
                }
                Err(cause) => cells.push_misfit(row, index, || self.in_column(&cause, index)),
            }
        }
        Ok(cells.close(index, rows))
    }

    fn in_column(&self, cause: &Error, slot: usize) -> String {
        let name = &self.mapping.slots[slot].column.name;
        format!("{cause}, for column '{name}'")
    }

    fn push_each(
        &self,
        values: &ArrayRef,
        first_row: usize,
        index: usize,
        cells: &mut Cells,
    ) -> Result<()> {
        let name = &self.mapping.slots[index].column.name;
        let formatter = TextFormatter::new(values, None)
            .map_err(|cause| Error::new(cause.kind, format!("{cause}, for column '{name}'")))?;
        let (nulls, mut text) = (values.logical_nulls(), String::new());
        for row in 0..values.len() {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                cells.push_null(index);
                continue;
            }
            text.clear();
            formatter.write(row, &mut text);
            cells.push_text(first_row + row, index, &text);
        }
        Ok(())
    }
}

/// Returns whether each row passes the filter, and the error of each row on which the filter fails.
fn select(filter: &Formula, inputs: &RecordBatch) -> (Vec<bool>, BTreeMap<usize, Error>) {
    let truths = |values: ArrayRef| -> Vec<_> {
        let values = values.as_boolean().iter();
        values.map(|value| value == Some(true)).collect()
    };
    let mut failures = BTreeMap::new();
    let kept = filter.evaluate(inputs).map(truths).unwrap_or_else(|_| {
        let one = |row| match filter.evaluate(&inputs.slice(row, 1)) {
            Ok(value) => truths(value)[0],
            Err(cause) => {
                failures.insert(row, cause);
                false
            }
        };
        (0..inputs.num_rows()).map(one).collect()
    });
    (kept, failures)
}

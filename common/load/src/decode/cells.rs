//! Builds an Arrow array for each slot, one value at a time, and records the values that do not
//! convert.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray};
use freshet_types::Result;
use freshet_types::schema::ColumnType;
use freshet_types::value::{ColumnBuilder, Misfit};

use super::rows::{Batch, Faults, Mapper};
use super::{Place, dates, spreadsheet};

/// One array builder for each slot. Each `push_` method adds exactly one value to a slot, which is
/// NULL if the value is bad, so all arrays keep the same length.
pub struct Cells<'a> {
    mapper: &'a Mapper,
    /// `None` for a slot that nothing uses, or that is not being built.
    builders: Vec<Option<ColumnBuilder>>,
    pub faults: Faults,
}

impl<'a> Cells<'a> {
    /// Opens a builder for every field of the file.
    pub fn new(mapper: &'a Mapper, rows: usize) -> Self {
        let mut cells = Self::idle(mapper);
        (0..mapper.mapping.fields().len()).for_each(|index| cells.open(index, rows));
        cells
    }

    /// Opens no builders. The caller opens each slot that it needs.
    pub fn idle(mapper: &'a Mapper) -> Self {
        Self {
            mapper,
            builders: mapper.mapping.slots.iter().map(|_| None).collect(),
            faults: Faults::default(),
        }
    }

    pub fn open(&mut self, index: usize, rows: usize) {
        let slot = &self.mapper.mapping.slots[index];
        let builder = || ColumnBuilder::new(slot.column.column_type, rows);
        self.builders[index] = slot.is_used().then(builder);
    }

    pub fn close(&mut self, index: usize, rows: usize) -> ArrayRef {
        match self.builders[index].take() {
            Some(mut builder) => builder.finish(),
            None => Arc::new(NullArray::new(rows)),
        }
    }

    #[inline]
    pub fn push_text(&mut self, row: usize, index: usize, text: &str) {
        if let Some(builder) = &mut self.builders[index]
            && let Err(misfit) = builder.push_text(text)
        {
            self.mend(row, index, text, misfit);
        }
    }

    #[inline]
    pub fn push_null(&mut self, index: usize) {
        if let Some(builder) = &mut self.builders[index] {
            builder.push_null();
        }
    }

    pub fn push_default(&mut self, row: usize, index: usize) {
        match &self.mapper.mapping.slots[index].default {
            Some(text) => self.push_text(row, index, text),
            None => self.push_null(index),
        }
    }

    pub fn push_undecodable(&mut self, row: usize, index: usize) {
        let name = &self.mapper.mapping.slots[index].column.name;
        let cause = || format!("The value for column '{name}' is not UTF-8 text");
        self.push_misfit(row, index, cause);
    }

    /// Rejects an integer that was written from a double and is too large to have kept all its
    /// digits.
    pub fn push_rounded(&mut self, row: usize, index: usize, text: &str) {
        let column = &self.mapper.mapping.slots[index].column;
        let reason =
            "as a floating-point number it has lost digits; write it as an integer or as text";
        self.push_misfit(row, index, || spreadsheet::ambiguous(text, column, reason));
    }

    /// Pushes NULL for a value that cannot be converted. In strict mode, the row gets an error too.
    pub fn push_misfit(&mut self, row: usize, index: usize, cause: impl FnOnce() -> String) {
        self.push_null(index);
        self.blame_misfit(row, index, cause);
    }

    /// Like [`Self::push_invalid`], for a value whose NULL has already been pushed.
    pub fn blame_misfit(&mut self, row: usize, index: usize, cause: impl FnOnce() -> String) {
        let slot = &self.mapper.mapping.slots[index];
        if self.mapper.tolerance.is_strict && slot.is_used() {
            self.faults.blame_slot(row, index, slot, cause);
        }
    }

    /// Rejects a whole row. None of its fields may have been pushed yet.
    pub fn refuse_row(&mut self, row: usize, cause: String) {
        (0..self.builders.len()).for_each(|index| self.push_null(index));
        self.faults.blame_row(row, cause);
    }

    pub fn finish(mut self, places: &[Place]) -> Result<Batch> {
        let (mapper, rows) = (self.mapper, places.len());
        let fields = (0..mapper.mapping.fields().len()).map(|index| self.close(index, rows));
        mapper.finish(fields.collect(), self, places)
    }

    #[cold]
    fn mend(&mut self, row: usize, index: usize, text: &str, misfit: Misfit) {
        let column = &self.mapper.mapping.slots[index].column;
        if misfit == Misfit::BadTime
            && let Some(instant) = dates::instant(text)
        {
            return self.push_text(
                row,
                index,
                &self.mapper.time_zone.local(instant).to_string(),
            );
        }
        let may_cut = !self.mapper.tolerance.is_strict && column.column_type != ColumnType::Json;
        match column.column_type.bytes_max() {
            Some(bytes_max) if may_cut && misfit == Misfit::TooLong => {
                let end = text.floor_char_boundary(bytes_max as usize);
                self.push_text(row, index, &text[..end]);
            }
            _ => self.push_misfit(row, index, || misfit.error(column, text).message),
        }
    }
}

//! Limits the size in bytes of a batch that is being built.

use std::sync::Arc;

use freshet_types::schema::{Column, TableSchema};

use super::{RowRef, SegmentRows};

/// The bytes that a batch may still take. A limit on rows would not be enough, because 8,192 rows
/// of long text would overflow an array's offsets.
#[derive(Clone, Copy)]
pub struct BatchBudget {
    bytes_left: usize,
    /// The most that a row takes besides its stored text.
    row_bytes: usize,
    has_text: bool,
}

impl BatchBudget {
    pub fn new(schema: &TableSchema, bytes: usize) -> Self {
        Self::for_columns(&schema.columns, bytes)
    }

    /// Creates a budget for a batch that has only these columns.
    pub fn for_columns<'a>(columns: impl IntoIterator<Item = &'a Column>, bytes: usize) -> Self {
        let (mut row_bytes, mut has_text) = (0, false);
        for column in columns {
            let width = column.column_type.arrow().primitive_width();
            row_bytes += width.unwrap_or(size_of::<i32>());
            row_bytes += column.backfill.as_ref().map_or(0, String::len);
            has_text |= column.column_type.bytes_max().is_some();
        }
        Self {
            bytes_left: bytes.max(1),
            row_bytes: row_bytes.max(1),
            has_text,
        }
    }

    pub fn divided_by(self, divisor: usize) -> Self {
        let bytes_left = self.bytes_left.div_ceil(divisor);
        Self { bytes_left, ..self }
    }

    pub fn bytes_left(&self) -> usize {
        self.bytes_left
    }

    #[inline]
    pub fn spend(&mut self, row: RowRef, sources: &[Arc<SegmentRows>]) {
        self.spend_text(match self.has_text {
            true => row.of(sources).text_bytes(row.row),
            false => 0,
        });
    }

    /// Spends the bytes of a row that has this much stored text.
    #[inline]
    pub fn spend_text(&mut self, text_bytes: usize) {
        self.bytes_left = self.bytes_left.saturating_sub(self.row_bytes + text_bytes);
    }

    pub fn is_spent(&self) -> bool {
        self.bytes_left == 0
    }

    /// How many rows fit if they have no stored text.
    pub fn rows_max(&self) -> usize {
        self.bytes_left.div_ceil(self.row_bytes)
    }
}

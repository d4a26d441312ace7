//! Building batches from rows that lie in several segments.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_empty_array, new_null_array};
use arrow::compute::interleave;
use freshet_types::Result;
use freshet_types::schema::{Column, TableSchema};

use super::rows::backfill;
use super::{Keys, Rows};

/// A choice of rows, from which any column can be built.
pub struct Gather<'a> {
    /// Only the segments that are picked from. `None` gives NULL.
    sources: Vec<Option<&'a Rows>>,
    picks: Vec<(usize, usize)>,
    is_one_slice: bool,
}

impl<'a> Gather<'a> {
    /// A pick of `None` is a row of NULLs.
    pub fn new(
        all: &'a [Arc<Rows>],
        picks: impl IntoIterator<Item = impl Into<Option<RowRef>>>,
    ) -> Self {
        let mut sources = Vec::new();
        let mut places = vec![None; all.len() + 1];
        let picks = picks.into_iter().map(|pick| {
            let (source, row) = match pick.into() {
                Some(pick) => (pick.source as usize, pick.row as usize),
                None => (all.len(), 0),
            };
            let place = places[source].get_or_insert_with(|| {
                sources.push(all.get(source).map(Arc::as_ref));
                sources.len() - 1
            });
            (*place, row)
        });
        let picks: Vec<_> = picks.collect();
        let is_one_slice = sources.len() == 1 && picks.is_sorted_by(|a, b| a.1 + 1 == b.1);
        Self {
            sources,
            picks,
            is_one_slice,
        }
    }

    pub fn columns(&self, schema: &TableSchema) -> Result<Vec<ArrayRef>> {
        let columns = schema.columns.iter();
        columns.map(|column| self.column(column)).collect()
    }

    /// The picked values, as the table now defines the column.
    pub fn column(&self, column: &Column) -> Result<ArrayRef> {
        let data_type = column.column_type.arrow();
        match self.sources[..] {
            [] => return Ok(new_empty_array(&data_type)),
            [Some(rows)] if self.is_one_slice => {
                let start = self.picks[0].1 as u32;
                return rows.copy(column, start..start + self.picks.len() as u32);
            }
            _ => {}
        }
        let current = self.sources.iter().map(|rows| {
            let stored = (*rows)?.stored(column.id);
            stored.filter(|array| *array.data_type() == data_type)
        });
        let current: Vec<_> = current.collect();
        let arrays = current.iter().map(|array| array.map(Arc::as_ref));
        match arrays.collect::<Option<Vec<&dyn Array>>>() {
            Some(arrays) => Ok(interleave(&arrays, &self.picks)?),
            None => self.converted(column, &current),
        }
    }

    /// Of a source that lacks the `current` column, it casts or decompresses only the picked rows, or
    /// repeats one value.
    fn converted(&self, column: &Column, current: &[Option<&ArrayRef>]) -> Result<ArrayRef> {
        let to_take = self.sources.iter().zip(current).map(|(rows, current)| {
            let is_stored = rows.is_some_and(|rows| rows.has(column.id));
            (is_stored && current.is_none()).then(Vec::new)
        });
        let mut to_take: Vec<_> = to_take.collect();
        let mut picks = self.picks.clone();
        for (source, row) in &mut picks {
            if let Some(rows) = &mut to_take[*source] {
                rows.push(*row as u32);
                *row = rows.len() - 1;
            } else if current[*source].is_none() {
                *row = 0;
            }
        }
        let sources = itertools::izip!(&self.sources, current, to_take);
        let arrays = sources.map(|source| match source {
            (None, ..) => Ok(new_null_array(&column.column_type.arrow(), 1)),
            (_, Some(array), _) => Ok(Arc::clone(array)),
            (Some(source), None, Some(rows)) => source.take(column, rows),
            (_, None, None) => backfill(column, 1),
        });
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let arrays: Vec<_> = arrays.iter().map(Arc::as_ref).collect();
        Ok(interleave(&arrays, &picks)?)
    }
}

/// A row of one of a list of segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef {
    pub source: u32,
    pub row: u32,
}

impl RowRef {
    pub fn new(source: usize, row: u32) -> Self {
        let source = source as u32;
        Self { source, row }
    }

    /// The item of `sources` that this row is in.
    #[inline]
    pub fn of<T>(self, sources: &[T]) -> &T {
        &sources[self.source as usize]
    }

    #[inline]
    pub fn compare(self, other: Self, keys: &[Arc<Keys>]) -> Ordering {
        let (own, others) = (self.of(keys), other.of(keys));
        own.compare(self.row, others, other.row)
    }

    pub fn lsn(self, sources: &[Arc<Rows>]) -> i64 {
        self.of(sources).lsn(self.row)
    }
}

/// The bytes that a batch being gathered may still take. A count of rows is not enough: 8,192
/// rows of long text would overflow an array's offsets.
#[derive(Clone, Copy)]
pub struct Budget {
    bytes_left: usize,
    /// What any row may take besides its stored text.
    row_bytes: usize,
    has_text: bool,
}

impl Budget {
    pub fn new(schema: &TableSchema, bytes: usize) -> Self {
        Self::for_columns(&schema.columns, bytes)
    }

    /// For a batch of only these columns.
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
    pub fn spend(&mut self, row: RowRef, sources: &[Arc<Rows>]) {
        let mut bytes = self.row_bytes;
        if self.has_text {
            bytes += row.of(sources).text_bytes(row.row);
        }
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
    }

    pub fn is_spent(&self) -> bool {
        self.bytes_left == 0
    }

    /// How many rows fit if they have no stored text.
    pub fn rows_max(&self) -> usize {
        self.bytes_left.div_ceil(self.row_bytes)
    }
}

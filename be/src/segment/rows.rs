//! A loaded segment.
//!
//! A stored segment's arrays lie in its mapped file, and turn to zeros if that is cut short. So they
//! are read under [`read_intact`], and whatever outlasts the read is a copy.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::compute::{concat, take};
use arrow::datatypes::{Int8Type, Int64Type};
use freshet_api::backend::{ACTION_FIELD, Action, LSN_FIELD};
use freshet_env::memory::overhead_bytes;
use freshet_types::schema::{Column, ColumnType};
use freshet_types::{ColumnId, Result, Tso};
use parking_lot::Mutex;

use super::columns::{TSO_FIELD, backfill, column_id, position_of, widen};
use super::compressed::Compressed;
use super::integers::Numbers;
use super::{Keys, Zones};
use crate::resources::{Charge, Usage};

type Signature = Vec<(ColumnId, ColumnType)>;
/// Fails if the file that a segment's arrays lie in has been truncated.
type IntactCheck = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// A batch whose first columns are a table's, each named by [`Column::stored_field`]. In a
/// compressed segment, some of the table's columns are not in the batch.
pub struct Rows {
    batch: RecordBatch,
    compressed: Option<Box<Compressed>>,
    ids: Vec<ColumnId>,
    text_offsets: Vec<OffsetBuffer<i32>>,
    actions: ScalarBuffer<i8>,
    lsns: Option<Numbers>,
    tsos: Option<Numbers>,
    /// Kept so that a widened key is cast once, not by every commit.
    keys: Mutex<Vec<(Signature, Arc<Keys>)>>,
    zones: Mutex<Vec<(ColumnId, ColumnType, Arc<Zones>)>>,
    /// Where a stored segment's arrays lie, and the heap that it takes besides.
    stored: Option<(IntactCheck, Mutex<Charge>)>,
}

impl Rows {
    pub fn new(batch: RecordBatch, compressed: Option<Compressed>) -> Self {
        let fields = batch.schema_ref().fields().iter();
        let texts = batch.columns().iter().filter_map(AsArray::as_string_opt);
        let actions = batch.column_by_name(ACTION_FIELD);
        let actions = actions.map(|actions| actions.as_primitive::<Int8Type>().values().clone());
        Self {
            ids: fields.map_while(|field| column_id(field)).collect(),
            compressed: compressed.map(Box::new),
            text_offsets: texts.map(|text| text.offsets().clone()).collect(),
            actions: actions.unwrap_or_default(),
            lsns: batch.column_by_name(LSN_FIELD).map(Numbers::new),
            tsos: batch.column_by_name(TSO_FIELD).map(Numbers::new),
            keys: Mutex::default(),
            zones: Mutex::default(),
            stored: None,
            batch,
        }
    }

    pub fn stored_in(mut self, check: IntactCheck, usage: &Arc<Usage>) -> Self {
        let index_bytes = self.compressed.as_ref().map_or(0, |it| it.heap_bytes());
        let heap_bytes = size_of::<Self>() + 2 * overhead_bytes(&self.batch) + index_bytes;
        self.stored = Some((check, Mutex::new(usage.charge(heap_bytes))));
        self
    }

    /// Fails if any earlier read may have been given zeros.
    pub fn check_intact(&self) -> Result<()> {
        (self.stored.as_ref()).map_or(Ok(()), |(check, _)| check())
    }

    fn charge(&self, bytes: usize) {
        if let Some((_, charge)) = &self.stored {
            charge.lock().add(bytes);
        }
    }

    pub fn batch(&self) -> &RecordBatch {
        &self.batch
    }

    pub fn len(&self) -> u32 {
        self.batch.num_rows() as u32
    }

    /// The column as it was written, unless it is compressed or these rows are older than it.
    pub fn stored(&self, id: ColumnId) -> Option<&ArrayRef> {
        Some(self.batch.column(position_of(id, &self.ids)?))
    }

    /// False if these rows are older than the column.
    pub fn has(&self, id: ColumnId) -> bool {
        self.stored(id).is_some() || self.compressed(id).is_some()
    }

    fn compressed(&self, id: ColumnId) -> Option<(&Compressed, usize)> {
        let compressed = self.compressed.as_deref()?;
        Some((compressed, compressed.position(id)?))
    }

    /// Part of a column, as the table now defines it.
    pub fn slice(&self, column: &Column, rows: Range<u32>) -> Result<ArrayRef> {
        if let Some(stored) = self.stored(column.id) {
            return widen(stored.slice(rows.start as usize, rows.len()), column);
        }
        match self.compressed(column.id) {
            Some((values, position)) => widen(values.read(position, iter::once(rows))?, column),
            None => backfill(column, rows.len()),
        }
    }

    /// The same, but never in the mapped file.
    pub fn copy(&self, column: &Column, rows: Range<u32>) -> Result<ArrayRef> {
        let slice = self.slice(column, rows)?;
        if self.stored.is_none() || !self.lends(column) {
            return Ok(slice);
        }
        // A lone array would come back as it is.
        Ok(concat(&[&slice, &slice.slice(0, 0)])?)
    }

    /// Whether a slice of the column takes no memory of its own.
    fn lends(&self, column: &Column) -> bool {
        let stored = self.stored(column.id);
        stored.is_some_and(|stored| *stored.data_type() == column.column_type.arrow())
    }

    /// Any rows of a column, as the table now defines it.
    pub fn take(&self, column: &Column, rows: Vec<u32>) -> Result<ArrayRef> {
        if let Some(stored) = self.stored(column.id) {
            return widen(take(stored, &UInt32Array::from(rows), None)?, column);
        }
        match self.compressed(column.id) {
            Some((values, position)) => widen(values.take(position, &rows)?, column),
            None => backfill(column, rows.len()),
        }
    }

    /// They are worked out when a filter first needs them, which costs writes nothing.
    pub fn zones(&self, column: &Column) -> Result<Arc<Zones>> {
        let (id, column_type) = (column.id, column.column_type);
        let mut cache = self.zones.lock();
        if let Some((.., zones)) = cache.iter().find(|it| (it.0, it.1) == (id, column_type)) {
            return Ok(Arc::clone(zones));
        }
        let zones = Arc::new(Zones::new(self.len(), |rows| self.slice(column, rows))?);
        self.charge(zones.heap_bytes);
        cache.push((id, column_type, Arc::clone(&zones)));
        Ok(zones)
    }

    /// The given columns, ready to compare.
    pub fn keys(&self, columns: &[Column]) -> Result<Arc<Keys>> {
        let signature = || columns.iter().map(|key| (key.id, key.column_type));
        let mut cache = self.keys.lock();
        let mut cached = cache.iter();
        if let Some((_, keys)) = cached.find(|(known, _)| signature().eq(known.iter().copied())) {
            return Ok(Arc::clone(keys));
        }
        let arrays = columns.iter().map(|key| {
            let array = self.slice(key, 0..self.len())?;
            if !self.lends(key) {
                self.charge(array.get_buffer_memory_size());
            }
            Ok(array)
        });
        let keys = Arc::new(Keys::new(&arrays.collect::<Result<Vec<_>>>()?)?);
        cache.push((signature().collect(), Arc::clone(&keys)));
        Ok(keys)
    }

    /// At least as much as the row has.
    pub fn text_bytes(&self, row: u32) -> usize {
        let compressed = self.compressed.as_ref().map_or(0, |it| it.text_bytes(row));
        let row = row as usize;
        let lengths = self.text_offsets.iter();
        compressed
            + lengths
                .map(|at| (at[row + 1] - at[row]) as usize)
                .sum::<usize>()
    }

    /// How many of these rows, from the first, have no more than `bytes` of text in some columns.
    /// It may give fewer, but at least one, and of compressed text a page if that is not huge.
    pub fn rows_within(&self, rows: Range<u32>, texts: &[ColumnId], bytes: usize) -> u32 {
        let plain = texts
            .iter()
            .filter_map(|id| self.stored(*id)?.as_string_opt::<i32>());
        let plain: Vec<_> = plain.map(|text| text.value_offsets()).collect();
        let compressed = texts.iter().find_map(|id| self.compressed(*id));
        let fits = |count: u32| {
            let (start, end) = (rows.start as usize, (rows.start + count) as usize);
            let lengths = plain.iter().map(|at| (at[end] - at[start]) as usize);
            lengths.sum::<usize>() <= bytes
                && compressed.is_none_or(|(it, _)| it.fits(rows.start..rows.start + count, bytes))
        };
        let mut count = rows.len() as u32;
        while count > 1 && !fits(count) {
            count /= 2;
        }
        count
    }

    /// Only for staged rows.
    pub fn action(&self, row: u32) -> Action {
        match self.actions[row as usize] {
            code if code == Action::Put as i8 => Action::Put,
            code if code == Action::DeleteSign as i8 => Action::DeleteSign,
            _ => Action::Delete,
        }
    }

    /// Not for before-images.
    #[inline]
    pub fn lsn(&self, row: u32) -> i64 {
        self.lsns.as_ref().expect("these rows have LSNs").get(row)
    }

    /// `None` if all the rows are of one commit, whose TSO the tablet knows.
    #[inline]
    pub fn own_tso(&self, row: u32) -> Option<Tso> {
        self.tsos.as_ref().map(|tsos| Tso(tsos.get(row)))
    }

    /// A BIGINT column that is not the table's. Empty if there is none of this name.
    pub fn numbers(&self, name: &str) -> ScalarBuffer<i64> {
        let column = self.batch.column_by_name(name);
        let values = column.map(|column| column.as_primitive::<Int64Type>().values().clone());
        values.unwrap_or_default()
    }
}

/// Gives what `read` makes of the sources, unless one of them is cut short before or meanwhile.
pub fn read_intact<T>(sources: &[Arc<Rows>], read: impl FnOnce() -> Result<T>) -> Result<T> {
    let check = || sources.iter().try_for_each(|rows| rows.check_intact());
    check()?;
    let outcome = read();
    check().and(outcome)
}

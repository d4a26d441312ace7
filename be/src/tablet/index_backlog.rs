//! Works out which indexes a tablet's parts lack, and which they no longer need.

use freshet_env::settings::Settings;
use freshet_types::ColumnId;
use freshet_types::schema::IndexColumns;
use tokio::sync::Notify;

use super::{DataPart, TabletIndexes, TabletState};
use crate::segment::Segment;

/// A part is indexed only if it has a row for every this many bytes of a full memtable. Testing
/// each row of a smaller part takes about as long as searching an index.
const MEMTABLE_BYTES_PER_ROW: usize = 16 << 10;

/// Tells the background loop that a part lacks an index.
pub struct IndexBacklog {
    /// Parts with fewer rows are not indexed.
    pub rows_min: u32,
    pub has_work: Notify,
}

impl IndexBacklog {
    pub fn new(settings: &Settings) -> Self {
        Self {
            rows_min: (settings.memtable_bytes / MEMTABLE_BYTES_PER_ROW) as u32,
            has_work: Notify::new(),
        }
    }

    pub(super) fn note(&self, state: &TabletState) {
        if state.missing_indexes(self.rows_min).next().is_some() {
            self.has_work.notify_one();
        }
    }
}

impl DataPart {
    pub fn lacks_index(&self, columns: &[ColumnId], rows_min: u32) -> bool {
        self.segment.is_file()
            && self.segment.row_count() >= rows_min
            && self.indexes.iter().all(|index| *index.columns != *columns)
    }
}

impl TabletState {
    /// Takes a list of indexes, unless the tablet has a later one.
    pub fn set_indexes(&mut self, indexes: TabletIndexes) {
        let is_needless = self.indexes.is_unset() && indexes.columns.is_empty();
        if indexes.since > self.indexes.since && !is_needless {
            self.indexes = indexes;
            self.discard_useless_indexes();
        }
    }

    /// Removes from the parts the indexes that are damaged, or that the table no longer has.
    pub fn discard_useless_indexes(&mut self) {
        let wanted = &self.indexes.columns;
        for part in &mut self.parts {
            (part.indexes)
                .retain(|it| wanted.contains(&it.columns) && it.segment.damage().is_none());
        }
    }

    /// Lists the indexes that need segments. One on the first key columns does not, since parts are
    /// sorted by those already.
    pub fn stored_indexes(&self) -> impl Iterator<Item = &IndexColumns> {
        let keys = self.schema.as_ref().map_or(&[][..], |schema| schema.keys());
        self.indexes.columns.iter().filter(move |columns| {
            let first_keys = keys.iter().take(columns.len()).map(|key| &key.id);
            !first_keys.eq(columns.iter())
        })
    }

    /// Lists each index that a part should have and does not.
    pub fn missing_indexes(
        &self,
        rows_min: u32,
    ) -> impl Iterator<Item = (&DataPart, &IndexColumns)> {
        let wanted = self.stored_indexes().filter(|_| self.dropped.is_none());
        wanted.flat_map(move |columns| {
            let parts = self.parts.iter();
            let lacking = parts.filter(move |part| part.lacks_index(columns, rows_min));
            lacking.map(move |part| (part, columns))
        })
    }

    pub fn index_segments(&self) -> impl Iterator<Item = &Segment> {
        let indexes = self.parts.iter().flat_map(|part| &part.indexes);
        indexes.map(|index| &index.segment)
    }
}

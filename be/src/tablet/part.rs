//! Data parts: segments of a table's rows, with the versions at which the rows were inserted and
//! deleted.

use std::sync::Arc;

use freshet_types::partition::{Datum, PartitionTuple};
use freshet_types::schema::TableSchema;
use freshet_types::{Result, Tso, TsoRange};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{PartIndex, RowBitmap};
use crate::segment::{Segment, SegmentRows};

/// Up to this many rows are looked up in each recent delete. For more, the delete bitmap is copied.
const PROBED_ROWS_MAX: usize = 64;

/// A segment with its delete bitmap. A manifest stores this with the segment's name for `S`.
///
/// Among all the parts of a Unique Key tablet, a key has at most one row that is not in `deleted`.
#[derive(Clone, Serialize, Deserialize)]
pub struct DataPart<S = Segment> {
    pub segment: S,
    pub span: CommitSpan,
    /// Rows that stand for deleted keys. Scans skip them, but their values in the sequence column
    /// still reject writes with lower values.
    pub tombstones: RowBitmap,
    /// The rows that never took effect, or have since been replaced or removed.
    #[serde(rename = "dead")]
    pub deleted: RowBitmap,
    /// The rows that each recent commit added to `deleted`, oldest commit first. Readers of older
    /// versions still see those rows.
    #[serde(rename = "kills")]
    pub recent_deletes: imbl::Vector<(Tso, RowBitmap)>,
    #[serde(rename = "last_kill")]
    pub last_delete: Tso,
    /// The first and last keys of a part in a file. Compaction uses them to find parts that
    /// overlap, and a lookup to skip parts.
    #[serde(rename = "extent")]
    pub key_range: Option<Arc<(PartitionTuple, PartitionTuple)>>,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<PartIndex<S>>,
}

/// Which rows a reader sees: those that are live at `version`, and were inserted at or before
/// `inserted_through`.
#[derive(Clone, Copy)]
pub struct RowVisibility {
    pub version: Tso,
    pub inserted_through: Tso,
}

/// The TSOs of the first and last commits that have rows in a segment.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CommitSpan {
    pub first: Tso,
    pub last: Tso,
}

impl CommitSpan {
    pub fn only(tso: Tso) -> Self {
        Self {
            first: tso,
            last: tso,
        }
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
        }
    }

    pub fn is_within(self, tso_range: TsoRange) -> bool {
        tso_range.after < self.first && self.last <= tso_range.through
    }

    /// Returns the TSO of a row. A segment that holds only one commit has no TSO column.
    #[inline]
    pub fn tso_of(self, rows: &SegmentRows, row: u32) -> Tso {
        rows.own_tso(row).unwrap_or(self.last)
    }
}

impl<S> DataPart<S> {
    pub fn map<T>(&self, mut convert: impl FnMut(&S) -> T) -> DataPart<T> {
        DataPart {
            segment: convert(&self.segment),
            span: self.span,
            tombstones: self.tombstones.clone(),
            deleted: self.deleted.clone(),
            recent_deletes: self.recent_deletes.clone(),
            last_delete: self.last_delete,
            key_range: self.key_range.clone(),
            indexes: Vec::from_iter(self.indexes.iter().map(|index| PartIndex {
                columns: Arc::clone(&index.columns),
                segment: convert(&index.segment),
            })),
        }
    }
}

impl DataPart {
    /// Creates a part in which every row is live.
    pub fn new(segment: Segment, span: CommitSpan) -> Self {
        Self {
            segment,
            span,
            tombstones: RowBitmap::default(),
            deleted: RowBitmap::default(),
            recent_deletes: imbl::Vector::new(),
            last_delete: Tso::ZERO,
            key_range: None,
            indexes: Vec::new(),
        }
    }

    /// Fills in `key_range`, if the part is in a file and does not have it yet.
    pub fn compute_key_range(&mut self, schema: &TableSchema) -> Result<()> {
        if self.key_range.is_none() && self.segment.is_file() {
            let rows = self.segment.rows()?;
            let (mut first, mut last) = (PartitionTuple::new(), PartitionTuple::new());
            for key in schema.keys() {
                let mut ends = Datum::from_array(&rows.take(key, vec![0, rows.len() - 1])?)?;
                last.extend(ends.pop());
                first.extend(ends.pop());
            }
            rows.check_intact()?;
            self.key_range = Some(Arc::new((first, last)));
        }
        Ok(())
    }

    pub fn live_rows(&self) -> u64 {
        u64::from(self.segment.row_count()) - self.deleted.union_len(&self.tombstones)
    }

    /// Returns the part as a reader of `version` sees it. Rows that were inserted later are marked
    /// as deleted too.
    pub fn as_of(&self, version: Tso) -> Result<Self> {
        let mut deleted = self.deleted_at(version);
        if self.span.last > version {
            let rows = self.segment.rows()?;
            let is_too_new = |row: &u32| self.span.tso_of(&rows, *row) > version;
            *deleted.edit() |= (0..rows.len())
                .filter(is_too_new)
                .collect::<RoaringBitmap>();
            rows.check_intact()?;
        }
        Ok(Self {
            tombstones: self.tombstones.clone(),
            deleted,
            key_range: self.key_range.clone(),
            indexes: self.indexes.clone(),
            ..Self::new(self.segment.clone(), self.span)
        })
    }

    /// Leaves out the rows that a reader does not see. `rows` must be the part's loaded segment.
    pub fn retain_visible(
        &self,
        rows: &SegmentRows,
        visibility: RowVisibility,
        candidates: &mut Vec<u32>,
    ) {
        let (version, through) = (visibility.version, visibility.inserted_through);
        if self.span.last > through {
            candidates.retain(|row| self.span.tso_of(rows, *row) <= through);
        }
        candidates.retain(|row| !self.tombstones.contains(*row));
        if candidates.len() > PROBED_ROWS_MAX {
            let deleted = self.deleted_at(version);
            return candidates.retain(|row| !deleted.contains(*row));
        }
        let is_deleted_later = |row| self.deletes_after(version).any(|rows| rows.contains(row));
        candidates.retain(|row| !self.deleted.contains(*row) || is_deleted_later(*row));
    }

    /// Returns the delete bitmap as it was at `version`.
    pub fn deleted_at(&self, version: Tso) -> RowBitmap {
        let mut deleted = self.deleted.clone();
        for rows in self.deletes_after(version) {
            *deleted.edit() -= &**rows;
        }
        deleted
    }

    fn deletes_after(&self, version: Tso) -> impl Iterator<Item = &RowBitmap> {
        let newest_first = self.recent_deletes.iter().rev();
        let later = newest_first.take_while(move |(tso, _)| *tso > version);
        later.map(|(_, rows)| rows)
    }

    pub fn is_live(&self, row: u32) -> bool {
        !self.deleted.contains(row) && !self.tombstones.contains(row)
    }

    /// Marks rows as deleted by the commit at `tso`. None of them may be deleted already.
    pub fn delete_rows(&mut self, tso: Tso, rows: RoaringBitmap) {
        if !rows.is_empty() {
            // A union copies each container that it touches, which costs more than one insert.
            match rows.len() {
                1 => self.deleted.edit().extend(&rows),
                _ => *self.deleted.edit() |= &rows,
            }
            self.recent_deletes.push_back((tso, rows.into()));
            self.last_delete = tso;
        }
    }

    /// Forgets when rows were deleted, for the commits up to `oldest_snapshot`. Returns the last
    /// commit that it forgot, before which the part can no longer be read, or zero if there was
    /// none.
    pub fn trim_history(&mut self, oldest_snapshot: Tso) -> Tso {
        let mut oldest_version = Tso::ZERO;
        while let Some((tso, _)) = self.recent_deletes.front()
            && *tso <= oldest_snapshot
        {
            oldest_version = *tso;
            self.recent_deletes.pop_front();
        }
        oldest_version
    }

    /// Whether every row is deleted in every version that can still be read.
    pub fn is_obsolete(&self) -> bool {
        self.recent_deletes.is_empty() && self.deleted.len() == u64::from(self.segment.row_count())
    }
}

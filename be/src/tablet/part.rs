//! A segment of a table's rows, with the versions at which they were born and died.

use std::sync::Arc;

use freshet_types::partition::{Datum, Tuple};
use freshet_types::schema::TableSchema;
use freshet_types::{Result, Tso, Window};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::Mask;
use crate::segment::{Rows, Segment};

/// Among all the parts of a Unique Key tablet, a key has at most one row that is not dead.
///
/// A manifest stores this, with the segment's name for `S`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part<S = Segment> {
    pub segment: S,
    pub span: Span,
    /// Rows of deleted keys. Scans skip them, but their sequence values reject lower writes.
    pub tombstones: Mask,
    /// The rows that never took effect, or have been replaced or removed.
    pub dead: Mask,
    /// Which dead rows each recent commit killed, oldest first. Older versions still see those.
    pub kills: imbl::Vector<(Tso, Mask)>,
    pub last_kill: Tso,
    /// A file's first and last keys, which tell compaction what overlaps.
    pub extent: Option<Arc<(Tuple, Tuple)>>,
}

/// The first and last commits that a segment holds rows of.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub first: Tso,
    pub last: Tso,
}

impl Span {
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

    pub fn is_within(self, window: Window) -> bool {
        window.after < self.first && self.last <= window.through
    }

    #[inline]
    pub fn tso_of(self, rows: &Rows, row: u32) -> Tso {
        rows.own_tso(row).unwrap_or(self.last)
    }
}

impl<S> Part<S> {
    pub fn map<T>(&self, mut convert: impl FnMut(&S) -> T) -> Part<T> {
        Part {
            segment: convert(&self.segment),
            span: self.span,
            tombstones: self.tombstones.clone(),
            dead: self.dead.clone(),
            kills: self.kills.clone(),
            last_kill: self.last_kill,
            extent: self.extent.clone(),
        }
    }
}

impl Part {
    /// All its rows are live.
    pub fn new(segment: Segment, span: Span) -> Self {
        Self {
            segment,
            span,
            tombstones: Mask::default(),
            dead: Mask::default(),
            kills: imbl::Vector::new(),
            last_kill: Tso::ZERO,
            extent: None,
        }
    }

    /// Gives a file its extent, unless it has one.
    pub fn note_extent(&mut self, schema: &TableSchema) -> Result<()> {
        if self.extent.is_none() && self.segment.is_file() {
            let rows = self.segment.rows()?;
            let (mut first, mut last) = (Tuple::new(), Tuple::new());
            for key in schema.keys() {
                let mut ends = Datum::all_of(&rows.take(key, vec![0, rows.len() - 1])?)?;
                last.extend(ends.pop());
                first.extend(ends.pop());
            }
            rows.check_intact()?;
            self.extent = Some(Arc::new((first, last)));
        }
        Ok(())
    }

    pub fn live_rows(&self) -> u64 {
        u64::from(self.segment.row_count()) - self.dead.union_len(&self.tombstones)
    }

    /// The part as a reader of `version` sees it, with the rows written after `born_through` dead.
    pub fn at(&self, version: Tso, born_through: Tso) -> Result<Self> {
        let mut dead = self.dead_at(version);
        if self.span.last > born_through {
            let rows = self.segment.rows()?;
            let is_unborn = |row: &u32| self.span.tso_of(&rows, *row) > born_through;
            *dead.edit() |= (0..rows.len()).filter(is_unborn).collect::<RoaringBitmap>();
            rows.check_intact()?;
        }
        Ok(Self {
            tombstones: self.tombstones.clone(),
            dead,
            ..Self::new(self.segment.clone(), self.span)
        })
    }

    pub fn dead_at(&self, version: Tso) -> Mask {
        let mut dead = self.dead.clone();
        let later = self
            .kills
            .iter()
            .rev()
            .take_while(|(tso, _)| *tso > version);
        for (_, rows) in later {
            *dead.edit() -= &**rows;
        }
        dead
    }

    pub fn is_live(&self, row: u32) -> bool {
        !self.dead.contains(row) && !self.tombstones.contains(row)
    }

    /// None of `rows` may be dead already.
    pub fn kill(&mut self, tso: Tso, rows: RoaringBitmap) {
        if !rows.is_empty() {
            *self.dead.edit() |= &rows;
            self.kills.push_back((tso, rows.into()));
            self.last_kill = tso;
        }
    }

    /// Forgets when rows died, up to `horizon`. Returns the oldest version that is still right.
    pub fn fold(&mut self, horizon: Tso) -> Tso {
        let mut floor = Tso::ZERO;
        while let Some((tso, _)) = self.kills.front()
            && *tso <= horizon
        {
            floor = *tso;
            self.kills.pop_front();
        }
        floor
    }

    /// Whether no version that is kept has any of these rows.
    pub fn is_spent(&self) -> bool {
        self.kills.is_empty() && self.dead.len() == u64::from(self.segment.row_count())
    }
}

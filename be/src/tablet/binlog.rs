//! A tablet's binlog: immutable runs of change records, and a reader for them.
//!
//! A commit records one append, update or delete for each row that it changes. A run stores no op
//! column. Bitmaps over its rows give the ops, which lets a large commit use its data segment as
//! its after-images without copying it.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Range;
use std::sync::Arc;

use freshet_api::backend::RecordOp;
use freshet_types::schema::TableSchema;
use freshet_types::{Result, Tso, TsoRange};
use itertools::Itertools;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::bitmap::DenseRows;
use super::{CommitSpan, RowBitmap};
use crate::segment::{KeyColumns, RowRef, Segment, SegmentRows};

/// Binlog records, sorted by key and then by TSO. A manifest stores this with segment names for
/// `S`.
#[derive(Clone, Serialize, Deserialize)]
pub struct BinlogRun<S = Segment> {
    /// Each record's key, LSN and after-image. The segment may also be a data part's, so only the
    /// rows in `recorded` are records. In a delete's row, only the key and the LSN mean anything.
    pub rows: S,
    pub span: CommitSpan,
    pub recorded: RowBitmap,
    /// The records that are updates. Those that are neither updates nor deletes are appends.
    pub updated: RowBitmap,
    pub deleted: RowBitmap,
    /// The before-image of each update and delete, in the order of the records, if they were kept.
    pub before: Option<S>,
}

/// One record, as references into the `sources` of its [`BinlogReader`].
#[derive(Clone, Copy)]
pub struct BinlogRecord {
    pub at: RowRef,
    pub before: Option<RowRef>,
    pub op: RecordOp,
    pub tso: Tso,
}

impl BinlogRecord {
    /// For a delete in a Duplicate Key table, returns the TSO at which the removed row was
    /// inserted.
    pub fn removed_row_tso(&self, sources: &[Arc<SegmentRows>]) -> Option<Tso> {
        let before = self.before?;
        before.of(sources).own_tso(before.row)
    }
}

impl<S> BinlogRun<S> {
    pub fn map<T>(&self, mut convert: impl FnMut(&S) -> T) -> BinlogRun<T> {
        BinlogRun {
            rows: convert(&self.rows),
            span: self.span,
            recorded: self.recorded.clone(),
            updated: self.updated.clone(),
            deleted: self.deleted.clone(),
            before: self.before.as_ref().map(convert),
        }
    }

    pub fn segments(&self) -> impl Iterator<Item = &S> {
        std::iter::once(&self.rows).chain(&self.before)
    }
}

impl BinlogRun {
    /// Whether two stored runs are the same run. Runs that share a segment have different rows of
    /// it.
    pub fn is(&self, other: &Self) -> bool {
        self.rows.id() == other.rows.id() && self.recorded.min() == other.recorded.min()
    }

    pub fn lacks_before_images(&self) -> bool {
        self.before.is_none() && !(self.updated.is_empty() && self.deleted.is_empty())
    }

    /// The size of the run's records before compression.
    pub fn data_bytes(&self) -> u64 {
        let own = self.rows.data_bytes() * self.recorded.len() / u64::from(self.rows.row_count());
        own + self.before.as_ref().map_or(0, Segment::data_bytes)
    }

    /// Counts the run's records for each commit in a TSO range. It may block to load a file.
    pub fn commits_in(&self, tso_range: TsoRange) -> Result<BTreeMap<Tso, u64>> {
        let mut commits = BTreeMap::new();
        let mut add = |tso, records| {
            if CommitSpan::only(tso).is_within(tso_range) {
                *commits.entry(tso).or_default() += records;
            }
        };
        if self.span.first == self.span.last {
            add(self.span.last, self.recorded.len());
        } else {
            let rows = self.rows.rows()?;
            let tsos = self.recorded.iter().map(|row| self.span.tso_of(&rows, row));
            tsos.for_each(|tso| add(tso, 1));
            rows.check_intact()?;
        }
        Ok(commits)
    }
}

/// Collects the op of each record while a run is being built.
#[derive(Default)]
pub struct BinlogRunBuilder {
    recorded: DenseRows,
    updated: DenseRows,
    deleted: DenseRows,
}

impl BinlogRunBuilder {
    pub fn is_empty(&self) -> bool {
        self.recorded.is_empty()
    }

    pub fn recorded(&self) -> &DenseRows {
        &self.recorded
    }

    pub fn insert(&mut self, row: u32, op: RecordOp) {
        self.recorded.insert(row);
        match op {
            RecordOp::Append => {}
            RecordOp::Update => self.updated.insert(row),
            RecordOp::Delete => self.deleted.insert(row),
        }
    }

    pub fn into_run(self, rows: Segment, span: CommitSpan, before: Option<Segment>) -> BinlogRun {
        BinlogRun {
            rows,
            span,
            recorded: RowBitmap::compact(self.recorded.to_bitmap()),
            updated: RowBitmap::compact(self.updated.to_bitmap()),
            deleted: RowBitmap::compact(self.deleted.to_bitmap()),
            before,
        }
    }
}

/// Reads the records that some runs have in a TSO range.
pub struct BinlogReader {
    /// The segments that a [`BinlogRecord`] points into: each run's rows, then the before-images.
    pub sources: Vec<Arc<SegmentRows>>,
    cursors: Vec<RunCursor>,
}

impl BinlogReader {
    pub fn new(runs: &[BinlogRun], tso_range: TsoRange) -> Result<Self> {
        Self::of_rows(runs, tso_range, |_| Ok(None))
    }

    /// Like [`Self::new`], but reads only the row ranges that `wanted` returns for each run. `None`
    /// means all of the run.
    pub fn of_rows(
        runs: &[BinlogRun],
        tso_range: TsoRange,
        wanted: impl Fn(&SegmentRows) -> Result<Option<Vec<Range<u32>>>>,
    ) -> Result<Self> {
        let mut sources: Vec<_> = runs.iter().map(|run| run.rows.rows()).try_collect()?;
        let mut cursors = Vec::new();
        for (source, run) in runs.iter().enumerate() {
            let mut next_before = None;
            if let Some(before) = &run.before {
                next_before = Some(RowRef::new(sources.len(), 0));
                sources.push(before.rows()?);
            }
            let (mut jumps, mut only) = (Vec::new(), None);
            if let Some(ranges) = wanted(&sources[source])? {
                let only = only.insert(RoaringBitmap::new());
                for range in ranges {
                    let passed =
                        |bitmap: &RowBitmap| bitmap.range_cardinality(..range.start) as u32;
                    jumps.push((range.start, passed(&run.updated) + passed(&run.deleted)));
                    only.insert_range(range);
                }
            }
            let rows_of = |bitmap: &RowBitmap| match &only {
                Some(only) => (&**bitmap & only).into_iter(),
                None => RoaringBitmap::clone(bitmap).into_iter(),
            };
            cursors.push(RunCursor {
                source,
                rows: Arc::clone(&sources[source]),
                span: run.span,
                tso_range,
                recorded: rows_of(&run.recorded),
                updated: rows_of(&run.updated).peekable(),
                deleted: rows_of(&run.deleted).peekable(),
                jumps: jumps.into_iter().peekable(),
                next_before,
            });
        }
        Ok(Self { sources, cursors })
    }

    /// Returns the key columns of each run, for [`Self::by_key`].
    pub fn keys(&self, schema: &TableSchema) -> Result<Arc<[Arc<KeyColumns>]>> {
        let runs = self.cursors.iter();
        runs.map(|run| run.rows.keys(schema.keys())).collect()
    }

    pub fn unordered(self) -> impl Iterator<Item = BinlogRecord> + Send + use<> {
        self.cursors.into_iter().flatten()
    }

    /// Merges the runs in order of key, then TSO, then run. It holds only one cursor for each run.
    pub fn by_key(
        self,
        keys: Arc<[Arc<KeyColumns>]>,
    ) -> impl Iterator<Item = BinlogRecord> + Send + use<> {
        // Boxed, so that the heap moves pointers and not whole cursors.
        let cursors = self.cursors.into_iter().map(Box::new);
        cursors.kmerge_by(move |left: &BinlogRecord, right: &BinlogRecord| {
            let by_age = || (left.tso, left.at.source).cmp(&(right.tso, right.at.source));
            left.at.compare(right.at, &keys).then_with(by_age).is_lt()
        })
    }
}

struct RunCursor {
    source: usize,
    rows: Arc<SegmentRows>,
    span: CommitSpan,
    tso_range: TsoRange,
    recorded: roaring::bitmap::IntoIter,
    updated: Peekable<roaring::bitmap::IntoIter>,
    deleted: Peekable<roaring::bitmap::IntoIter>,
    /// For each range that is read: its first row, and how many before-images come before that row.
    jumps: Peekable<std::vec::IntoIter<(u32, u32)>>,
    next_before: Option<RowRef>,
}

impl Iterator for RunCursor {
    type Item = BinlogRecord;

    fn next(&mut self) -> Option<BinlogRecord> {
        loop {
            let row = self.recorded.next()?;
            let op = if self.updated.next_if_eq(&row).is_some() {
                RecordOp::Update
            } else if self.deleted.next_if_eq(&row).is_some() {
                RecordOp::Delete
            } else {
                RecordOp::Append
            };
            while let Some((_, row)) = self.jumps.next_if(|(start, _)| *start <= row) {
                self.next_before = self.next_before.map(|at| RowRef { row, ..at });
            }
            let before = self.next_before.filter(|_| op != RecordOp::Append);
            if let Some(before) = before {
                let row = before.row + 1;
                self.next_before = Some(RowRef { row, ..before });
            }
            let tso = self.span.tso_of(&self.rows, row);
            if self.tso_range.contains(tso) {
                let at = RowRef::new(self.source, row);
                return Some(BinlogRecord {
                    at,
                    before,
                    op,
                    tso,
                });
            }
        }
    }
}

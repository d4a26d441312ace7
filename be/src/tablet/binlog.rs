//! Runs of binlog records, and reading them.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Range;
use std::sync::Arc;

use freshet_api::backend::RecordOp;
use freshet_types::schema::TableSchema;
use freshet_types::{Result, Tso, Window};
use itertools::Itertools;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{Mask, Span};
use crate::segment::{Keys, RowRef, Rows, Segment};

/// Records sorted by key and then TSO. A manifest stores this, with segments' names for `S`.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordRun<S = Segment> {
    /// Each record's key, LSN and after-image. It may be a data segment too, so only the rows in
    /// `recorded` count. A delete's row has nothing meaningful in its other columns.
    pub rows: S,
    pub span: Span,
    pub recorded: Mask,
    pub updated: Mask,
    pub deleted: Mask,
    /// The old row of each update and delete, in order, if the table keeps them.
    pub before: Option<S>,
}

#[derive(Clone, Copy)]
pub struct Record {
    pub at: RowRef,
    pub before: Option<RowRef>,
    pub op: RecordOp,
    pub tso: Tso,
}

impl Record {
    /// When the row that a Duplicate Key table's delete removed was written.
    pub fn removed_row_tso(&self, sources: &[Arc<Rows>]) -> Option<Tso> {
        let before = self.before?;
        before.of(sources).own_tso(before.row)
    }
}

impl<S> RecordRun<S> {
    pub fn map<T>(&self, mut convert: impl FnMut(&S) -> T) -> RecordRun<T> {
        RecordRun {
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

impl RecordRun {
    /// Whether these are one run in files. Runs that share a file have different rows of it.
    pub fn is(&self, other: &Self) -> bool {
        self.rows.id() == other.rows.id() && self.recorded.min() == other.recorded.min()
    }

    pub fn lacks_before_images(&self) -> bool {
        self.before.is_none() && !(self.updated.is_empty() && self.deleted.is_empty())
    }

    /// The size of its records before compression.
    pub fn data_bytes(&self) -> u64 {
        let own = self.rows.data_bytes() * self.recorded.len() / u64::from(self.rows.row_count());
        own + self.before.as_ref().map_or(0, Segment::data_bytes)
    }

    /// How many records each commit in a window has here. It may block to load a file.
    pub fn commits_in(&self, window: Window) -> Result<BTreeMap<Tso, u64>> {
        let mut commits = BTreeMap::new();
        let mut add = |tso, records| {
            if Span::only(tso).is_within(window) {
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

/// The masks of a run that is being built.
#[derive(Default)]
pub struct Ops {
    recorded: RoaringBitmap,
    updated: RoaringBitmap,
    deleted: RoaringBitmap,
}

impl Ops {
    pub fn is_empty(&self) -> bool {
        self.recorded.is_empty()
    }

    pub fn insert(&mut self, row: u32, op: RecordOp) {
        self.recorded.insert(row);
        match op {
            RecordOp::Append => false,
            RecordOp::Update => self.updated.insert(row),
            RecordOp::Delete => self.deleted.insert(row),
        };
    }

    pub fn into_run(self, rows: Segment, span: Span, before: Option<Segment>) -> RecordRun {
        RecordRun {
            rows,
            span,
            recorded: Mask::compact(self.recorded),
            updated: Mask::compact(self.updated),
            deleted: Mask::compact(self.deleted),
            before,
        }
    }
}

/// The records that some runs have in a window.
pub struct RecordReader {
    /// What a [`Record`] refers to: each run's rows, then the before-images.
    pub sources: Vec<Arc<Rows>>,
    cursors: Vec<Cursor>,
}

impl RecordReader {
    pub fn new(runs: &[RecordRun], window: Window) -> Result<Self> {
        Self::of_rows(runs, window, |_| Ok(None))
    }

    /// Reads only the ranges of each run's rows that `wanted` gives, if it gives any.
    pub fn of_rows(
        runs: &[RecordRun],
        window: Window,
        wanted: impl Fn(&Rows) -> Result<Option<Vec<Range<u32>>>>,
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
                    let passed = |mask: &Mask| mask.range_cardinality(..range.start) as u32;
                    jumps.push((range.start, passed(&run.updated) + passed(&run.deleted)));
                    only.insert_range(range);
                }
            }
            let rows_of = |mask: &Mask| match &only {
                Some(only) => (&**mask & only).into_iter(),
                None => RoaringBitmap::clone(mask).into_iter(),
            };
            cursors.push(Cursor {
                source,
                rows: Arc::clone(&sources[source]),
                span: run.span,
                window,
                recorded: rows_of(&run.recorded),
                updated: rows_of(&run.updated).peekable(),
                deleted: rows_of(&run.deleted).peekable(),
                jumps: jumps.into_iter().peekable(),
                next_before,
            });
        }
        Ok(Self { sources, cursors })
    }

    /// The keys of each run.
    pub fn keys(&self, schema: &TableSchema) -> Result<Arc<[Arc<Keys>]>> {
        let runs = self.cursors.iter();
        runs.map(|run| run.rows.keys(schema.keys())).collect()
    }

    pub fn unordered(self) -> impl Iterator<Item = Record> + Send + use<> {
        self.cursors.into_iter().flatten()
    }

    /// By key, then TSO, then run. Memory is one cursor per run.
    pub fn by_key(self, keys: Arc<[Arc<Keys>]>) -> impl Iterator<Item = Record> + Send + use<> {
        // Boxed, so that the heap moves pointers and not whole cursors.
        let cursors = self.cursors.into_iter().map(Box::new);
        cursors.kmerge_by(move |left: &Record, right: &Record| {
            let by_age = || (left.tso, left.at.source).cmp(&(right.tso, right.at.source));
            left.at.compare(right.at, &keys).then_with(by_age).is_lt()
        })
    }
}

struct Cursor {
    source: usize,
    rows: Arc<Rows>,
    span: Span,
    window: Window,
    recorded: roaring::bitmap::IntoIter,
    updated: Peekable<roaring::bitmap::IntoIter>,
    deleted: Peekable<roaring::bitmap::IntoIter>,
    /// The first row of each range that is read, and the number of before-images ahead of it.
    jumps: Peekable<std::vec::IntoIter<(u32, u32)>>,
    next_before: Option<RowRef>,
}

impl Iterator for Cursor {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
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
            if self.window.contains(tso) {
                let at = RowRef::new(self.source, row);
                return Some(Record {
                    at,
                    before,
                    op,
                    tso,
                });
            }
        }
    }
}

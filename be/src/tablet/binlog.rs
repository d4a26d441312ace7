//! Runs of binlog records, and reading them.

use std::sync::Arc;

use freshet_common::backend::{RecordOp, Window};
use freshet_common::schema::TableSchema;
use freshet_common::{Result, Tso};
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
        let mut sources: Vec<_> = runs.iter().map(|run| run.rows.rows()).try_collect()?;
        let mut cursors = Vec::new();
        for (source, run) in runs.iter().enumerate() {
            let mut next_before = None;
            if let Some(before) = &run.before {
                next_before = Some(RowRef::new(sources.len(), 0));
                sources.push(before.rows()?);
            }
            let rows_of = |mask: &Mask| RoaringBitmap::clone(mask).into_iter();
            cursors.push(Cursor {
                source,
                rows: Arc::clone(&sources[source]),
                span: run.span,
                window,
                recorded: rows_of(&run.recorded),
                updated: rows_of(&run.updated).peekable(),
                deleted: rows_of(&run.deleted).peekable(),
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
    updated: std::iter::Peekable<roaring::bitmap::IntoIter>,
    deleted: std::iter::Peekable<roaring::bitmap::IntoIter>,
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
            let before = self.next_before.filter(|_| op != RecordOp::Append);
            if let Some(before) = before {
                let row = before.row + 1;
                self.next_before = Some(RowRef { row, ..before });
            }
            let tso = self.span.tso_of(&self.rows, row);
            if self.window.after < tso && tso <= self.window.through {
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

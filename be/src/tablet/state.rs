//! Everything that a tablet holds, as a value. Readers share it and never see it change.

use std::sync::Arc;

use freshet_types::schema::{Recording, TableSchema};
use freshet_types::{Result, TabletId, Tso, Window, bail};
use itertools::Itertools;

use super::memtable::{merge_from, merge_tier};
use super::merge::{Commit, merge};
use super::{Context, Part, RecordRun, schemas};
use crate::segment::{Segment, SegmentStore};
use crate::wal::StagedWrite;

#[derive(Clone, Default)]
pub struct State {
    /// The last commit applied.
    pub version: Tso,
    pub schema: Option<Arc<TableSchema>>,
    /// The commit that brought the schema.
    pub altered: Tso,
    /// As in [`Commit`]. It never falls, so a longer TTL brings no tombstone back.
    pub tombstones_expired: Tso,
    /// The oldest version whose rows can still be told. [`Tso::MAX`] once the tablet is erased.
    pub floor: Tso,
    /// The last feed entry that gave this backend the tablet, or a commit to it. A replica can
    /// leave and come back, so a drop counts only if it is later.
    pub claimed: Tso,
    pub dropped: Option<Tso>,
    pub parts: Vec<Part>,
    /// The runs that the last spill left in files, in the order of their last TSOs.
    pub old_records: Arc<Vec<RecordRun>>,
    pub new_records: Vec<RecordRun>,
    /// The records up to this may be gone. Those that share a run with later ones are never read.
    pub cleaned: Tso,
    /// When retention took the records up to each later commit. Older snapshots may still read them.
    pub cleanings: imbl::Vector<(Tso, Tso)>,
}

impl State {
    /// Whether the tablet was dropped before every snapshot that is in use.
    pub fn is_erased(&self) -> bool {
        self.floor == Tso::MAX
    }

    pub fn erase(&mut self) {
        *self = Self {
            version: self.version,
            floor: Tso::MAX,
            claimed: self.claimed,
            dropped: self.dropped,
            ..Self::default()
        };
    }

    /// Takes note of a feed entry that needs the tablet here. False if it has since been erased.
    pub fn claim(&mut self, tso: Tso) -> bool {
        if self.dropped.is_some_and(|dropped| dropped >= tso) {
            return !self.is_erased();
        }
        if self.is_erased() {
            *self = Self::default();
        }
        (self.claimed, self.dropped) = (self.claimed.max(tso), None);
        true
    }

    /// Takes note that at `tso` retention took the records up to `through`.
    pub fn clean(&mut self, tso: Tso, through: Tso) {
        let known = self.cleanings.back().map_or(self.cleaned, |last| last.1);
        if through > known && !self.is_erased() {
            self.cleanings.push_back((tso, through));
        }
    }

    /// Fails if records of the window may have been cleaned up.
    pub fn check_kept(&self, window: Window) -> Result<()> {
        if window.after < self.cleaned.min(window.through) {
            bail!(
                Unavailable,
                "the snapshot is too old: binlog records up to version {} are no longer kept",
                self.cleaned
            );
        }
        Ok(())
    }

    /// A segment that is both data and binlog comes more than once.
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        let runs = self.old_records.iter().chain(&self.new_records);
        let parts = self.parts.iter().map(|part| &part.segment);
        parts.chain(runs.flat_map(RecordRun::segments))
    }

    pub fn files(&self) -> impl Iterator<Item = &Segment> {
        let files = self.segments().filter(|segment| segment.is_file());
        files.unique_by(|file| file.id())
    }

    pub fn live_rows(&self) -> u64 {
        self.parts.iter().map(Part::live_rows).sum()
    }

    /// In files and in memory, with the binlog.
    pub fn bytes(&self) -> u64 {
        self.files().map(Segment::file_bytes).sum::<u64>() + self.heap_bytes() as u64
    }

    /// Those of the bytes that only the binlog needs.
    pub fn binlog_bytes(&self) -> u64 {
        let bytes = |part: &Part| part.segment.file_bytes() + part.segment.heap_bytes() as u64;
        self.bytes() - self.parts.iter().map(bytes).sum::<u64>()
    }

    /// The parts that have rows written at or before `born_through`, to be read at `version`.
    pub fn parts_for(&self, version: Tso, born_through: Tso) -> Result<Vec<Part>> {
        if Tso::ZERO < version && version < self.floor {
            bail!(
                Unavailable,
                "the snapshot at version {version} is too old: its rows are no longer kept"
            );
        }
        let parts = self.parts.iter();
        let parts = parts.filter(|part| part.span.first <= born_through);
        Ok(parts.cloned().collect())
    }

    /// The parts as a reader of `version` sees them. It may block to load files.
    pub fn parts_at(&self, version: Tso) -> Result<Vec<Part>> {
        let parts = self.parts_for(version, version)?;
        parts.iter().map(|part| part.at(version, version)).collect()
    }

    /// The parts at a version, with a transaction's uncommitted writes laid on top.
    pub fn overlay(
        &self,
        version: Tso,
        tablet: TabletId,
        schema: &TableSchema,
        writes: &[Arc<StagedWrite>],
        context: Context,
    ) -> Result<Vec<Part>> {
        let mut parts = self.parts_at(version)?;
        let commit = Commit {
            tablet,
            tso: Tso::MAX,
            schema,
            writes,
            recording: Recording::Off,
            tombstones_expired: self.tombstones_expired,
            segment_bytes: context.memtable_bytes,
            merges_small_runs: false,
        };
        merge(&mut parts, &commit, &mut context.keeper())?;
        Ok(parts)
    }

    /// The runs that may have records in a window.
    pub fn records_in(&self, window: Window) -> Vec<RecordRun> {
        let is_over = |run: &RecordRun| run.span.last <= window.after;
        let recent = &self.old_records[self.old_records.partition_point(is_over)..];
        let runs = recent.iter().chain(&self.new_records);
        let runs = runs.filter(|run| !is_over(run) && run.span.first <= window.through);
        runs.cloned().collect()
    }

    /// Memory is spilled first, so that rows with different columns never have to be merged.
    pub fn alter(
        &mut self,
        schema: &Arc<TableSchema>,
        tso: Tso,
        segments: &SegmentStore,
    ) -> Result<()> {
        if self.schema.as_ref() != Some(schema) {
            self.spill(segments)?;
            (self.schema, self.altered) = (Some(schemas::intern(schema)), tso);
        }
        Ok(())
    }

    /// After an error the state is half changed, and must not be used.
    pub fn apply(&mut self, commit: &Commit, context: Context) -> Result<()> {
        let records = merge(&mut self.parts, commit, &mut context.keeper())?;
        self.new_records.extend(records);
        for part in &mut self.parts {
            part.note_extent(commit.schema)?;
        }
        self.version = commit.tso;
        if self.heap_bytes() >= context.memtable_bytes || context.is_crowded_by(|| self.footprint())
        {
            return self.spill(context.segments);
        }
        merge_tier(&mut self.parts, commit.schema)?;
        merge_tier(&mut self.new_records, commit.schema)
    }

    /// Moves everything in memory into files.
    pub fn spill(&mut self, segments: &SegmentStore) -> Result<()> {
        let Some(schema) = &self.schema else {
            return Ok(());
        };
        merge_from(&mut self.parts, 0, schema)?;
        for part in &mut self.parts {
            part.segment = segments.spill(&part.segment)?;
            part.note_extent(schema)?;
        }
        if self.new_records.is_empty() {
            return Ok(());
        }
        merge_from(&mut self.new_records, 0, schema)?;
        self.new_records.sort_by_key(|run| run.span.last);
        let old_records = Arc::make_mut(&mut self.old_records);
        for mut run in self.new_records.drain(..) {
            run.rows = segments.spill(&run.rows)?;
            if let Some(before) = &mut run.before {
                *before = segments.spill(before)?;
            }
            old_records.push(run);
        }
        Ok(())
    }

    /// Forgets what only snapshots older than `horizon` could read. Returns whether that let go of
    /// any segment or record, or erased the tablet.
    pub fn fold(&mut self, horizon: Tso) -> bool {
        if self.dropped.is_some_and(|dropped| dropped <= horizon) && !self.is_erased() {
            self.erase();
            return true;
        }
        for part in &mut self.parts {
            self.floor = self.floor.max(part.fold(horizon));
        }
        let count = self.parts.len();
        self.parts.retain(|part| !part.is_spent());
        self.fold_records(horizon) || self.parts.len() < count
    }

    fn fold_records(&mut self, horizon: Tso) -> bool {
        let was_cleaned = self.cleaned;
        while let Some(&(tso, through)) = self.cleanings.front()
            && tso <= horizon
        {
            self.cleaned = through;
            self.cleanings.pop_front();
        }
        let cleaned = self.cleaned;
        if cleaned > was_cleaned {
            Arc::make_mut(&mut self.old_records).retain(|run| run.span.last > cleaned);
            self.new_records.retain(|run| run.span.last > cleaned);
        }
        cleaned > was_cleaned
    }

    /// All the memory that its memtable takes.
    pub fn footprint(&self) -> usize {
        self.recent_segments().map(Segment::footprint).sum()
    }

    fn heap_bytes(&self) -> usize {
        self.recent_segments().map(Segment::heap_bytes).sum()
    }

    /// Those that may be in memory.
    fn recent_segments(&self) -> impl Iterator<Item = &Segment> {
        let parts = self.parts.iter().map(|part| &part.segment);
        parts.chain(self.new_records.iter().flat_map(RecordRun::segments))
    }
}

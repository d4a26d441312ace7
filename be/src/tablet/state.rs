//! Everything that a tablet holds, as one value. The worker changes a clone and publishes it, so
//! readers never see a state change. A clone shares its segments and bitmaps with the original.

use std::sync::Arc;

use freshet_api::frontend::TabletCommit;
use freshet_types::schema::{BinlogRecording, TableSchema};
use freshet_types::{Result, TabletId, Tso, TsoRange, bail, error};
use itertools::Itertools;

use super::memtable::{merge_from, merge_tier};
use super::merge::{ResolvedCommit, merge};
use super::{ApplyContext, BinlogRun, DataPart, TabletIndexes, schemas};
use crate::segment::{Segment, SegmentStore};
use crate::wal::StagedRows;

#[derive(Clone, Default)]
pub struct TabletState {
    /// The TSO of the last commit that was applied.
    pub version: Tso,
    pub schema: Option<Arc<TableSchema>>,
    /// The TSO of the commit that brought the present schema.
    pub altered: Tso,
    /// Tombstones written at or before this TSO count as absent. It never decreases, so raising the
    /// table's TTL brings no tombstone back.
    pub tombstones_expired: Tso,
    /// The oldest version whose rows can still be read. It is [`Tso::MAX`] once the tablet is
    /// erased.
    pub oldest_version: Tso,
    /// The TSO of the last feed entry that placed the tablet on this backend or committed to it. A
    /// replica can leave and come back, so a drop counts only if it is later than this.
    pub assigned_at: Tso,
    /// When the tablet was dropped. Older snapshots can read it until the oldest snapshot passes
    /// this TSO.
    pub dropped: Option<Tso>,
    pub indexes: TabletIndexes,
    pub parts: Vec<DataPart>,
    /// The binlog runs that were in files at the last spill, in the order of their last TSOs.
    pub stored_runs: Arc<Vec<BinlogRun>>,
    /// The binlog runs that were added since the last spill.
    pub recent_runs: Vec<BinlogRun>,
    /// Binlog records up to this TSO have been purged. Some may remain in a run that also has later
    /// records, but they are never read.
    pub purged_through: Tso,
    /// Purges that wait for older snapshots to end, oldest first. Each is the TSO at which
    /// retention decided it, and the last commit whose records it purges.
    pub pending_purges: imbl::Vector<(Tso, Tso)>,
}

impl TabletState {
    /// Whether the tablet's data is gone, because it was dropped before every snapshot still in
    /// use.
    pub fn is_erased(&self) -> bool {
        self.oldest_version == Tso::MAX
    }

    pub fn erase(&mut self) {
        *self = Self {
            version: self.version,
            oldest_version: Tso::MAX,
            assigned_at: self.assigned_at,
            dropped: self.dropped,
            ..Self::default()
        };
    }

    /// Notes that the feed entry at `tso` needs the tablet on this backend, which undoes any
    /// earlier drop. Returns false if a later drop has already erased the tablet.
    pub fn assign(&mut self, tso: Tso) -> bool {
        if self.dropped.is_some_and(|dropped| dropped >= tso) {
            return !self.is_erased();
        }
        if self.is_erased() {
            *self = Self::default();
        }
        (self.assigned_at, self.dropped) = (self.assigned_at.max(tso), None);
        true
    }

    /// Notes that at `tso` retention purged the records up to `through`. They stay readable until
    /// the oldest snapshot passes `tso`.
    pub fn purge_binlog(&mut self, tso: Tso, through: Tso) {
        let known = self
            .pending_purges
            .back()
            .map_or(self.purged_through, |last| last.1);
        if through > known && !self.is_erased() {
            self.pending_purges.push_back((tso, through));
        }
    }

    /// Fails if any records in the range may have been purged.
    pub fn check_kept(&self, tso_range: TsoRange) -> Result<()> {
        if tso_range.after < self.purged_through.min(tso_range.through) {
            bail!(
                Unavailable,
                "the snapshot is too old: binlog records up to version {} are no longer kept",
                self.purged_through
            );
        }
        Ok(())
    }

    /// Lists every segment but the indexes. One that serves as both data and binlog is listed more
    /// than once.
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        let runs = self.stored_runs.iter().chain(&self.recent_runs);
        let parts = self.parts.iter().map(|part| &part.segment);
        parts.chain(runs.flat_map(BinlogRun::segments))
    }

    /// Lists each stored segment once, the indexes too.
    pub fn files(&self) -> impl Iterator<Item = &Segment> {
        let files = self.segments().filter(|segment| segment.is_file());
        (files.unique_by(|file| file.id())).chain(self.index_segments())
    }

    pub fn live_rows(&self) -> u64 {
        self.parts.iter().map(DataPart::live_rows).sum()
    }

    /// The size of the tablet, its indexes and its binlog, in files and in memory.
    pub fn bytes(&self) -> u64 {
        self.files().map(Segment::file_bytes).sum::<u64>() + self.heap_bytes() as u64
    }

    /// The part of [`Self::bytes`] that only the binlog needs.
    pub fn binlog_bytes(&self) -> u64 {
        let bytes = |part: &DataPart| part.segment.file_bytes() + part.segment.heap_bytes() as u64;
        let index_bytes: u64 = self.index_segments().map(Segment::file_bytes).sum();
        self.bytes() - index_bytes - self.parts.iter().map(bytes).sum::<u64>()
    }

    /// Fails if the rows of `version` may no longer be kept.
    pub fn check_readable(&self, version: Tso) -> Result<()> {
        if Tso::ZERO < version && version < self.oldest_version {
            bail!(
                Unavailable,
                "the snapshot at version {version} is too old: its rows are no longer kept"
            );
        }
        Ok(())
    }

    /// Returns the parts as a reader of `version` sees them. It may block to load files.
    pub fn parts_at(&self, version: Tso) -> Result<Vec<DataPart>> {
        self.check_readable(version)?;
        let parts = self.parts.iter().filter(|part| part.span.first <= version);
        parts.map(|part| part.as_of(version)).collect()
    }

    /// Returns the parts at a version with a transaction's uncommitted writes merged in, so that
    /// the transaction can read them. The state itself is not changed.
    pub fn overlay(
        &self,
        version: Tso,
        tablet: TabletId,
        schema: &TableSchema,
        writes: &[Arc<StagedRows>],
        context: ApplyContext,
    ) -> Result<Vec<DataPart>> {
        let mut parts = self.parts_at(version)?;
        let commit = ResolvedCommit {
            tablet,
            tso: Tso::MAX,
            schema,
            writes,
            recording: BinlogRecording::Off,
            tombstones_expired: self.tombstones_expired,
            grouped: &[],
            segment_bytes: context.memtable_bytes,
            merges_small_runs: false,
        };
        merge(&mut parts, &commit, &mut context.segment_writer())?;
        Ok(parts)
    }

    /// Returns the binlog runs that may have records in a TSO range.
    pub fn runs_in(&self, tso_range: TsoRange) -> Vec<BinlogRun> {
        let is_over = |run: &BinlogRun| run.span.last <= tso_range.after;
        let stored = &self.stored_runs[self.stored_runs.partition_point(is_over)..];
        let runs = stored.iter().chain(&self.recent_runs);
        let runs = runs.filter(|run| !is_over(run) && run.span.first <= tso_range.through);
        runs.cloned().collect()
    }

    /// Switches to a new schema. The memtable is spilled first, so that it never has to merge rows
    /// with different columns.
    pub fn alter(
        &mut self,
        schema: &Arc<TableSchema>,
        tso: Tso,
        segments: &SegmentStore,
    ) -> Result<()> {
        if self.schema.as_ref() != Some(schema) {
            self.spill(segments)?;
            (self.schema, self.altered) = (Some(schemas::intern(schema)), tso);
            self.set_indexes(TabletIndexes {
                since: tso,
                columns: schema.index_columns(),
            });
        }
        Ok(())
    }

    /// Applies one commit, or a [group](super::group) of them, whose rows are `writes`. After an
    /// error the state is half changed, and must not be used.
    pub fn apply(
        &mut self,
        commits: &[(Tso, &TabletCommit)],
        writes: &[Arc<StagedRows>],
        context: ApplyContext,
    ) -> Result<()> {
        let ((first_tso, first), (tso, _)) = (commits[0], commits[commits.len() - 1]);
        if let Some(schema) = &first.schema {
            self.alter(schema, first_tso, context.segments)?;
        }
        let (tablet, schema) = (first.tablet, self.schema.clone());
        let schema = &*schema.ok_or_else(|| error!(Damaged, "tablet {tablet} has no schema"))?;
        let mut grouped = Vec::new();
        for (tso, commit) in commits {
            let expired = commit.tombstones_expired.unwrap_or_default();
            self.tombstones_expired = self.tombstones_expired.max(expired);
            grouped.extend((commits.len() > 1).then_some((*tso, self.tombstones_expired)));
        }
        let commit = ResolvedCommit {
            tablet,
            tso,
            schema,
            writes,
            recording: match first.keeps_before_images {
                true => BinlogRecording::RecordsAndBeforeImages,
                false => schema.recording,
            },
            tombstones_expired: self.tombstones_expired,
            grouped: &grouped,
            segment_bytes: context.memtable_bytes,
            merges_small_runs: true,
        };
        let records = merge(&mut self.parts, &commit, &mut context.segment_writer())?;
        self.recent_runs.extend(records);
        for part in &mut self.parts {
            part.compute_key_range(schema)?;
        }
        self.version = tso;
        if self.heap_bytes() >= context.memtable_bytes || context.must_spill(|| self.footprint()) {
            return self.spill(context.segments);
        }
        merge_tier(&mut self.parts, schema, context.merged_bytes_max)?;
        merge_tier(&mut self.recent_runs, schema, context.merged_bytes_max)
    }

    /// Moves the memtable into files.
    pub fn spill(&mut self, segments: &SegmentStore) -> Result<()> {
        let Some(schema) = &self.schema else {
            return Ok(());
        };
        merge_from(&mut self.parts, 0, schema)?;
        for part in &mut self.parts {
            part.segment = segments.spill(&part.segment)?;
            part.compute_key_range(schema)?;
        }
        if self.recent_runs.is_empty() {
            return Ok(());
        }
        merge_from(&mut self.recent_runs, 0, schema)?;
        self.recent_runs.sort_by_key(|run| run.span.last);
        let stored_runs = Arc::make_mut(&mut self.stored_runs);
        for mut run in self.recent_runs.drain(..) {
            run.rows = segments.spill(&run.rows)?;
            if let Some(before) = &mut run.before {
                *before = segments.spill(before)?;
            }
            stored_runs.push(run);
        }
        Ok(())
    }

    /// Drops what only snapshots older than `oldest_snapshot` could read. Returns whether that
    /// released any segment or record, or erased the tablet.
    pub fn trim_history(&mut self, oldest_snapshot: Tso) -> bool {
        if self
            .dropped
            .is_some_and(|dropped| dropped <= oldest_snapshot)
            && !self.is_erased()
        {
            self.erase();
            return true;
        }
        for part in &mut self.parts {
            self.oldest_version = self.oldest_version.max(part.trim_history(oldest_snapshot));
        }
        let count = self.parts.len();
        self.parts.retain(|part| !part.is_obsolete());
        self.apply_purges(oldest_snapshot) || self.parts.len() < count
    }

    fn apply_purges(&mut self, oldest_snapshot: Tso) -> bool {
        let was_purged = self.purged_through;
        while let Some(&(tso, through)) = self.pending_purges.front()
            && tso <= oldest_snapshot
        {
            self.purged_through = through;
            self.pending_purges.pop_front();
        }
        let purged_through = self.purged_through;
        if purged_through > was_purged {
            Arc::make_mut(&mut self.stored_runs).retain(|run| run.span.last > purged_through);
            self.recent_runs
                .retain(|run| run.span.last > purged_through);
        }
        purged_through > was_purged
    }

    /// The memory that the memtable takes, including the overhead of its arrays.
    pub fn footprint(&self) -> usize {
        self.recent_segments().map(Segment::footprint).sum()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.recent_segments().map(Segment::heap_bytes).sum()
    }

    /// Lists the segments that may be in memory.
    fn recent_segments(&self) -> impl Iterator<Item = &Segment> {
        let parts = self.parts.iter().map(|part| &part.segment);
        parts.chain(self.recent_runs.iter().flat_map(BinlogRun::segments))
    }
}

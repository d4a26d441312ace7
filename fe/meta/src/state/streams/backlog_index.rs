//! Finds the partitions in which a stream has something to consume, without looking at the others.
//!
//! A stream is *caught up* in a partition if its offset is at the head, and it has no initial rows
//! pending and no unacknowledged batch there. Each stream has a *mark*, which is the TSO at which
//! its partitions were last checked, and a set of those in which it was then behind. It can since
//! have fallen behind only in the partitions that were written from the mark on, which a list of
//! tablets by version gives. Consuming checks those and moves the mark, so a write costs the same
//! however many streams its table has.
//!
//! The index is not stored, and a frontend that has loaded its state has later marks than one that
//! has applied every entry. So the index only names candidates, and the offsets decide.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_types::partition::{Partition, Partitioning};
use freshet_types::{PartitionId, StreamId, TableId, TabletId, Tso};
use imbl::{OrdMap, OrdSet};
use itertools::Itertools;

use super::offset::StreamPosition;
use crate::state::MetaState;
use crate::state::catalog::Table;

#[derive(Clone, Debug, Default)]
pub(crate) struct BacklogIndex {
    /// The tablets of partitioned tables by version.
    written: OrdSet<(TableId, Tso, TabletId)>,
    /// Every stream, by its table, with its mark.
    marks: OrdMap<(TableId, StreamId), Tso>,
    /// Includes each retired partition in which the stream has an offset, and each partition whose
    /// initial rows are pending.
    behind: OrdSet<(StreamId, PartitionId)>,
}

/// Two indexes of equal states give the same answers, whatever their marks.
impl PartialEq for BacklogIndex {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl BacklogIndex {
    /// Notes that a tablet's version has moved from `old` to `new`.
    pub fn note_write(&mut self, table: &Table, tablet: TabletId, old: Tso, new: Tso) {
        if table.definition.partitioning != Partitioning::None && new != Tso::ZERO {
            self.written.remove(&(table.id, old, tablet));
            self.written.insert((table.id, new, tablet));
        }
    }

    pub fn forget_tablet(&mut self, table: TableId, tablet: TabletId, version: Tso) {
        self.written.remove(&(table, version, tablet));
    }

    pub fn set_behind(&mut self, stream: StreamId, partition: PartitionId, is_behind: bool) {
        match is_behind {
            true => self.behind.insert((stream, partition)),
            false => self.behind.remove(&(stream, partition)),
        };
    }

    /// The partitions in which a stream was behind at its mark, and those retired since.
    pub fn behind(&self, stream: StreamId) -> impl Iterator<Item = PartitionId> + use<'_> {
        let keys = (stream, PartitionId(0))..=(stream, PartitionId(u64::MAX));
        self.behind.range(keys).map(|(_, partition)| *partition)
    }

    pub fn streams_on(&self, table: TableId) -> impl Iterator<Item = StreamId> + use<'_> {
        let keys = (table, StreamId(0))..=(table, StreamId(u64::MAX));
        self.marks.range(keys).map(|((_, stream), _)| *stream)
    }

    /// None of the stream's offsets has moved after this TSO.
    pub fn mark(&self, table: TableId, stream: StreamId) -> Tso {
        self.marks[&(table, stream)]
    }

    pub fn forget_stream(&mut self, table: TableId, stream: StreamId) {
        self.marks.remove(&(table, stream));
        for partition in self.clone().behind(stream) {
            self.set_behind(stream, partition, false);
        }
    }

    /// The positions of the table's partitions that may have been written since a stream's mark.
    /// The commit that set the mark counts, since its writes come after its offset moves.
    fn written_since_mark(&self, table: &Table, stream: StreamId) -> BTreeSet<usize> {
        (self.written_from(table, self.mark(table.id, stream))).collect()
    }

    /// The positions of the partitions that may have been written at or after `tso`, some of them
    /// more than once.
    fn written_from<'a>(&'a self, table: &'a Table, tso: Tso) -> impl Iterator<Item = usize> {
        let is_whole = table.definition.partitioning == Partitioning::None;
        let first = (table.id, tso, TabletId(0));
        let last = (table.id, Tso::MAX, TabletId(u64::MAX));
        let tablets = self.written.range(first..=last);
        let places = tablets.filter_map(|(_, _, tablet)| table.partitions.place_of(*tablet));
        let whole = (0..table.partitions.len()).take_while(move |_| is_whole);
        whole.chain(places.map(|(position, _)| position))
    }
}

impl MetaState {
    /// The partitions that a commit after `tso` wrote to, in no order.
    pub fn partitions_written_after<'a>(
        &'a self,
        table: &'a Table,
        tso: Tso,
    ) -> impl Iterator<Item = &'a Arc<Partition>> {
        let positions = self.backlog_index.written_from(table, tso.next()).unique();
        let candidates = positions.map(|at| &table.partitions[at]);
        candidates.filter(move |partition| self.last_write(partition) > Some(tso))
    }

    /// The partitions of a stream's table in which it is not caught up, in order of their bounds.
    /// Retired partitions are not included.
    pub fn partitions_behind<'a>(
        &self,
        stream: StreamId,
        table: &'a Table,
    ) -> Vec<&'a Arc<Partition>> {
        let mut positions = self.backlog_index.written_since_mark(table, stream);
        let known = self.backlog_index.behind(stream);
        positions.extend(known.filter_map(|id| table.partitions.position_of(id)));
        let candidates = positions.into_iter().map(|at| &table.partitions[at]);
        candidates
            .filter(|partition| !self.is_caught_up(stream, partition))
            .collect()
    }

    /// Checks every partition of a stream, and sets its mark.
    pub(crate) fn index_stream(&mut self, stream: StreamId) {
        let table = self.streams[&stream].table;
        let mut index = std::mem::take(&mut self.backlog_index);
        index.forget_stream(table, stream);
        index.marks.insert((table, stream), self.last_tso());
        let live = self.tables.get(&table).into_iter();
        let live = live.flat_map(|table| &table.partitions);
        let live = live.filter(|partition| !self.is_caught_up(stream, partition));
        let retired = self.retired_partitions(table).map(|it| &it.partition);
        let retired = retired.filter(|it| self.offsets.contains_key(&(stream, it.id)));
        for partition in live.chain(retired) {
            index.set_behind(stream, partition.id, true);
        }
        self.backlog_index = index;
    }

    /// Checks the partitions whose offsets this commit has `moved`, and those that were written
    /// since the stream's mark. Then moves the mark to this commit.
    pub(super) fn advance_mark(
        &mut self,
        stream: StreamId,
        moved: impl Iterator<Item = PartitionId>,
    ) {
        let Some(table) = self.tables.get(&self.streams[&stream].table).cloned() else {
            return;
        };
        let written = self.backlog_index.written_since_mark(&table, stream);
        let written = written.into_iter().map(|at| table.partitions[at].id);
        for id in moved.chain(written) {
            let is_behind = match table.partitions.position_of(id) {
                Some(at) => !self.is_caught_up(stream, &table.partitions[at]),
                None => self.offsets.contains_key(&(stream, id)),
            };
            self.backlog_index.set_behind(stream, id, is_behind);
        }
        let tso = self.last_tso();
        self.backlog_index.marks.insert((table.id, stream), tso);
    }

    pub(super) fn is_caught_up(&self, stream: StreamId, partition: &Partition) -> bool {
        let offset = self.offset(stream, partition.id);
        offset.position == StreamPosition::caught_up(self.head(partition))
            && offset.delivered.is_none()
    }
}

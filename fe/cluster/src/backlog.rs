//! Counts the records that a stream has yet to consume, for reads, jobs and monitoring. The
//! metadata alone cannot tell, because a partition's head also moves for a write that leaves no
//! record, such as one that loses on the sequence column. So the backends are asked.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_api::backend::RecordCounts;
use freshet_meta::{MetaSnapshot, RetiredPartition, Stream, StreamPosition, Table};
use freshet_types::partition::{Partition, PartitionBounds};
use freshet_types::{PartitionId, Result, StreamId, Tso};

use crate::ClusterManager;
use crate::record_counter::RecordCounter;

/// What a stream has yet to consume in one snapshot: for each partition, the TSO range from the
/// stream's position up to the partition's head. A partition in which the stream is caught up may
/// be left out.
#[derive(Clone)]
pub struct StreamBacklog {
    snapshot: MetaSnapshot,
    stream: Arc<Stream>,
    table: Arc<Table>,
    /// The table's partitions in order of their bounds, and then the retired ones.
    pub starts: Vec<(Arc<Partition>, StreamPosition)>,
    /// Initial rows count as one commit with this TSO, which is the latest head among the
    /// partitions whose initial rows are pending.
    pub initial_rows_at: Tso,
    /// Whether the backlog covers the whole table, and was not narrowed to some partitions.
    pub is_whole: bool,
}

impl StreamBacklog {
    /// Returns the backlog of the partitions in which the stream is behind, and of the retired
    /// partitions whose removal it has yet to consume.
    pub fn of(snapshot: &MetaSnapshot, stream: StreamId) -> Result<Self> {
        let state = &snapshot.state;
        let stream = state.stream(stream)?;
        let table = state.table(stream.table)?;
        let start = |partition: &Arc<Partition>| {
            (
                partition.clone(),
                state.offset(stream.id, partition.id).position,
            )
        };
        let behind = state.partitions_behind(stream.id, table);
        let mut starts: Vec<_> = behind.into_iter().map(start).collect();
        let with_initial_rows = starts
            .iter()
            .filter(|(_, start)| *start == StreamPosition::InitialRowsPending);
        let initial_rows_at = with_initial_rows
            .filter_map(|(partition, _)| state.head(partition))
            .max();
        starts.extend(
            state
                .unconsumed_retired_partitions(stream)
                .map(|it| start(&it.partition)),
        );
        Ok(Self {
            snapshot: snapshot.clone(),
            stream: stream.clone(),
            table: table.clone(),
            initial_rows_at: initial_rows_at.unwrap_or_default(),
            is_whole: true,
            starts,
        })
    }

    /// Adds the partitions in which the stream is caught up. Call this before [`Self::narrow`].
    pub fn list_every_partition(&mut self) {
        self.replace_live(self.table.clone().partitions.iter());
    }

    /// The partitions whose changes must wait for an unacknowledged batch: those that have such a
    /// batch, and those that overlap them directly or through others.
    pub fn overlapping_delivered(&self) -> BTreeSet<PartitionId> {
        if !self.has_delivered() {
            return BTreeSet::new();
        }
        let mut backlog = self.clone();
        // Only retired partitions overlap others, and one with no backlog can link two of them.
        if self.starts.iter().any(|(it, _)| self.retired(it).is_some()) {
            backlog.list_every_partition();
        }
        backlog.overlapping(|partition| self.delivered(partition).is_some())
    }

    /// Keeps only the partitions that have the same bounds as one of `named`. It matches by bounds
    /// because `named` may come from a later state, in which a partition has been renamed or
    /// truncated.
    ///
    /// It also keeps the retired partitions that overlap them, directly or through one another, so
    /// that a key's delete is never consumed after its later changes.
    pub fn narrow(&mut self, named: Option<&[Arc<Partition>]>) {
        let Some(named) = named else { return };
        self.is_whole = false;
        let live = self.table.partitions.clone();
        let search =
            |named: &Arc<Partition>| live.binary_search_by(|it| it.bounds.cmp(&named.bounds));
        let positions: BTreeSet<_> = named.iter().flat_map(search).collect();
        self.replace_live(positions.into_iter().map(|position| &live[position]));
        let is_named = |partition: &Partition| {
            let first = named.partition_point(|other| other.bounds < partition.bounds);
            let mut alike = named[first..]
                .iter()
                .take_while(|other| other.bounds == partition.bounds);
            match self.retired(partition) {
                Some(_) => alike.any(|other| other.id == partition.id),
                None => {
                    alike.any(|other| self.retired(other).is_none() || other.name == partition.name)
                }
            }
        };
        let named = self
            .starts
            .iter()
            .map(|(it, _)| it)
            .filter(|it| is_named(it));
        let named: BTreeSet<_> = named.map(|it| it.id).collect();
        let starts = std::mem::take(&mut self.starts).into_iter();
        let starts = starts.filter(|(it, _)| self.retired(it).is_some() || named.contains(&it.id));
        self.starts = starts.collect();
        let kept = self.overlapping(|partition| named.contains(&partition.id));
        self.starts
            .retain(|(partition, _)| kept.contains(&partition.id));
    }

    /// Lists these of the table's partitions, and keeps the retired ones.
    fn replace_live<'a>(&mut self, live: impl Iterator<Item = &'a Arc<Partition>>) {
        let state = &self.snapshot.state;
        let live = live.map(|it| (it.clone(), state.offset(self.stream.id, it.id).position));
        let retired = self
            .starts
            .iter()
            .filter(|(it, _)| self.retired(it).is_some());
        self.starts = live.chain(retired.cloned()).collect();
    }

    /// Returns the same stream's backlog in the given partitions only.
    pub fn only(&self, partitions: &[Arc<Partition>]) -> Self {
        let state = &self.snapshot.state;
        let start =
            |it: &Arc<Partition>| (it.clone(), state.offset(self.stream.id, it.id).position);
        Self {
            snapshot: self.snapshot.clone(),
            stream: self.stream.clone(),
            table: self.table.clone(),
            starts: partitions.iter().map(start).collect(),
            initial_rows_at: self.initial_rows_at,
            is_whole: false,
        }
    }

    pub fn retired(&self, partition: &Partition) -> Option<&Arc<RetiredPartition>> {
        self.snapshot
            .state
            .retired_partition(self.table.id, partition.id)
    }

    /// The end of the batch of this partition that a client was sent but has not acknowledged.
    pub fn delivered(&self, partition: &Partition) -> Option<Tso> {
        self.snapshot
            .state
            .offset(self.stream.id, partition.id)
            .delivered
    }

    pub fn has_delivered(&self) -> bool {
        self.starts
            .iter()
            .any(|(partition, _)| self.delivered(partition).is_some())
    }

    /// Returns the chosen partitions, and those that overlap them directly or through others.
    fn overlapping(&self, is_chosen: impl Fn(&Partition) -> bool) -> BTreeSet<PartitionId> {
        let partitions = || self.starts.iter().map(|(partition, _)| partition);
        let groups =
            PartitionBounds::overlap_groups(&Vec::from_iter(partitions().map(|it| &it.bounds)));
        let members = || partitions().zip(&groups);
        let chosen: BTreeSet<_> = members()
            .filter(|(it, _)| is_chosen(it))
            .map(|(_, group)| group)
            .collect();
        members()
            .filter(|(_, group)| chosen.contains(group))
            .map(|(it, _)| it.id)
            .collect()
    }

    pub async fn has_records(&self, cluster: &ClusterManager) -> Result<bool> {
        // A delivered batch is empty if it ends where it starts, as happens for a partition that
        // had nothing to send.
        let is_sent = |(partition, start): &(Arc<Partition>, StreamPosition)| {
            self.delivered(partition) > start.tso()
        };
        Ok(self.starts.iter().any(is_sent) || self.count_records(cluster, 0).await?.records > 0)
    }

    /// Counts the backlog's records. No backend is asked for the binlog of a tablet that has not
    /// been written since the stream's position. Each removed row counts as a record, even if an
    /// overwrite wrote its key again.
    pub async fn count_records(
        &self,
        cluster: &ClusterManager,
        listed_max: u64,
    ) -> Result<RecordCounts> {
        let mut counter = RecordCounter::new(cluster, &self.snapshot.state, listed_max);
        for (partition, start) in &self.starts {
            let (after, retired) = (start.tso().unwrap_or_default(), self.retired(partition));
            if *start == StreamPosition::InitialRowsPending {
                if retired.is_none() {
                    counter.add_rows(&self.table, partition, self.initial_rows_at);
                }
                continue;
            }
            counter.add_records(partition, after);
            if let Some(removal) =
                retired.filter(|it| it.at > after && self.stream.sees_removed_rows())
            {
                counter.add_rows(&self.table, partition, removal.at);
            }
        }
        counter.total().await
    }
}

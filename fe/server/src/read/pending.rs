//! Counting what a stream has yet to consume. Only the backends can tell: a head also moves for a
//! write that leaves no record, such as one that loses on the sequence column.

use std::sync::Arc;

use freshet_common::backend::{Backend, Scan, Source};
use freshet_common::count::{Census, Count};
use freshet_common::{Result, StreamId, TabletId, Tso, failover};
use freshet_meta::{Partition, Position, State, Table};
use futures::{StreamExt, TryStreamExt, stream};

use crate::node::{Node, Snapshot};

const TABLETS_AT_ONCE: usize = 32;

/// Some partitions' windows, each from a position up to the partition's head in a snapshot.
#[derive(Clone)]
pub struct Windows {
    snapshot: Snapshot,
    table: Arc<Table>,
    pub starts: Vec<(Arc<Partition>, Position)>,
    /// Initial rows count as one commit, with this TSO: the latest head of those that owe them.
    pub initial_rows_at: Tso,
}

impl Windows {
    /// Those of all the partitions of the stream's base table.
    pub fn of(snapshot: &Snapshot, stream: StreamId) -> Result<Self> {
        let state = &snapshot.state;
        let table = state.table(state.stream(stream)?.table)?;
        let start = |partition: &Arc<Partition>| {
            (
                partition.clone(),
                state.offset(stream, partition.id).position,
            )
        };
        let starts: Vec<_> = table.partitions.iter().map(start).collect();
        let owing = starts
            .iter()
            .filter(|(_, start)| *start == Position::OwesInitialRows);
        let heads = owing.filter_map(|(partition, _)| state.head(partition));
        Ok(Self {
            snapshot: snapshot.clone(),
            table: table.clone(),
            initial_rows_at: heads.max().unwrap_or_default(),
            starts,
        })
    }

    /// Keeps the partitions that stand where one of these does. They may be of a later state, in
    /// which a partition has been renamed or truncated.
    pub fn narrow(&mut self, named: Option<&[Arc<Partition>]>) {
        if let Some(named) = named {
            let is_named = |partition: &Partition| {
                let found = named.binary_search_by(|other| other.bounds.cmp(&partition.bounds));
                found.is_ok()
            };
            self.starts.retain(|(partition, _)| is_named(partition));
        }
    }

    pub fn one_by_one(mut self) -> impl Iterator<Item = Self> {
        let starts = std::mem::take(&mut self.starts).into_iter();
        starts.map(move |start| Self {
            starts: vec![start],
            ..self.clone()
        })
    }

    pub async fn have_records(&self, node: &Node) -> Result<bool> {
        Ok(self.census(node, 0).await?.records > 0)
    }

    /// It asks no backend about a tablet that has not been written since its start.
    pub async fn census(&self, node: &Node, listed_max: u64) -> Result<Census> {
        let state = &self.snapshot.state;
        let mut counts = Vec::new();
        for (partition, start) in &self.starts {
            let tablets = state.tablets_of(partition);
            let written = tablets.filter(|(_, it)| it.version > start.tso().unwrap_or_default());
            counts.extend(written.map(|(id, _)| self.count(node, state, id, *start, listed_max)));
        }
        let mut counts = stream::iter(counts).buffer_unordered(TABLETS_AT_ONCE);
        let mut census = Census::default();
        while let Some(count) = counts.try_next().await? {
            census.add(count, listed_max);
        }
        Ok(census)
    }

    async fn count(
        &self,
        node: &Node,
        state: &State,
        id: TabletId,
        start: Position,
        listed_max: u64,
    ) -> Result<Census> {
        let tablet = state.tablet(id).expect("a partition's tablets exist");
        let replicas = node.backends.replicas(state, tablet)?;
        if start == Position::OwesInitialRows {
            let scan = Scan {
                tablet: id,
                version: tablet.version,
                schema: self.table.schema().clone(),
                source: Source::Rows { staged: Vec::new() },
                columns: Vec::new(),
                filters: Vec::new(),
            };
            let (mut batches, mut rows) = (failover::scan(replicas, scan).await?, 0);
            while let Some(batch) = batches.try_next().await? {
                rows += batch.num_rows() as u64;
            }
            return Ok(Census::of_commit(self.initial_rows_at, rows));
        }
        let count = Count {
            tablet: id,
            version: tablet.version,
            // Records that have been cleaned up may linger on a backend.
            after: start
                .tso()
                .max(self.table.earliest_version)
                .unwrap_or_default(),
            listed_max,
        };
        let ask = |replica: Arc<dyn Backend>| async move { replica.count(count).await };
        failover::ask_any(id, replicas, ask).await
    }
}

//! Staging one write: numbering its rows, and sending each to its tablet's replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int8Array, Int64Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use freshet_api::backend::{Backend, Write};
use freshet_api::frontend::Destination;
use freshet_env::memory::split;
use freshet_types::partition::{Datum, Partition, Replica, Tuple};
use freshet_types::schema::TableSchema;
use freshet_types::{
    BackendId, ColumnId, Error, Result, TableId, TabletId, Tso, WriteId, bail, error,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::buffer::RowBuffer;
use super::{PartitionFinder, Staged, Stager, Unplaced, bucket_of_each};

/// A larger batch is sent in pieces, so that no message or queue has to hold it whole.
const PIECE_BYTES_MAX: usize = 4 << 20;

/// What a writer needs to know of a table's definition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub table: TableId,
    pub name: String,
    pub schema: Arc<TableSchema>,
    pub partitioned_by: Vec<ColumnId>,
    /// The columns whose hash picks a row's bucket. With none, any bucket will do.
    pub hashed: Vec<ColumnId>,
    pub buckets: usize,
}

/// A writer's source of partitions, replicas and connections.
#[async_trait]
pub trait Placement: Send + Sync {
    /// The tablet must belong to a partition that the writer was given.
    fn destination(&self, tablet: TabletId) -> Destination;

    fn connect(&self, backend: BackendId) -> Result<Arc<dyn Backend>>;

    /// The partitions that hold any of these tuples, once AUTO PARTITION has made what it can.
    async fn partitions_for(&mut self, tuples: &BTreeSet<Tuple>) -> Result<Vec<Arc<Partition>>>;
}

/// Rows of a table's full width, and what each does to its key.
pub struct Rows {
    pub columns: Vec<ArrayRef>,
    pub actions: Int8Array,
}

pub struct TableWriter<P> {
    target: Arc<Target>,
    placement: P,
    /// Those that may be written, sorted by their bounds.
    partitions: Vec<Arc<Partition>>,
    /// The statement named its partitions, so no others are looked for.
    is_confined: bool,
    finder: PartitionFinder,
    buffer: RowBuffer,
    stager: Stager,
    batch_schema: SchemaRef,
    shares: BTreeMap<TabletId, Destination>,
    last_lsn: i64,
    /// Where the next batch goes in a table with no hashed columns.
    next_bucket: usize,
}

/// A write that a majority of each of its tablets' replicas holds.
pub struct Sealed {
    pub staged: Staged,
    pub deadline: Tso,
    /// Each tablet written, with the replicas that were sent its share.
    pub shares: BTreeMap<TabletId, Vec<Replica>>,
    pub last_lsn: i64,
}

impl<P: Placement> TableWriter<P> {
    /// Rows are numbered from after `last_lsn`.
    pub fn new(
        target: Arc<Target>,
        write: Write,
        placement: P,
        partitions: Vec<Arc<Partition>>,
        is_confined: bool,
        last_lsn: i64,
    ) -> Self {
        Self {
            target,
            placement,
            finder: finder_of(&partitions),
            partitions,
            is_confined,
            batch_schema: write.batch_schema(),
            next_bucket: write.id.0 as usize,
            buffer: RowBuffer::default(),
            stager: Stager::new(write),
            shares: BTreeMap::new(),
            last_lsn,
        }
    }

    pub fn id(&self) -> WriteId {
        self.stager.write().id
    }

    pub async fn write(&mut self, rows: Rows) -> Result<()> {
        let count = rows.actions.len();
        let target = self.target.clone();
        let pick = |ids: &[ColumnId]| -> Vec<ArrayRef> {
            let positions = ids.iter().filter_map(|id| target.schema.position(*id));
            positions
                .map(|position| rows.columns[position].clone())
                .collect()
        };
        let partition_columns = pick(&target.partitioned_by);
        let partitions = loop {
            match self.finder.partition_of_each(&partition_columns, count)? {
                Ok(partitions) => break partitions,
                Err(Unplaced(tuples)) => self.add_partitions(&tuples).await?,
            }
        };
        let buckets = match target.hashed.as_slice() {
            [] => {
                self.next_bucket = self.next_bucket.wrapping_add(1);
                vec![self.next_bucket % target.buckets; count]
            }
            hashed => bucket_of_each(&pick(hashed), count, target.buckets),
        };
        let slots = partitions
            .iter()
            .zip(buckets)
            .map(|(partition, bucket)| partition * target.buckets + bucket);
        let mut columns = rows.columns;
        columns.push(Arc::new(rows.actions));
        self.send(columns, slots.collect()).await
    }

    /// Each row that fits none of the partitions found so far, with its error.
    pub fn unplaced(&self, rows: &Rows) -> Result<Vec<(usize, Error)>> {
        let ids = self.target.partitioned_by.iter();
        let positions = ids.filter_map(|id| self.target.schema.position(*id));
        let columns = positions.map(|position| Datum::all_of(&rows.columns[position]));
        let columns: Vec<_> = columns.try_collect()?;
        let unplaced = (0..rows.actions.len()).filter_map(|row| {
            let tuple: Tuple = columns.iter().map(|column| column[row].clone()).collect();
            let is_unplaced = self.finder.find(&tuple).is_none();
            is_unplaced.then(|| (row, self.no_partition(&[tuple].into())))
        });
        Ok(unplaced.collect())
    }

    /// Removes rows of a Duplicate Key table. The columns are their keys, TSOs and LSNs.
    pub async fn remove(&mut self, columns: Vec<ArrayRef>, tablets: &Int64Array) -> Result<()> {
        let all = self.partitions.iter().flat_map(|one| &one.tablets);
        let wanted: BTreeSet<_> = tablets.values().iter().dedup().collect();
        let slots = all.enumerate().map(|(slot, id)| (id.0 as i64, slot));
        let slots: BTreeMap<_, _> = slots.filter(|(id, _)| wanted.contains(id)).collect();
        self.send(
            columns,
            tablets.values().iter().map(|id| slots[id]).collect(),
        )
        .await
    }

    /// Waits until the write is durable, and gives the placement back.
    pub async fn seal(mut self) -> Result<(Sealed, P)> {
        self.flush().await?;
        let shares = self.shares.into_iter();
        let sealed = Sealed {
            deadline: self.stager.write().deadline,
            staged: Box::pin(self.stager.seal()).await?,
            shares: shares.map(|(id, sent)| (id, sent.replicas)).collect(),
            last_lsn: self.last_lsn,
        };
        Ok((sealed, self.placement))
    }

    /// A slot is a partition's index times the bucket count, plus a bucket.
    async fn send(&mut self, mut columns: Vec<ArrayRef>, slots: Vec<usize>) -> Result<()> {
        let first_lsn = self.last_lsn + 1;
        self.last_lsn += slots.len() as i64;
        columns.push(Arc::new(Int64Array::from_iter_values(
            first_lsn..=self.last_lsn,
        )));
        let batch = RecordBatch::try_new(self.batch_schema.clone(), columns)?;
        let (buckets, mut start) = (self.target.buckets, 0);
        for (piece, bytes) in split(batch, PIECE_BYTES_MAX) {
            let slots = &slots[start..][..piece.num_rows()];
            start += slots.len();
            let tablet = |slot: usize| self.partitions[slot / buckets].tablets[slot % buckets];
            let shares = group_rows(slots).into_iter();
            let shares = shares.map(|(slot, rows)| (tablet(slot), rows));
            self.buffer.push(piece, bytes, shares);
            if self.buffer.is_due() {
                self.flush().await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let placement = &self.placement;
        for share in self.buffer.take()? {
            let (id, rows) = share?;
            let destination = self.shares.entry(id);
            let destination = destination.or_insert_with(|| placement.destination(id));
            let connect = |backend| placement.connect(backend);
            (self.stager.send(id, &destination.homes, connect, rows)).await?;
        }
        Ok(())
    }

    /// Known partitions stay as they are, so that if one was truncated meanwhile the commit notices.
    async fn add_partitions(&mut self, tuples: &BTreeSet<Tuple>) -> Result<()> {
        let found = match self.is_confined {
            true => Vec::new(),
            false => self.placement.partitions_for(tuples).await?,
        };
        if found.is_empty() {
            return Err(self.no_partition(tuples));
        }
        self.partitions.extend(found);
        self.partitions.sort_by(|a, b| a.bounds.cmp(&b.bounds));
        self.finder = finder_of(&self.partitions);
        if tuples.iter().all(|tuple| self.finder.find(tuple).is_none()) {
            bail!(
                Conflict,
                "The partitions of table '{}' changed during the write",
                self.target.name
            );
        }
        Ok(())
    }

    fn no_partition(&self, tuples: &BTreeSet<Tuple>) -> Error {
        let Target { schema, name, .. } = &*self.target;
        let ids = self.target.partitioned_by.iter();
        let columns = ids.filter_map(|id| schema.column(*id));
        let values = columns.zip(tuples.first().into_iter().flatten());
        let values = values.map(|(column, value)| {
            format!("{} = {}", column.name, value.display(column.column_type))
        });
        let scope = match self.is_confined {
            true => "the named partitions of table",
            false => "table",
        };
        error!(
            NoPartition,
            "There is no partition for this tuple in {scope} '{name}': {}",
            values.format(", ")
        )
    }
}

fn finder_of(partitions: &[Arc<Partition>]) -> PartitionFinder {
    PartitionFinder::new(partitions.iter().map(|partition| &partition.bounds))
}

/// The rows of each slot that has any, in their order.
fn group_rows(slots: &[usize]) -> Vec<(usize, Vec<u32>)> {
    let Some((lowest, highest)) = slots.iter().minmax().into_option() else {
        return Vec::new();
    };
    if highest - lowest > slots.len() {
        return slots
            .iter()
            .copied()
            .zip(0..)
            .into_group_map()
            .into_iter()
            .collect();
    }
    let mut groups = vec![Vec::new(); highest - lowest + 1];
    for (slot, row) in slots.iter().zip(0..) {
        groups[slot - lowest].push(row);
    }
    (*lowest..)
        .zip(groups)
        .filter(|(_, rows)| !rows.is_empty())
        .collect()
}

//! Staging one write: numbering its rows, and sending each to its tablet's replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int8Array, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::SchemaRef;
use freshet_common::backend::{Write, WriteKind};
use freshet_common::partition::Tuple;
use freshet_common::write::{Homes, PartitionFinder, Stager, Unplaced, bucket_of_each};
use freshet_common::{ColumnId, Error, ErrorKind, Result, TabletId, WriteId, error};
use freshet_meta::{Change, Command, Commit, Partition, Replica, State, Table, Tablet};
use itertools::Itertools;

use crate::ddl;
use crate::node::{Node, Snapshot};
use crate::transaction::{PendingWrite, Transaction};

/// How long a statement's rows may wait for their commit.
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(3600);

/// Rows of a table's full width, and what each does to its key.
pub struct Rows {
    pub columns: Vec<ArrayRef>,
    pub actions: Int8Array,
}

pub struct TableWriter {
    node: Arc<Node>,
    table: Arc<Table>,
    /// Each partition that may be written, with a state that knows its tablets.
    partitions: Vec<(Arc<Partition>, Arc<State>)>,
    finder: PartitionFinder,
    new_partitions: NewPartitions,
    stager: Stager,
    batch_schema: SchemaRef,
    shares: BTreeMap<TabletId, (Homes, Vec<Replica>)>,
    snapshot: Snapshot,
    last_lsn: i64,
    /// Where the next batch goes in a table with no hashed columns.
    next_bucket: usize,
}

/// What happens when a row needs a partition that AUTO PARTITION would make.
enum NewPartitions {
    /// The statement named its partitions.
    Refused,
    /// They are committed at once, so that concurrent writers share them.
    Published,
    /// The table itself has not been committed, so they go with it.
    Private {
        state: Arc<State>,
        changes: Vec<Change>,
    },
}

impl TableWriter {
    /// `state` is the snapshot's, with any changes that have not been committed.
    #[allow(clippy::too_many_arguments)]
    pub fn new(
        node: &Arc<Node>,
        snapshot: &Snapshot,
        state: &Arc<State>,
        table: &Arc<Table>,
        partitions: Option<&[String]>,
        kind: WriteKind,
        timeout: Duration,
        last_lsn: i64,
    ) -> Result<Self> {
        let write = Write {
            id: WriteId::random(),
            deadline: state.last_tso().max(node.meta.now()).plus(timeout),
            schema: table.schema().clone(),
            kind,
        };
        let allowed = table.select_partitions(partitions)?;
        Ok(Self {
            node: node.clone(),
            table: table.clone(),
            finder: PartitionFinder::new(allowed.iter().map(|partition| &partition.bounds)),
            partitions: allowed
                .into_iter()
                .map(|partition| (partition, state.clone()))
                .collect(),
            new_partitions: partitions.map_or(NewPartitions::Published, |_| NewPartitions::Refused),
            batch_schema: write.batch_schema(),
            next_bucket: write.id.0 as usize,
            stager: Stager::new(write),
            shares: BTreeMap::new(),
            snapshot: snapshot.clone(),
            last_lsn,
        })
    }

    /// For a table that exists only in `state`.
    pub fn keep_new_partitions_private(&mut self, state: Arc<State>) {
        self.new_partitions = NewPartitions::Private {
            state,
            changes: Vec::new(),
        };
    }

    pub fn id(&self) -> WriteId {
        self.stager.write().id
    }

    pub async fn write(&mut self, rows: Rows) -> Result<()> {
        let count = rows.actions.len();
        let definition = self.table.definition.clone();
        let pick = |ids: &[ColumnId]| -> Vec<ArrayRef> {
            let positions = ids.iter().filter_map(|id| definition.schema.position(*id));
            positions
                .map(|position| rows.columns[position].clone())
                .collect()
        };
        let partition_columns = pick(definition.partitioning.columns());
        let partitions = loop {
            match self.finder.partition_of_each(&partition_columns, count)? {
                Ok(partitions) => break partitions,
                Err(Unplaced(tuples)) => self.add_partitions(&tuples).await?,
            }
        };
        let buckets = match definition.hashed.as_slice() {
            [] => {
                self.next_bucket = self.next_bucket.wrapping_add(1);
                vec![self.next_bucket % definition.buckets; count]
            }
            hashed => bucket_of_each(&pick(hashed), count, definition.buckets),
        };
        let slots = partitions
            .iter()
            .zip(buckets)
            .map(|(partition, bucket)| partition * definition.buckets + bucket);
        let mut columns = rows.columns;
        columns.push(Arc::new(rows.actions));
        self.send(columns, slots.collect()).await
    }

    /// Removes rows of a Duplicate Key table. The columns are their keys, TSOs and LSNs.
    pub async fn remove(&mut self, columns: Vec<ArrayRef>, tablets: &Int64Array) -> Result<()> {
        let all = self
            .partitions
            .iter()
            .flat_map(|(partition, _)| &partition.tablets);
        let wanted: BTreeSet<_> = tablets.values().iter().dedup().collect();
        let slots = all.enumerate().map(|(slot, id)| (id.0 as i64, slot));
        let slots: BTreeMap<_, _> = slots.filter(|(id, _)| wanted.contains(id)).collect();
        self.send(
            columns,
            tablets.values().iter().map(|id| slots[id]).collect(),
        )
        .await
    }

    /// Waits until the write is durable, and adds it to `work`. With `based_on`, it commits only
    /// if no one else has changed its rows since that snapshot.
    pub async fn finish(self, work: &mut Transaction, based_on: Option<Snapshot>) -> Result<()> {
        if let NewPartitions::Private { changes, .. } = self.new_partitions {
            work.changes.extend(changes);
        }
        work.last_lsn = self.last_lsn;
        let shares = self.shares.into_iter();
        work.writes.push(PendingWrite {
            deadline: self.stager.write().deadline,
            staged: Box::pin(self.stager.seal()).await?,
            table: self.table.id,
            shares: shares.map(|(id, (_, sent))| (id, sent)).collect(),
            _began: self.snapshot,
            based_on,
        });
        Ok(())
    }

    /// A slot is a partition's index times the bucket count, plus a bucket.
    async fn send(&mut self, mut columns: Vec<ArrayRef>, slots: Vec<usize>) -> Result<()> {
        let first_lsn = self.last_lsn + 1;
        self.last_lsn += slots.len() as i64;
        columns.push(Arc::new(Int64Array::from_iter_values(
            first_lsn..=self.last_lsn,
        )));
        let batch = RecordBatch::try_new(self.batch_schema.clone(), columns)?;
        let buckets = self.table.definition.buckets;
        for (slot, rows) in group_rows(&slots) {
            let share = match rows.len() == batch.num_rows() {
                true => batch.clone(),
                false => take_record_batch(&batch, &UInt32Array::from(rows))?,
            };
            let (partition, state) = &self.partitions[slot / buckets];
            let id = partition.tablets[slot % buckets];
            let (homes, _) = self.shares.entry(id).or_insert_with(|| {
                let tablet = state.tablet(id).expect("a partition's tablets exist");
                (homes_of(tablet), tablet.fed().collect())
            });
            let connect = |backend| self.node.backends.connect(state, backend);
            self.stager.send(id, homes, connect, share).await?;
        }
        Ok(())
    }

    /// Makes partitions for these tuples, or takes up those that another writer has just made.
    async fn add_partitions(&mut self, tuples: &BTreeSet<Tuple>) -> Result<()> {
        let state = match &self.new_partitions {
            NewPartitions::Refused => return Err(self.no_partition(tuples)),
            NewPartitions::Published => self.node.snapshot().await?.state,
            NewPartitions::Private { state, .. } => state.clone(),
        };
        if self.take_up_partitions(&state, tuples)? {
            return Ok(());
        }
        let table = state.table(self.table.id)?;
        let missing =
            ddl::automatic_partitions(table, tuples).ok_or_else(|| self.no_partition(tuples))?;
        let partitions = self.node.place(&table.definition, missing).await?;
        let changes = vec![Change::AddPartitions {
            table: table.id,
            partitions,
        }];
        let changed = Arc::new(state.with_changes(&changes)?);
        if let NewPartitions::Private {
            state,
            changes: private,
        } = &mut self.new_partitions
        {
            *state = changed;
            private.extend(changes);
            return Ok(());
        }
        match self
            .node
            .meta
            .propose(Command::Commit(Commit {
                changes,
                ..Commit::default()
            }))
            .await
        {
            // Another writer was quicker. The caller tries again, and finds its partitions.
            Err(error) if error.kind == ErrorKind::DuplicatePartition => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Adds those partitions of `state` that hold any of the tuples. Known partitions stay as they
    /// are, so that if one was truncated meanwhile the commit notices.
    fn take_up_partitions(&mut self, state: &Arc<State>, tuples: &BTreeSet<Tuple>) -> Result<bool> {
        let all = &state.table(self.table.id)?.partitions;
        let finder = PartitionFinder::new(all.iter().map(|partition| &partition.bounds));
        let found: BTreeSet<_> = tuples
            .iter()
            .filter_map(|tuple| finder.find(tuple))
            .collect();
        self.partitions.extend(
            found
                .iter()
                .map(|index| (all[*index].clone(), state.clone())),
        );
        self.partitions
            .sort_by(|(a, _), (b, _)| a.bounds.cmp(&b.bounds));
        self.finder = PartitionFinder::new(
            self.partitions
                .iter()
                .map(|(partition, _)| &partition.bounds),
        );
        if !found.is_empty() && tuples.iter().all(|tuple| self.finder.find(tuple).is_none()) {
            return Err(error!(
                Conflict,
                "The partitions of table '{}' changed during the write", self.table.name
            ));
        }
        Ok(!found.is_empty())
    }

    fn no_partition(&self, tuples: &BTreeSet<Tuple>) -> Error {
        let columns = self.table.definition.partition_columns();
        let values = columns.iter().zip(tuples.first().into_iter().flatten());
        let values = values.map(|(column, value)| {
            format!("{} = {}", column.name, value.display(column.column_type))
        });
        let scope = match self.new_partitions {
            NewPartitions::Refused => "the named partitions of table",
            _ => "table",
        };
        error!(
            NoPartition,
            "There is no partition for this tuple in {scope} '{}': {}",
            self.table.name,
            values.format(", ")
        )
    }
}

fn homes_of(tablet: &Tablet) -> Homes {
    let next = tablet.next_replicas().filter(|_| tablet.moving.is_some());
    Homes {
        present: tablet.replicas.iter().map(|r| r.backend).collect(),
        next: next.map(|replica| replica.backend).collect(),
    }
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

//! The metadata as a backup holds it: everything but what belongs to one cluster's nodes.

use std::sync::Arc;

use freshet_common::replica::Cut;
use freshet_common::{DatabaseId, PartitionId, StreamId, TableId, TabletId, WriteId};
use serde::{Deserialize, Serialize};

use super::{
    Account, DecidedLoad, Job, LabelUse, Object, Offset, Partition, Progress, Recycled,
    RecycledObject, RetiredPartition, Run, State, Stream, Table, Tablet,
};

/// One entry of one of the state's maps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Item {
    Database(String, DatabaseId),
    Name(DatabaseId, String, Object),
    Table(Arc<Table>),
    /// In a backup it has no replica.
    Tablet(TabletId, Tablet),
    Stream(Arc<Stream>),
    Offset(StreamId, PartitionId, Offset),
    Label(DatabaseId, String, LabelUse),
    Load(WriteId, DecidedLoad),
    Account(Arc<Account>),
    Job(Arc<Job>, Progress),
    Run(String, u64, Arc<Run>),
    Retired(TableId, Arc<RetiredPartition>),
    /// A table in the recycle bin has its other items too, but no name. A database there has the
    /// names of its objects, but none of its own.
    Recycled(Arc<Recycled>),
}

impl State {
    /// Databases come before tables, and tables before tablets.
    ///
    /// A backup lacks the rows of prepared loads. They count as aborted, so that their labels do
    /// not refuse a second try.
    pub fn items(&self) -> impl Iterator<Item = Item> + use<> {
        let mut state = self.clone();
        for load in self.prepared_loads.values() {
            state.decide(load, false);
        }
        // Exhaustive, so that a field cannot be added to the state and left out of backups.
        let Self {
            databases,
            names,
            tables,
            tablets,
            retired,
            recycle_bin,
            streams,
            offsets,
            labels,
            decided_loads,
            accounts,
            jobs,
            job_progress,
            job_runs,
            counters: _,
            backends: _,
            prepared_loads: _,
            feed: _,
            restored_items: _,
            outcomes: _,
        } = state;
        let homeless = |tablet| Tablet {
            replicas: Arc::new([]),
            moving: None,
            leaving: Vec::new(),
            revision: 0,
            ..tablet
        };
        let job = move |(name, job): (String, _)| Item::Job(job, job_progress[&name]);
        (databases
            .into_iter()
            .map(|(name, id)| Item::Database(name, id)))
        .chain(
            names
                .into_iter()
                .map(|((id, name), it)| Item::Name(id, name, it)),
        )
        .chain(tables.into_iter().map(|(_, table)| Item::Table(table)))
        .chain(
            tablets
                .into_iter()
                .map(move |(id, it)| Item::Tablet(id, homeless(it))),
        )
        .chain(
            retired
                .into_iter()
                .map(|(key, it)| Item::Retired(key.0, it)),
        )
        .chain(recycle_bin.into_iter().map(|(_, it)| Item::Recycled(it)))
        .chain(streams.into_iter().map(|(_, stream)| Item::Stream(stream)))
        .chain(
            offsets
                .into_iter()
                .map(|(key, it)| Item::Offset(key.0, key.1, it)),
        )
        .chain(
            labels
                .into_iter()
                .map(|(key, it)| Item::Label(key.0, key.1, it)),
        )
        .chain(decided_loads.into_iter().map(|(id, it)| Item::Load(id, it)))
        .chain(accounts.into_iter().map(|(_, it)| Item::Account(it)))
        .chain(jobs.into_iter().map(job))
        .chain(
            job_runs
                .into_iter()
                .map(|(key, it)| Item::Run(key.0, key.1, it)),
        )
    }

    /// Every id in this state is from 1 to this.
    pub fn last_id(&self) -> u64 {
        self.counters.last_id
    }

    /// What a backend needs to know to send one of this state's tablets as it stands here.
    pub fn cut(&self, tablet: &Tablet) -> Cut {
        Cut {
            version: tablet.version,
            schema: self.tables[&tablet.table].schema().clone(),
            cleaned: tablet.cleaned,
        }
    }
}

impl Item {
    /// Adds to each id. An empty cluster may have used the backup's ids for objects that it has
    /// dropped, and whose files and open transactions are still about.
    pub fn shift_ids(&mut self, by: u64) {
        match self {
            Self::Database(_, database) | Self::Label(database, ..) => database.0 += by,
            Self::Name(database, _, object) => {
                database.0 += by;
                match object {
                    Object::Table(table) => table.0 += by,
                    Object::Stream(stream) => stream.0 += by,
                    Object::View(_) => {}
                }
            }
            Self::Table(table) => {
                let table = Arc::make_mut(table);
                table.id.0 += by;
                table.database.0 += by;
                table
                    .partitions
                    .iter_mut()
                    .for_each(|it| shift_partition(it, by));
            }
            Self::Retired(table, retired) => {
                let retired = Arc::make_mut(retired);
                table.0 += by;
                shift_partition(&mut retired.partition, by);
                retired.overwritten_by.iter_mut().for_each(|id| id.0 += by);
            }
            Self::Recycled(recycled) => {
                let recycled = Arc::make_mut(recycled);
                recycled.database.0 += by;
                match &mut recycled.object {
                    RecycledObject::Database(jobs) => {
                        jobs.iter_mut().for_each(|(job, _)| shift_job(job, by))
                    }
                    RecycledObject::Table(table) => table.0 += by,
                    RecycledObject::Partition(table, partition) => {
                        table.0 += by;
                        shift_partition(partition, by);
                    }
                }
            }
            Self::Tablet(id, tablet) => {
                id.0 += by;
                tablet.table.0 += by;
            }
            Self::Stream(stream) => {
                let stream = Arc::make_mut(stream);
                stream.id.0 += by;
                stream.database.0 += by;
                stream.table.0 += by;
            }
            Self::Offset(stream, partition, _) => {
                stream.0 += by;
                partition.0 += by;
            }
            Self::Load(_, load) => {
                load.database.0 += by;
                load.table.0 += by;
            }
            Self::Job(job, _) => shift_job(job, by),
            Self::Account(_) | Self::Run(..) => {}
        }
    }
}

fn shift_partition(partition: &mut Arc<Partition>, by: u64) {
    let partition = Arc::make_mut(partition);
    partition.id.0 += by;
    partition.tablets.iter_mut().for_each(|id| id.0 += by);
}

fn shift_job(job: &mut Arc<Job>, by: u64) {
    let job = Arc::make_mut(job);
    let claimed = job
        .claims
        .iter_mut()
        .flatten()
        .map(|claim| &mut claim.database);
    claimed.chain(&mut job.database).for_each(|id| id.0 += by);
}

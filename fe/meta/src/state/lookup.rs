//! Reading the state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use freshet_types::{
    BackendId, ClusterId, DatabaseId, PartitionId, Result, StreamId, TableId, TabletId, Tso, error,
};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;

use super::{BackendEntry, Object, Offset, Partition, State, Stream, Table, Tablet};

impl State {
    pub fn cluster(&self) -> Option<ClusterId> {
        self.counters.cluster
    }

    /// Every commit in this state is at or below it, and every later one is above it.
    pub fn last_tso(&self) -> Tso {
        self.counters.last_tso
    }

    pub fn backends(&self) -> impl Iterator<Item = (BackendId, &BackendEntry)> {
        self.backends.iter().map(|(id, entry)| (*id, &**entry))
    }

    /// The backends that are not being decommissioned.
    pub fn staying_backends(&self) -> impl Iterator<Item = BackendId> {
        let staying = self.backends().filter(|(_, b)| b.draining.is_none());
        staying.map(|(id, _)| id)
    }

    pub fn backend(&self, id: BackendId) -> Option<&BackendEntry> {
        self.backends.get(&id).map(|entry| &**entry)
    }

    /// The replicas on each backend, with those that are joining or leaving.
    pub fn replica_counts(&self) -> BTreeMap<BackendId, usize> {
        let mut counts: BTreeMap<_, _> = self.backends.keys().map(|id| (*id, 0)).collect();
        for replica in self.tablets.values().flat_map(Tablet::all_replicas) {
            *counts.entry(replica.backend).or_default() += 1;
        }
        counts
    }

    /// The replicas at `HOST:PORT`, or `None` if no backend has that address.
    pub fn replicas_at(&self, address: &str) -> Option<usize> {
        let counts = self.replica_counts();
        let there = self.backends_at(address).map(|id| counts[&id]);
        there.reduce(|sum, count| sum + count)
    }

    /// There are several if a backend came back without its data.
    pub(super) fn backends_at(&self, address: &str) -> impl Iterator<Item = BackendId> {
        let there = self.backends();
        let there = there.filter(move |(_, entry)| entry.address.rpc() == address);
        there.map(|(id, _)| id)
    }

    /// In order of name.
    pub fn databases(&self) -> impl Iterator<Item = (&str, DatabaseId)> {
        self.databases.iter().map(|(name, id)| (name.as_str(), *id))
    }

    pub fn database(&self, name: &str) -> Result<DatabaseId> {
        let id = self.databases.get(name).copied();
        id.ok_or_else(|| error!(UnknownDatabase, "Unknown database '{name}'"))
    }

    pub fn database_name(&self, id: DatabaseId) -> Result<&str> {
        let found = self.databases().find(|(_, other)| *other == id);
        let (name, _) = found.ok_or_else(|| error!(UnknownDatabase, "The database was dropped"))?;
        Ok(name)
    }

    /// In order of key.
    pub fn database_properties(&self, id: DatabaseId) -> impl Iterator<Item = (&str, &str)> {
        self.database_properties
            .range((id, String::new())..)
            .take_while(move |(key, _)| key.0 == id)
            .map(|(key, value)| (key.1.as_str(), value.as_str()))
    }

    /// In order of name.
    pub fn objects(&self, database: DatabaseId) -> impl Iterator<Item = (&str, &Object)> {
        self.names
            .range((database, String::new())..)
            .take_while(move |(key, _)| key.0 == database)
            .map(|(key, object)| (key.1.as_str(), object))
    }

    pub fn object(&self, database: DatabaseId, name: &str) -> Option<&Object> {
        self.names.get(&(database, name.to_owned()))
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().filter(|table| !table.is_recycled)
    }

    pub fn table(&self, id: TableId) -> Result<&Arc<Table>> {
        let table = self.tables.get(&id).filter(|table| !table.is_recycled);
        table.ok_or_else(|| error!(UnknownTable, "Unknown table: it has just been dropped"))
    }

    pub fn tablet(&self, id: TabletId) -> Option<&Tablet> {
        self.tablets.get(&id)
    }

    pub fn tablets(&self) -> impl Iterator<Item = (TabletId, &Tablet)> {
        self.tablets.iter().map(|(id, tablet)| (*id, tablet))
    }

    pub(super) fn tablets_on(&self, backend: BackendId) -> impl Iterator<Item = TabletId> {
        let tablets = self.tablets();
        tablets.filter_map(move |(id, tablet)| tablet.is_on(backend).then_some(id))
    }

    /// How many replicas one of this state's tablets should have.
    pub fn replicas_wanted(&self, tablet: &Tablet) -> usize {
        self.tables[&tablet.table].definition.replicas
    }

    /// The tablets of one of this state's partitions, in order of bucket.
    pub fn tablets_of(&self, partition: &Partition) -> impl Iterator<Item = (TabletId, &Tablet)> {
        partition.tablets.iter().map(|id| (*id, &self.tablets[id]))
    }

    /// The tablets of one of this state's tables, with those of its retired partitions.
    pub fn tablets_of_table<'a>(
        &'a self,
        table: &'a Table,
    ) -> impl Iterator<Item = (TabletId, &'a Tablet)> {
        self.binlog_partitions(table)
            .flat_map(|it| self.tablets_of(it))
    }

    /// A table's partitions, and then those that it has retired.
    pub fn binlog_partitions<'a>(
        &'a self,
        table: &'a Table,
    ) -> impl Iterator<Item = &'a Arc<Partition>> {
        let retired = self.retired_partitions(table.id).map(|it| &it.partition);
        table.partitions.iter().chain(retired)
    }

    /// The TSO of the last commit that wrote to a partition.
    pub fn last_write(&self, partition: &Partition) -> Option<Tso> {
        let versions = self.tablets_of(partition).map(|(_, tablet)| tablet.version);
        versions.max().filter(|version| *version != Tso::ZERO)
    }

    /// The TSO of the last commit that wrote to a partition, or of the one that removed it.
    pub fn head(&self, partition: &Partition) -> Option<Tso> {
        let removed = self.tablets[&partition.tablets[0]].removed;
        removed.or_else(|| self.last_write(partition))
    }

    pub fn streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams.values().filter(|stream| !stream.is_recycled)
    }

    pub fn streams_on(&self, table: TableId) -> impl Iterator<Item = &Arc<Stream>> {
        self.all_streams_on(table)
            .filter(|stream| !stream.is_recycled)
    }

    /// With those in the recycle bin.
    pub(super) fn all_streams_on(&self, table: TableId) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams
            .values()
            .filter(move |stream| stream.table == table)
    }

    /// Those whose windows must be kept: all that are not stale.
    pub(super) fn sound_streams_on(&self, table: TableId) -> impl Iterator<Item = &Arc<Stream>> {
        self.all_streams_on(table)
            .filter(|stream| stream.stale.is_none())
    }

    pub fn stream(&self, id: StreamId) -> Result<&Arc<Stream>> {
        let stream = self.streams.get(&id).filter(|stream| !stream.is_recycled);
        stream.ok_or_else(|| error!(UnknownTable, "Unknown table: the stream has been dropped"))
    }

    /// Why a stream no longer accounts for its table's changes.
    pub fn stale_reason<'a>(&self, stream: &'a Stream) -> Option<&'a str> {
        match self.table(stream.table).is_ok() {
            true => stream.stale.as_deref(),
            false => Some("The base table was dropped"),
        }
    }

    pub fn offset(&self, stream: StreamId, partition: PartitionId) -> Offset {
        let offset = self.offsets.get(&(stream, partition));
        offset.copied().unwrap_or_default()
    }

    /// Leaves out the partitions that have had none since they were added.
    pub(super) fn offsets_of(
        &self,
        stream: StreamId,
    ) -> impl Iterator<Item = (PartitionId, &Offset)> {
        let keys = (stream, PartitionId(0))..=(stream, PartitionId(u64::MAX));
        self.offsets
            .range(keys)
            .map(|(key, offset)| (key.1, offset))
    }

    /// The tables on which a stream may have more to give than in an earlier state, or have become
    /// unreadable. It takes time in proportion to the differences.
    pub fn stirred_since(&self, old: &Self) -> BTreeSet<TableId> {
        let written = changed(&old.tablets, &self.tablets).map(|tablet| tablet.table);
        let altered = changed(&old.tables, &self.tables).map(|table| table.id);
        let moved = changed(&old.streams, &self.streams).map(|stream| stream.table);
        written.chain(altered).chain(moved).collect()
    }

    pub fn has_jobs_of(&self, other: &Self) -> bool {
        changed(&other.jobs, &self.jobs).next().is_none()
    }
}

fn changed<'a, K: Ord, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = &'a V> {
    old.diff(new).map(|item| match item {
        DiffItem::Add(_, value) | DiffItem::Remove(_, value) => value,
        DiffItem::Update { new, .. } => new.1,
    })
}

//! The one commit point: rows, offsets and catalog changes take effect together here.

use std::collections::{BTreeMap, BTreeSet};

use freshet_api::frontend::{Holding, TabletCommit};
use freshet_types::schema::{KeyModel, Recording};
use freshet_types::{ClusterVersion, ReplicaId, Result, TableId, TabletId, WriteId, bail};

use super::{
    Change, Claim, Commit, Consumption, Outcome, Position, StagedWrite, State, Tablet, is_majority,
};

/// Each tablet's writes in order, with their holders.
type Written<'a> = BTreeMap<TabletId, Vec<(WriteId, &'a [ReplicaId])>>;

impl State {
    /// Leaves the state half changed unless the outcome is [`Outcome::Applied`].
    pub(super) fn commit(&mut self, commit: &Commit) -> Result<Outcome> {
        let tso = self.last_tso();
        if let Some((ticket, rows)) = &commit.run {
            self.end_run(ticket, Ok(*rows))?;
        }
        let load = commit.load.as_ref().map(|load| self.commit_load(load));
        let load = load.transpose()?;
        for label in &commit.labels {
            self.take_label(label, tso.plus(label.keep))?;
        }
        // Before the changes, since a commit may overwrite the very partitions that it consumes.
        for consumption in &commit.consumptions {
            if !self.consume(consumption)? {
                return Ok(Outcome::PartitionDropped);
            }
        }
        self.check_consumer(commit)?;
        for change in &commit.changes {
            self.change(change)?;
        }
        for (id, version) in &commit.required_versions {
            match self.writable_tablet(*id) {
                None => return Ok(Outcome::PartitionDropped),
                Some(tablet) if tablet.version != *version => return Ok(Outcome::Overtaken),
                Some(_) => {}
            }
        }
        let mut written = Written::new();
        for write in commit
            .writes
            .iter()
            .chain(load.as_ref().map(|it| &it.write))
        {
            if let Some(refusal) = self.check_write(write)? {
                return Ok(refusal);
            }
            for (id, holders) in &write.shares {
                written
                    .entry(*id)
                    .or_default()
                    .push((write.id, &holders[..]));
            }
        }
        let needing_before_images = self.needing_before_images(commit, &written);
        for (tablet, writes) in written {
            self.advance(tablet, &writes, needing_before_images.contains(&tablet));
        }
        for change in &commit.changes {
            if let Change::ReplacePartitions {
                table, partitions, ..
            } = change
            {
                self.note_overwrites(*table, partitions);
            }
        }
        Ok(Outcome::Applied(tso))
    }

    /// The outcome that a commit of this write would be refused with, if any.
    pub(super) fn check_write(&self, write: &StagedWrite) -> Result<Option<Outcome>> {
        if self.last_tso() > write.deadline {
            bail!(
                LimitExceeded,
                "The write timed out before its commit, and was rolled back"
            );
        }
        let mut shares = write.shares.iter();
        Ok(
            shares.find_map(|(id, holders)| match self.writable_tablet(*id) {
                None => Some(Outcome::PartitionDropped),
                Some(tablet) if is_majority(&tablet.replicas, holders) => None,
                Some(_) => Some(Outcome::ReplicasMoved),
            }),
        )
    }

    fn writable_tablet(&self, id: TabletId) -> Option<&Tablet> {
        let tablet = self.tablets.get(&id)?;
        (tablet.removed.is_none() && !self.tables[&tablet.table].is_recycled).then_some(tablet)
    }

    /// Fails if a job owns what another job or a statement consumes.
    fn check_consumer(&mut self, commit: &Commit) -> Result<()> {
        let claim = |it: &Consumption| Ok(Claim::new(self.stream(it.stream)?, it.named.clone()));
        let claims = commit
            .consumptions
            .iter()
            .map(claim)
            .collect::<Result<Vec<_>>>()?;
        match &commit.run {
            Some((ticket, _)) => self.claim_for_run(&ticket.job, claims),
            None => claims
                .iter()
                .try_for_each(|claim| self.check_unowned(claim)),
        }
    }

    /// The written tablets whose records need before-images that their schema does not ask for.
    fn needing_before_images(&self, commit: &Commit, written: &Written) -> BTreeSet<TabletId> {
        if self.cluster_version() < ClusterVersion::V2 {
            return BTreeSet::new();
        }
        let conditional: BTreeSet<_> = commit.required_versions.iter().map(|(id, _)| id).collect();
        let mut owing = BTreeMap::new();
        let needing = written.keys().filter(|id| {
            let table = &self.tables[&self.tablets[*id].table];
            match (table.schema().recording, table.schema().model) {
                // Only a DELETE depends on the rows that such a table has.
                (Recording::Records, KeyModel::Duplicate) => conditional.contains(id),
                // Initial rows are repeated by reading the table as it was.
                (Recording::Records, KeyModel::Unique) => *owing
                    .entry(table.id)
                    .or_insert_with(|| self.owes_initial_rows(table.id)),
                _ => false,
            }
        });
        needing.copied().collect()
    }

    fn owes_initial_rows(&self, table: TableId) -> bool {
        let streams = self
            .sound_streams_on(table)
            .filter(|it| it.show_initial_rows);
        let mut offsets = streams.flat_map(|stream| self.offsets_of(stream.id));
        offsets.any(|(_, offset)| offset.position == Position::OwesInitialRows)
    }

    /// Gives a tablet this commit's TSO as its version, and tells its replicas. Each write comes
    /// with its holders.
    fn advance(
        &mut self,
        id: TabletId,
        writes: &[(WriteId, &[ReplicaId])],
        keeps_before_images: bool,
    ) {
        let mut tablet = self.tablets[&id].clone();
        let table = &self.tables[&tablet.table];
        let holdings = |replica| writes.iter().map(move |(_, held)| held.contains(&replica));
        let is_everywhere = tablet.fed().all(|r| holdings(r.id).all(|holds| holds));
        let aged = self.last_tso().minus(table.definition.binlog.ttl());
        let commit = TabletCommit {
            tablet: id,
            previous: tablet.version,
            schema: (tablet.revision != table.revision).then(|| table.schema().clone()),
            writes: writes.iter().map(|(write, _)| *write).collect(),
            holding: Holding::All,
            tombstones_expired: table.schema().sequence.map(|_| aged),
            keeps_before_images,
        };
        tablet.version = self.last_tso();
        tablet.revision = table.revision;
        if keeps_before_images && table.schema().model == KeyModel::Duplicate {
            tablet.last_delete = Some(tablet.version);
        }
        for replica in tablet.fed() {
            let mut commit = commit.clone();
            if !is_everywhere {
                commit.holding = match holdings(replica.id).any(|holds| holds) {
                    true => Holding::Here,
                    false => Holding::Elsewhere,
                };
            }
            let shares_schemas = self.cluster_version() >= ClusterVersion::V2;
            let entry = self.feed_entry(replica.backend);
            match shares_schemas {
                true => entry.push_sharing_schema(commit),
                false => entry.commits.push(commit),
            }
        }
        self.tablets.insert(id, tablet);
    }
}

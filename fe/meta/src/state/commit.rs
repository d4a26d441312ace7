//! The one commit point: rows, offsets and catalog changes take effect together here.

use std::collections::{BTreeMap, BTreeSet};

use freshet_common::frontend::{Holding, TabletCommit};
use freshet_common::{ReplicaId, Result, TabletId, WriteId, bail, error};

use super::{Commit, Consumption, Offset, Outcome, Position, StagedWrite, State, is_majority};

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
        for change in &commit.changes {
            self.change(change)?;
        }
        for (id, version) in &commit.required_versions {
            match self.tablets.get(id) {
                None => return Ok(Outcome::PartitionDropped),
                Some(tablet) if tablet.version != *version => return Ok(Outcome::Overtaken),
                Some(_) => {}
            }
        }
        let mut written = BTreeMap::<TabletId, Vec<_>>::new();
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
        for (tablet, writes) in written {
            self.advance(tablet, &writes);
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
        Ok(shares.find_map(|(id, holders)| match self.tablets.get(id) {
            None => Some(Outcome::PartitionDropped),
            Some(tablet) if is_majority(&tablet.replicas, holders) => None,
            Some(_) => Some(Outcome::ReplicasMoved),
        }))
    }

    /// Fails as a commit would if another consumer has taken this batch.
    pub fn check_unconsumed(&self, consumption: &Consumption) -> Result<()> {
        self.clone().consume(consumption).map(drop)
    }

    /// Moves a stream's offsets. Returns false if the batch holds changes of a partition that is
    /// gone: its offset went with it, so another consumer may have taken the same changes.
    fn consume(&mut self, consumption: &Consumption) -> Result<bool> {
        let stream = self.stream(consumption.stream)?.clone();
        if stream.generation != consumption.generation {
            bail!(
                Conflict,
                "Stream '{}' was moved by SEEK or turned stale after its batch was read, so the \
                 transaction was rolled back",
                stream.name
            );
        }
        if consumption.resets && stream.stale.is_some() {
            self.stream_mut(stream.id)?.stale = None;
        }
        let table = self.tables.get(&stream.table);
        let partitions = table.iter().flat_map(|table| &table.partitions);
        let existing: BTreeSet<_> = partitions.map(|partition| partition.id).collect();
        let taken = || {
            error!(
                Conflict,
                "Stream '{}': target offset already consumed by another transaction, so this one \
                 was rolled back",
                stream.name
            )
        };
        if consumption.resets_all {
            // The reset would replace what was consumed of them, and they would not be sent again.
            let read: BTreeSet<_> = consumption.moves.iter().map(|it| it.partition).collect();
            let mut added = existing.difference(&read);
            if added.any(|id| self.offset(stream.id, *id).position.tso().is_some()) {
                return Err(taken());
            }
        }
        for step in &consumption.moves {
            if !existing.contains(&step.partition) {
                if step.from.tso() == step.to.tso() {
                    continue;
                }
                return Ok(false);
            }
            if self.offset(stream.id, step.partition).position.tso() != step.from.tso() {
                return Err(taken());
            }
            let offset = Offset {
                position: step.to,
                consumed_by: Some(self.last_tso()),
            };
            self.offsets.insert((stream.id, step.partition), offset);
        }
        // Whole rows hold back no record, so those that followed them may have gone since the read.
        if consumption.resets
            || consumption
                .moves
                .iter()
                .any(|it| it.from == Position::OwesInitialRows)
        {
            self.note_lost_records(&self.stream(stream.id)?.clone())?;
        }
        Ok(true)
    }

    /// Gives a tablet this commit's TSO as its version, and tells its replicas. Each write comes
    /// with its holders.
    fn advance(&mut self, id: TabletId, writes: &[(WriteId, &[ReplicaId])]) {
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
        };
        tablet.version = self.last_tso();
        tablet.revision = table.revision;
        for replica in tablet.fed() {
            let mut commit = commit.clone();
            if !is_everywhere {
                commit.holding = match holdings(replica.id).any(|holds| holds) {
                    true => Holding::Here,
                    false => Holding::Elsewhere,
                };
            }
            self.feed_entry(replica.backend).commits.push(commit);
        }
        self.tablets.insert(id, tablet);
    }
}

//! The one commit point, where rows, stream offsets and catalog changes take effect together.
//!
//! By the time that a [`CommitRequest`] is proposed, its rows are already staged: they are durable
//! on a majority of each tablet's replicas, but no reader sees them. The request only names them.
//! [`MetaState::apply`] gives the request its TSO and calls [`MetaState::commit`], which checks it,
//! makes that TSO the version of each written tablet, and adds the commit to the feeds of the
//! tablets' backends. The backends apply it later, and cannot refuse it.
//!
//! # Conflicts
//!
//! Concurrency control is optimistic. A tablet's version is the TSO of the last commit that wrote
//! to it. `UPDATE`, `DELETE` and `MERGE` list each tablet that they write, with its version in
//! their snapshot, in [`CommitRequest::required_versions`], and
//! [`MetaState::check_required_versions`] refuses the commit if one of those tablets has been
//! written since. A tablet that a statement only reads is not listed. An `INSERT` or a load
//! requires no version and never conflicts, unless it is a partial update that may not add keys.
//!
//! That check is by tablet, so it also refuses transactions that wrote different keys. The state
//! machine holds no rows and cannot tell these apart. The frontend then takes a table lock, asks
//! the backends whether the keys that it wrote have changed, and proposes the commit again with the
//! current versions if none has.
//!
//! Two consumers of a stream conflict in the same way. Each names the offsets that it started from,
//! and [`MetaState::consume`] refuses the one that commits second.

use std::collections::{BTreeMap, BTreeSet};

use freshet_api::frontend::{TabletCommit, WritePresence};
use freshet_types::schema::{BinlogRecording, KeyModel};
use freshet_types::{ClusterVersion, ReplicaId, Result, TableId, TabletId, Tso, WriteId};
use serde::{Deserialize, Serialize};

use super::MetaState;
use super::ddl::CatalogChange;
use super::jobs::{JobRunToken, StreamClaim};
use super::loads::{LoadCommit, WriteLabel};
use super::outcome::CommandOutcome;
use super::staged_write::StagedWrite;
use super::streams::{StreamConsumption, StreamPosition};

/// A transaction or a DDL statement. All of it takes effect at one TSO, or none of it does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CommitRequest {
    /// The tablets that conditional writes change, each with the version that it must still have.
    /// Tablets that were only read are not listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_versions: Vec<(TabletId, Tso)>,
    /// The labels to take. The commit is refused if one is in use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<WriteLabel>,
    /// The stream batches to mark as consumed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consumptions: Vec<StreamConsumption>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<CatalogChange>,
    /// The staged writes to make visible, in the order of their statements.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub writes: Vec<StagedWrite>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<LoadCommit>,
    /// If this commit ends a job's run, the run's token and the number of rows that it wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<(JobRunToken, u64)>,
}

/// Each tablet's writes in order, with the replicas that have each write.
type WritesByTablet<'a> = BTreeMap<TabletId, Vec<(WriteId, &'a [ReplicaId])>>;

impl MetaState {
    /// Checks a commit and makes it take effect at this entry's TSO.
    ///
    /// Unless the outcome is [`CommandOutcome::Applied`], the state is left half changed, and
    /// [`Self::apply`] discards it.
    pub(super) fn commit(&mut self, commit: &CommitRequest) -> Result<CommandOutcome> {
        let tso = self.last_tso();
        if let Some((token, rows)) = &commit.run {
            self.end_run(token, Ok(*rows))?;
        }
        let load = commit.load.as_ref().map(|load| self.commit_load(load));
        let load = load.transpose()?;
        for label in &commit.labels {
            self.take_label(label, tso.plus(label.keep))?;
        }
        // Offsets move before the catalog changes, since a commit may overwrite the very partitions
        // that it consumes.
        for consumption in &commit.consumptions {
            if !self.consume(consumption)? {
                return Ok(CommandOutcome::PartitionDropped);
            }
        }
        self.check_stream_ownership(commit)?;
        for change in &commit.changes {
            self.apply_change(change)?;
        }
        if let Some(refusal) = self.check_required_versions(commit) {
            return Ok(refusal);
        }
        let mut written = WritesByTablet::new();
        for write in commit
            .writes
            .iter()
            .chain(load.as_ref().map(|it| &it.write))
        {
            if let Some(refusal) = self.check_write(write)? {
                return Ok(refusal);
            }
            for (id, stored_on) in &write.fragments {
                written
                    .entry(*id)
                    .or_default()
                    .push((write.id, &stored_on[..]));
            }
        }
        let tablets_needing_before_images = self.tablets_needing_before_images(commit, &written);
        for (tablet, writes) in written {
            self.advance_tablet(
                tablet,
                &writes,
                tablets_needing_before_images.contains(&tablet),
            );
        }
        for change in &commit.changes {
            if let CatalogChange::ReplacePartitions {
                table, partitions, ..
            } = change
            {
                self.record_overwrites(*table, partitions);
            }
        }
        Ok(CommandOutcome::Applied(tso))
    }

    /// Detects a write conflict. Returns the outcome to refuse the commit with, if a tablet that it
    /// writes conditionally has been written or dropped since the required version.
    fn check_required_versions(&self, commit: &CommitRequest) -> Option<CommandOutcome> {
        let mut required = commit.required_versions.iter();
        required.find_map(|(id, version)| match self.writable_tablet(*id) {
            None => Some(CommandOutcome::PartitionDropped),
            Some(tablet) if tablet.version != *version => Some(CommandOutcome::Outdated),
            Some(_) => None,
        })
    }

    /// Fails if the commit consumes a stream that belongs to a job, and is not a run of that job.
    fn check_stream_ownership(&mut self, commit: &CommitRequest) -> Result<()> {
        let claim = |it: &StreamConsumption| {
            Ok(StreamClaim::new(self.stream(it.stream)?, it.named.clone()))
        };
        let claims = commit
            .consumptions
            .iter()
            .map(claim)
            .collect::<Result<Vec<_>>>()?;
        match &commit.run {
            Some((token, _)) => self.claim_for_run(&token.job, claims),
            None => claims
                .iter()
                .try_for_each(|claim| self.check_unowned(claim)),
        }
    }

    /// The written tablets that must record before-images even though their schema does not ask for
    /// them.
    fn tablets_needing_before_images(
        &self,
        commit: &CommitRequest,
        written: &WritesByTablet,
    ) -> BTreeSet<TabletId> {
        if self.cluster_version() < ClusterVersion::V2 {
            return BTreeSet::new();
        }
        let conditional: BTreeSet<_> = commit.required_versions.iter().map(|(id, _)| id).collect();
        let mut has_pending_initial_rows = BTreeMap::new();
        let needing = written.keys().filter(|id| {
            let table = &self.tables[&self.tablets[*id].table];
            match (table.schema().recording, table.schema().model) {
                // In a Duplicate Key table, only a write that deletes rows requires a version.
                (BinlogRecording::Records, KeyModel::Duplicate) => conditional.contains(id),
                // A batch of initial rows is sent again by reading the table as it was, which takes
                // before-images.
                (BinlogRecording::Records, KeyModel::Unique) => *has_pending_initial_rows
                    .entry(table.id)
                    .or_insert_with(|| self.has_pending_initial_rows(table.id)),
                _ => false,
            }
        });
        needing.copied().collect()
    }

    fn has_pending_initial_rows(&self, table: TableId) -> bool {
        let streams = self
            .non_stale_streams_on(table)
            .filter(|it| it.show_initial_rows);
        let mut offsets = streams.flat_map(|stream| {
            let behind = self.backlog_index.behind(stream.id);
            behind.map(|partition| self.offset(stream.id, partition))
        });
        offsets.any(|offset| offset.position == StreamPosition::InitialRowsPending)
    }

    /// Makes this commit's TSO the tablet's version, and adds the commit to the feed of each
    /// replica's backend. Each write comes with the replicas that have it.
    fn advance_tablet(
        &mut self,
        id: TabletId,
        writes: &[(WriteId, &[ReplicaId])],
        keeps_before_images: bool,
    ) {
        let mut tablet = self.tablets[&id].clone();
        let table = &self.tables[&tablet.table];
        let has_each_write = |replica| {
            writes
                .iter()
                .map(move |(_, stored_on)| stored_on.contains(&replica))
        };
        let is_everywhere = tablet
            .receiving_replicas()
            .all(|r| has_each_write(r.id).all(|holds| holds));
        let expired_through = self.last_tso().minus(table.definition.binlog.ttl());
        let commit = TabletCommit {
            tablet: id,
            previous: tablet.version,
            schema: (tablet.revision != table.revision).then(|| table.schema().clone()),
            writes: writes.iter().map(|(write, _)| *write).collect(),
            presence: WritePresence::All,
            tombstones_expired: table.schema().sequence.map(|_| expired_through),
            keeps_before_images,
        };
        let previous = std::mem::replace(&mut tablet.version, self.last_tso());
        (self.backlog_index).note_write(table, id, previous, tablet.version);
        tablet.revision = table.revision;
        if keeps_before_images && table.schema().model == KeyModel::Duplicate {
            tablet.last_delete = Some(tablet.version);
        }
        for replica in tablet.receiving_replicas() {
            let mut commit = commit.clone();
            if !is_everywhere {
                commit.presence = match has_each_write(replica.id).any(|holds| holds) {
                    true => WritePresence::Here,
                    false => WritePresence::Elsewhere,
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

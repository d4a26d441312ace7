//! Tests of the repair loop, against simulated backends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::{ReplicaHealth, ReplicaReport};
use freshet_api::frontend::{BackendAddress, FeedEntry, WritePresence};
use freshet_env::settings::Settings;
use freshet_types::partition::PartitionBounds;
use freshet_types::{
    BackendId, ClusterVersion, ErrorKind, PartitionId, ReplicaId, Result, TabletId, Tso,
};

use super::reports::{ReplicaReports, ReportsByTablet};
use super::steps::RepairStep;
use crate::state::MetaState;
use crate::state::catalog::{NewPartition, TableDefinition, TabletEntry};
use crate::state::command::{MetaCommand, Proposal};
use crate::state::commit::CommitRequest;
use crate::state::ddl::CatalogChange;
use crate::state::fixtures::{TABLE, TABLET, set_up, write};
use crate::state::outcome::CommandOutcome;

const LONG_DEAD: Duration = Duration::from_secs(300);

/// Backends 1 to 3, which hold [`TABLET`], and what the leader sees of them.
struct SimulatedCluster {
    state: MetaState,
    settings: Settings,
    silences: Vec<(u64, Duration)>,
    /// Live backends that have saved nothing.
    lagging: Vec<u64>,
    full: Vec<u64>,
    tablet_bytes: u64,
    oldest_snapshot: Tso,
}

impl SimulatedCluster {
    fn new() -> Self {
        let mut cluster = Self {
            state: MetaState::default(),
            settings: Settings::default(),
            silences: Vec::new(),
            lagging: Vec::new(),
            full: Vec::new(),
            tablet_bytes: 0,
            oldest_snapshot: Tso::MAX,
        };
        for command in set_up() {
            cluster.apply(command).unwrap();
        }
        cluster
            .apply(MetaCommand::ReserveIds { count: 1000 })
            .unwrap();
        (1..=3).for_each(|id| cluster.register(id, id));
        cluster.commit(&[1, 2, 3]);
        cluster
    }

    fn apply(&mut self, command: MetaCommand) -> Result<CommandOutcome> {
        let clock = Tso(1000);
        self.state.apply(&Proposal { clock, command })
    }

    fn register(&mut self, id: u64, port: u64) {
        let address = BackendAddress {
            host: "be".into(),
            rpc_port: port as u16,
            http_port: 0,
        };
        let id = BackendId(id);
        self.apply(MetaCommand::RegisterBackend { id, address })
            .unwrap();
    }

    fn commit(&mut self, stored_on: &[u64]) -> Tso {
        let outcome = self.apply(MetaCommand::Commit(write(stored_on)));
        assert_eq!(outcome, Ok(CommandOutcome::Applied(self.state.last_tso())));
        self.state.last_tso()
    }

    fn change(&mut self, change: CatalogChange) {
        let commit = CommitRequest {
            changes: vec![change],
            ..CommitRequest::default()
        };
        self.apply(MetaCommand::Commit(commit)).unwrap();
    }

    /// Gives the table new tablets in place of its old ones, all on backends 1 to 3.
    fn replace_tablets(&mut self, ids: std::ops::Range<u64>) {
        let replicas = self.state.tablets().next().unwrap().1.replicas.clone();
        let partitions = vec![NewPartition {
            id: PartitionId(ids.start),
            name: "t".into(),
            bounds: PartitionBounds::All,
            tablets: ids.map(|id| (TabletId(id), replicas.clone())).collect(),
        }];
        let table = TABLE;
        self.change(CatalogChange::ReplacePartitions {
            table,
            partitions,
            after_lsn: None,
        });
    }

    fn set_replicas(&mut self, replicas: usize) {
        let table = self.state.table(TABLE).unwrap();
        let definition = TableDefinition {
            replicas,
            ..TableDefinition::clone(&table.definition)
        };
        self.change(CatalogChange::Redefine {
            table: TABLE,
            revision: table.revision,
            definition: Arc::new(definition),
        });
    }

    fn decommission(&mut self, port: u64) -> Result<CommandOutcome, ErrorKind> {
        let address = format!("be:{port}");
        let outcome = self.apply(MetaCommand::Decommission { address });
        outcome.map_err(|error| error.kind)
    }

    fn reports(&self) -> ReplicaReports {
        let silences = self
            .silences
            .iter()
            .map(|(id, time)| (BackendId(*id), *time));
        let mut reports = ReplicaReports {
            silent_for: silences.collect(),
            oldest_snapshot: self.oldest_snapshot,
            ..ReplicaReports::default()
        };
        for (id, _) in self.state.backends() {
            let saved = |tso| {
                if self.lagging.contains(&id.0) {
                    Tso::ZERO
                } else {
                    tso
                }
            };
            let replicas = self
                .state
                .tablets()
                .map(|(tablet, TabletEntry { version, .. })| {
                    let report = ReplicaReport {
                        binlog_bytes: 0,
                        tablet,
                        health: ReplicaHealth::Healthy,
                        version: *version,
                        saved_version: saved(*version),
                        saved_assigned_at: saved(self.state.last_tso()),
                        rows: 0,
                        bytes: self.tablet_bytes,
                    };
                    (tablet, report)
                });
            let report = ReportsByTablet {
                is_full: self.full.contains(&id.0),
                replicas: replicas.collect(),
            };
            if !reports.silent_for.contains_key(&id) {
                reports.by_backend.insert(id, report);
            }
        }
        reports
    }

    /// Runs rounds of repair until there is nothing to do, and returns their steps.
    fn repair_until_stable(&mut self) -> Vec<RepairStep> {
        let mut taken = Vec::new();
        for _ in 0..100 {
            let steps = self.state.plan_repairs(&self.reports(), &self.settings);
            if steps.is_empty() {
                return taken;
            }
            taken.extend(&steps);
            // A round may be proposed twice, by an old leader and a new one.
            for _ in 0..2 {
                self.apply(MetaCommand::Repair(steps.clone())).unwrap();
            }
        }
        panic!("the repairs have no end: {taken:?}");
    }

    fn tablet(&self) -> &TabletEntry {
        self.state.tablet(TABLET).unwrap()
    }

    fn replica_set(&self) -> Vec<u64> {
        let replica_set = self.tablet().replicas.iter().map(|r| r.backend.0);
        BTreeSet::from_iter(replica_set).into_iter().collect()
    }

    fn counts(&self) -> Vec<usize> {
        self.state.replica_counts().into_values().collect()
    }

    fn feed(&self, backend: u64) -> Vec<FeedEntry> {
        let feed = self.state.feed_after(BackendId(backend), Tso::ZERO);
        feed.unwrap().entries
    }
}

#[test]
fn a_dead_backends_replicas_are_rebuilt_only_after_the_wait() {
    let mut cluster = SimulatedCluster::new();
    cluster.register(4, 4);
    cluster.silences = vec![(2, LONG_DEAD / 2)];
    assert_eq!(cluster.repair_until_stable(), []);
    assert_eq!(cluster.state.under_replicated(&cluster.reports()), 1);

    // An open transaction does not hold a rebuild back.
    (cluster.silences, cluster.oldest_snapshot) = (vec![(2, LONG_DEAD)], Tso::ZERO);
    cluster.repair_until_stable();
    assert_eq!(
        (cluster.replica_set(), cluster.counts()),
        (vec![1, 3, 4], vec![1, 0, 1, 1])
    );
    assert_eq!(cluster.state.under_replicated(&cluster.reports()), 0);
    assert_eq!(
        cluster.feed(4)[0].catch_up_to,
        [(TABLET, cluster.tablet().version)]
    );
    assert_eq!(cluster.feed(2).last().unwrap().dropped, [TABLET]);
}

#[test]
fn a_backend_whose_address_was_taken_is_replaced_at_once_and_removed() {
    let mut cluster = SimulatedCluster::new();
    cluster.register(9, 2);
    cluster.silences = vec![(2, Duration::from_secs(5))];
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set(), [1, 3, 9]);
    assert!(cluster.state.backend(BackendId(2)).is_none());
}

#[test]
fn a_move_waits_for_the_copy_for_open_writes_and_for_a_majority() {
    let mut cluster = SimulatedCluster::new();
    cluster.register(4, 4);
    (cluster.lagging, cluster.oldest_snapshot) = (vec![4], cluster.state.last_tso());
    cluster.decommission(1).unwrap();
    cluster.repair_until_stable();
    let joining = cluster.tablet().joining().unwrap().id.0;
    let refusal = cluster.apply(MetaCommand::Commit(write(&[1, joining])));
    assert_eq!(refusal, Ok(CommandOutcome::ReplicasMoved));

    cluster.lagging.clear();
    assert_eq!(cluster.repair_until_stable(), []);
    cluster.commit(&[1, 2]);
    (cluster.lagging, cluster.oldest_snapshot) = (vec![2, 3], Tso::MAX);
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set(), [2, 3, 4]);
    assert_eq!(cluster.state.replicas_at("be:1"), Some(1));
    let refusal = cluster.apply(MetaCommand::Commit(write(&[1, 2])));
    assert_eq!(refusal, Ok(CommandOutcome::ReplicasMoved));
    cluster.commit(&[2, joining]);

    cluster.lagging = vec![3];
    cluster.repair_until_stable();
    assert_eq!(cluster.state.replicas_at("be:1"), None);
    assert!(cluster.state.feed.keys().all(|(id, _)| *id != BackendId(1)));
}

#[test]
fn a_copy_to_a_backend_that_dies_or_fills_up_starts_again_elsewhere_under_a_new_id() {
    let mut cluster = SimulatedCluster::new();
    (4..=6).for_each(|id| cluster.register(id, id));
    cluster.lagging = vec![4, 5];
    cluster.decommission(1).unwrap();
    let mut ids = BTreeSet::<ReplicaId>::new();
    cluster.repair_until_stable();
    ids.extend(
        cluster
            .tablet()
            .receiving_replicas()
            .map(|replica| replica.id),
    );
    cluster.silences = vec![(4, Duration::from_secs(5))];
    cluster.repair_until_stable();
    ids.extend(
        cluster
            .tablet()
            .receiving_replicas()
            .map(|replica| replica.id),
    );
    cluster.full = vec![5];
    cluster.repair_until_stable();
    ids.extend(
        cluster
            .tablet()
            .receiving_replicas()
            .map(|replica| replica.id),
    );
    assert_eq!((cluster.replica_set(), ids.len()), (vec![2, 3, 6], 6));
}

#[test]
fn decommission_is_refused_if_too_few_backends_would_remain() {
    let mut cluster = SimulatedCluster::new();
    assert_eq!(cluster.decommission(1), Err(ErrorKind::Invalid));
    assert_eq!(cluster.decommission(8), Err(ErrorKind::Invalid));
    cluster.register(4, 4);
    cluster.decommission(1).unwrap();
    cluster.decommission(1).unwrap();
    assert_eq!(cluster.decommission(2), Err(ErrorKind::Invalid));
}

#[test]
fn new_backends_get_their_share_with_no_needless_copy() {
    let mut cluster = SimulatedCluster::new();
    cluster.replace_tablets(100..130);
    (4..=5).for_each(|id| cluster.register(id, id));
    let steps = cluster.repair_until_stable();
    assert_eq!(cluster.counts(), [18; 5]);
    let copies = steps
        .iter()
        .filter(|step| matches!(step, RepairStep::Begin { .. }));
    assert_eq!(copies.count(), 36);
}

#[test]
fn small_tablets_join_by_the_hundred_and_large_ones_by_the_dozen() {
    for (tablet_bytes, expected) in [(1000, [16, 48, 112, 240]), (1 << 30, [16, 0, 16, 0])] {
        let mut cluster = SimulatedCluster::new();
        cluster.tablet_bytes = tablet_bytes;
        cluster.replace_tablets(100..900);
        cluster.register(4, 4);
        cluster.silences = vec![(1, LONG_DEAD)];
        let begun = expected.map(|_| {
            let steps = cluster
                .state
                .plan_repairs(&cluster.reports(), &cluster.settings);
            let is_copy = |step: &&RepairStep| matches!(step, RepairStep::Begin { .. });
            let begun = steps.iter().filter(is_copy).count();
            cluster.apply(MetaCommand::Repair(steps)).unwrap();
            begun
        });
        assert_eq!(begun, expected);
    }
}

#[test]
fn tablets_follow_their_tables_replication_num() {
    let mut cluster = SimulatedCluster::new();
    cluster.silences = vec![(1, Duration::from_secs(5))];
    cluster.oldest_snapshot = cluster.state.last_tso();
    cluster.set_replicas(2);
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set(), [1, 2, 3]);
    cluster.oldest_snapshot = Tso::MAX;
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set(), [2, 3]);
    cluster.set_replicas(1);
    cluster.repair_until_stable();
    assert_eq!(cluster.counts().iter().sum::<usize>(), 1);
    cluster.silences.clear();
    cluster.set_replicas(3);
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set(), [1, 2, 3]);
}

#[test]
fn the_last_replica_is_never_given_up() {
    let mut cluster = SimulatedCluster::new();
    cluster.set_replicas(1);
    cluster.repair_until_stable();
    let backend = cluster.replica_set()[0];
    cluster.decommission(backend).unwrap();
    cluster.silences = vec![(backend, LONG_DEAD)];
    assert_eq!(cluster.repair_until_stable(), []);
}

#[test]
fn condensing_keeps_the_commits_that_a_backend_holds() {
    let mut cluster = SimulatedCluster::new();
    (cluster.settings.feed_commits_max, cluster.silences) = (10, vec![(3, LONG_DEAD)]);
    let miss =
        |cluster: &mut SimulatedCluster| (0..20).map(|_| cluster.commit(&[1, 2])).max().unwrap();
    let first_run = miss(&mut cluster);
    let held = cluster.commit(&[1, 3]);
    miss(&mut cluster);
    cluster.repair_until_stable();
    let second_run = miss(&mut cluster);
    cluster.repair_until_stable();

    let feed = cluster.feed(3);
    assert_eq!(feed[0].commits[0].presence, WritePresence::All);
    assert_eq!(feed[1].catch_up_to, [(TABLET, first_run)]);
    assert_eq!(
        (feed[2].tso, feed[2].commits[0].presence),
        (held, WritePresence::Here)
    );
    assert_eq!(feed[3].catch_up_to, [(TABLET, second_run)]);
    assert_eq!(feed[4].kept, Some(vec![TABLET]));
    assert!(feed[4..].iter().all(|entry| entry.kept.is_some()));
    assert_eq!(cluster.feed(2).len(), 62);
}

#[test]
fn the_feed_of_a_dead_backend_does_not_grow_with_dropped_tablets() {
    let mut cluster = SimulatedCluster::new();
    (cluster.settings.feed_commits_max, cluster.silences) = (10, vec![(3, LONG_DEAD)]);
    for id in 100..400 {
        cluster.replace_tablets(id..id + 1);
        let mut commit = write(&[1, 2]);
        commit.writes[0].fragments[0].0 = TabletId(id);
        cluster.apply(MetaCommand::Commit(commit)).unwrap();
        cluster.repair_until_stable();
        assert!(cluster.feed(3).len() < 15);
    }
}

#[test]
fn default_replicas_follow_the_backends_that_are_up() {
    let mut cluster = SimulatedCluster::new();
    cluster
        .apply(MetaCommand::RaiseVersion(ClusterVersion::V2))
        .unwrap();
    assert_eq!(cluster.decommission(3), Err(ErrorKind::Invalid));
    let table = cluster.state.table_mut(TABLE).unwrap();
    Arc::make_mut(&mut table.definition).default_replicas = true;
    for port in [3, 2] {
        cluster.decommission(port).unwrap();
        cluster.repair_until_stable();
        assert_eq!(cluster.state.under_replicated(&cluster.reports()), 0);
    }
    assert_eq!(cluster.replica_set(), [1]);
    assert_eq!(cluster.decommission(1), Err(ErrorKind::Invalid));

    (4..=6).for_each(|id| cluster.register(id, id));
    (cluster.silences, cluster.full) = (vec![(5, LONG_DEAD)], vec![6]);
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set(), [1, 4]);
    assert_eq!(cluster.state.under_replicated(&cluster.reports()), 0);
    (cluster.silences, cluster.full) = (Vec::new(), Vec::new());
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set().len(), 3);

    // Backends that are down leave the table under-replicated, and do not lower its number.
    cluster.silences = vec![(5, LONG_DEAD), (6, LONG_DEAD)];
    cluster.repair_until_stable();
    assert_eq!(cluster.replica_set().len(), 3);
    assert_eq!(cluster.state.under_replicated(&cluster.reports()), 1);
}

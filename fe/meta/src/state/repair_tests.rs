//! The repair loop against imagined backends.

use std::collections::BTreeSet;
use std::time::Duration;

use freshet_api::backend::{Health, ReplicaReport};
use freshet_api::frontend::Holding;
use freshet_env::settings::Settings;
use freshet_types::partition::Bounds;
use freshet_types::{ErrorKind, ReplicaId};

use super::tests::{TABLE, TABLET, set_up, write};
use super::*;

const LONG_DEAD: Duration = Duration::from_secs(300);

/// Backends 1 to 3, which hold [`TABLET`], and what the leader sees of them.
struct World {
    state: State,
    settings: Settings,
    silences: Vec<(u64, Duration)>,
    /// Live backends that have saved nothing.
    lagging: Vec<u64>,
    full: Vec<u64>,
    tablet_bytes: u64,
    oldest_snapshot: Tso,
}

impl World {
    fn new() -> Self {
        let mut world = Self {
            state: State::default(),
            settings: Settings::default(),
            silences: Vec::new(),
            lagging: Vec::new(),
            full: Vec::new(),
            tablet_bytes: 0,
            oldest_snapshot: Tso::MAX,
        };
        for command in set_up() {
            world.apply(command).unwrap();
        }
        world.apply(Command::ReserveIds { count: 1000 }).unwrap();
        (1..=3).for_each(|id| world.register(id, id));
        world.commit(&[1, 2, 3]);
        world
    }

    fn apply(&mut self, command: Command) -> Result<Outcome> {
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
        self.apply(Command::RegisterBackend { id, address })
            .unwrap();
    }

    fn commit(&mut self, holders: &[u64]) -> Tso {
        let outcome = self.apply(Command::Commit(write(holders)));
        assert_eq!(outcome, Ok(Outcome::Applied(self.state.last_tso())));
        self.state.last_tso()
    }

    fn change(&mut self, change: Change) {
        let commit = Commit {
            changes: vec![change],
            ..Commit::default()
        };
        self.apply(Command::Commit(commit)).unwrap();
    }

    /// Gives the table new tablets in place of its old ones, all on backends 1 to 3.
    fn replace_tablets(&mut self, ids: std::ops::Range<u64>) {
        let replicas = self.state.tablets().next().unwrap().1.replicas.clone();
        let partitions = vec![NewPartition {
            id: PartitionId(ids.start),
            name: "t".into(),
            bounds: Bounds::All,
            tablets: ids.map(|id| (TabletId(id), replicas.clone())).collect(),
        }];
        let table = TABLE;
        self.change(Change::ReplacePartitions {
            table,
            partitions,
            after_lsn: None,
        });
    }

    fn set_replicas(&mut self, replicas: usize) {
        let table = self.state.table(TABLE).unwrap();
        let definition = Definition {
            replicas,
            ..Definition::clone(&table.definition)
        };
        self.change(Change::Redefine {
            table: TABLE,
            revision: table.revision,
            definition: Arc::new(definition),
        });
    }

    fn decommission(&mut self, port: u64) -> Result<Outcome, ErrorKind> {
        let address = format!("be:{port}");
        let outcome = self.apply(Command::Decommission { address });
        outcome.map_err(|error| error.kind)
    }

    fn survey(&self) -> Survey {
        let silences = self
            .silences
            .iter()
            .map(|(id, time)| (BackendId(*id), *time));
        let mut survey = Survey {
            silences: silences.collect(),
            oldest_snapshot: self.oldest_snapshot,
            ..Survey::default()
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
                .map(|(tablet, Tablet { version, .. })| {
                    let report = ReplicaReport {
                        binlog_bytes: 0,
                        tablet,
                        health: Health::Sound,
                        version: *version,
                        saved_version: saved(*version),
                        saved_claim: saved(self.state.last_tso()),
                        rows: 0,
                        bytes: self.tablet_bytes,
                    };
                    (tablet, report)
                });
            let findings = Findings {
                is_full: self.full.contains(&id.0),
                replicas: replicas.collect(),
            };
            if !survey.silences.contains_key(&id) {
                survey.reports.insert(id, findings);
            }
        }
        survey
    }

    /// Runs rounds until there is nothing to do, and gives their steps.
    fn settle(&mut self) -> Vec<Step> {
        let mut taken = Vec::new();
        for _ in 0..100 {
            let steps = self.state.plan_repairs(&self.survey(), &self.settings);
            if steps.is_empty() {
                return taken;
            }
            taken.extend(&steps);
            // A round may be proposed twice, by an old leader and a new one.
            for _ in 0..2 {
                self.apply(Command::Repair(steps.clone())).unwrap();
            }
        }
        panic!("the repairs have no end: {taken:?}");
    }

    fn tablet(&self) -> &Tablet {
        self.state.tablet(TABLET).unwrap()
    }

    fn homes(&self) -> Vec<u64> {
        let homes = self.tablet().replicas.iter().map(|r| r.backend.0);
        BTreeSet::from_iter(homes).into_iter().collect()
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
    let mut world = World::new();
    world.register(4, 4);
    world.silences = vec![(2, LONG_DEAD / 2)];
    assert_eq!(world.settle(), []);
    assert_eq!(world.state.under_replicated(&world.survey()), 1);

    // An open transaction does not hold a rebuild back.
    (world.silences, world.oldest_snapshot) = (vec![(2, LONG_DEAD)], Tso::ZERO);
    world.settle();
    assert_eq!(
        (world.homes(), world.counts()),
        (vec![1, 3, 4], vec![1, 0, 1, 1])
    );
    assert_eq!(world.state.under_replicated(&world.survey()), 0);
    assert_eq!(
        world.feed(4)[0].required,
        [(TABLET, world.tablet().version)]
    );
    assert_eq!(world.feed(2).last().unwrap().dropped, [TABLET]);
}

#[test]
fn a_backend_whose_address_was_taken_is_replaced_at_once_and_removed() {
    let mut world = World::new();
    world.register(9, 2);
    world.silences = vec![(2, Duration::from_secs(5))];
    world.settle();
    assert_eq!(world.homes(), [1, 3, 9]);
    assert!(world.state.backend(BackendId(2)).is_none());
}

#[test]
fn a_move_waits_for_the_copy_for_open_writes_and_for_a_majority() {
    let mut world = World::new();
    world.register(4, 4);
    (world.lagging, world.oldest_snapshot) = (vec![4], world.state.last_tso());
    world.decommission(1).unwrap();
    world.settle();
    let joining = world.tablet().joining().unwrap().id.0;
    let refusal = world.apply(Command::Commit(write(&[1, joining])));
    assert_eq!(refusal, Ok(Outcome::ReplicasMoved));

    world.lagging.clear();
    assert_eq!(world.settle(), []);
    world.commit(&[1, 2]);
    (world.lagging, world.oldest_snapshot) = (vec![2, 3], Tso::MAX);
    world.settle();
    assert_eq!(world.homes(), [2, 3, 4]);
    assert_eq!(world.state.replicas_at("be:1"), Some(1));
    let refusal = world.apply(Command::Commit(write(&[1, 2])));
    assert_eq!(refusal, Ok(Outcome::ReplicasMoved));
    world.commit(&[2, joining]);

    world.lagging = vec![3];
    world.settle();
    assert_eq!(world.state.replicas_at("be:1"), None);
    assert!(world.state.feed.keys().all(|(id, _)| *id != BackendId(1)));
}

#[test]
fn a_copy_to_a_backend_that_dies_or_fills_up_starts_again_elsewhere_under_a_new_id() {
    let mut world = World::new();
    (4..=6).for_each(|id| world.register(id, id));
    world.lagging = vec![4, 5];
    world.decommission(1).unwrap();
    let mut ids = BTreeSet::<ReplicaId>::new();
    world.settle();
    ids.extend(world.tablet().fed().map(|replica| replica.id));
    world.silences = vec![(4, Duration::from_secs(5))];
    world.settle();
    ids.extend(world.tablet().fed().map(|replica| replica.id));
    world.full = vec![5];
    world.settle();
    ids.extend(world.tablet().fed().map(|replica| replica.id));
    assert_eq!((world.homes(), ids.len()), (vec![2, 3, 6], 6));
}

#[test]
fn decommission_is_refused_if_too_few_backends_would_remain() {
    let mut world = World::new();
    assert_eq!(world.decommission(1), Err(ErrorKind::Invalid));
    assert_eq!(world.decommission(8), Err(ErrorKind::Invalid));
    world.register(4, 4);
    world.decommission(1).unwrap();
    world.decommission(1).unwrap();
    assert_eq!(world.decommission(2), Err(ErrorKind::Invalid));
}

#[test]
fn new_backends_get_their_share_with_no_needless_copy() {
    let mut world = World::new();
    world.replace_tablets(100..130);
    (4..=5).for_each(|id| world.register(id, id));
    let steps = world.settle();
    assert_eq!(world.counts(), [18; 5]);
    let copies = steps
        .iter()
        .filter(|step| matches!(step, Step::Begin { .. }));
    assert_eq!(copies.count(), 36);
}

#[test]
fn small_tablets_join_by_the_hundred_and_large_ones_by_the_dozen() {
    for (tablet_bytes, expected) in [(1000, [16, 48, 112, 240]), (1 << 30, [16, 0, 16, 0])] {
        let mut world = World::new();
        world.tablet_bytes = tablet_bytes;
        world.replace_tablets(100..900);
        world.register(4, 4);
        world.silences = vec![(1, LONG_DEAD)];
        let begun = expected.map(|_| {
            let steps = world.state.plan_repairs(&world.survey(), &world.settings);
            let is_copy = |step: &&Step| matches!(step, Step::Begin { .. });
            let begun = steps.iter().filter(is_copy).count();
            world.apply(Command::Repair(steps)).unwrap();
            begun
        });
        assert_eq!(begun, expected);
    }
}

#[test]
fn tablets_follow_their_tables_replication_num() {
    let mut world = World::new();
    world.silences = vec![(1, Duration::from_secs(5))];
    world.oldest_snapshot = world.state.last_tso();
    world.set_replicas(2);
    world.settle();
    assert_eq!(world.homes(), [1, 2, 3]);
    world.oldest_snapshot = Tso::MAX;
    world.settle();
    assert_eq!(world.homes(), [2, 3]);
    world.set_replicas(1);
    world.settle();
    assert_eq!(world.counts().iter().sum::<usize>(), 1);
    world.silences.clear();
    world.set_replicas(3);
    world.settle();
    assert_eq!(world.homes(), [1, 2, 3]);
}

#[test]
fn the_last_replica_is_never_given_up() {
    let mut world = World::new();
    world.set_replicas(1);
    world.settle();
    let home = world.homes()[0];
    world.decommission(home).unwrap();
    world.silences = vec![(home, LONG_DEAD)];
    assert_eq!(world.settle(), []);
}

#[test]
fn condensing_keeps_the_commits_that_a_backend_holds() {
    let mut world = World::new();
    (world.settings.feed_commits_max, world.silences) = (10, vec![(3, LONG_DEAD)]);
    let miss = |world: &mut World| (0..20).map(|_| world.commit(&[1, 2])).max().unwrap();
    let first_run = miss(&mut world);
    let held = world.commit(&[1, 3]);
    miss(&mut world);
    world.settle();
    let second_run = miss(&mut world);
    world.settle();

    let feed = world.feed(3);
    assert_eq!(feed[0].commits[0].holding, Holding::All);
    assert_eq!(feed[1].required, [(TABLET, first_run)]);
    assert_eq!(
        (feed[2].tso, feed[2].commits[0].holding),
        (held, Holding::Here)
    );
    assert_eq!(feed[3].required, [(TABLET, second_run)]);
    assert_eq!(feed[4].kept, Some(vec![TABLET]));
    assert!(feed[4..].iter().all(|entry| entry.kept.is_some()));
    assert_eq!(world.feed(2).len(), 62);
}

#[test]
fn the_feed_of_a_dead_backend_does_not_grow_with_dropped_tablets() {
    let mut world = World::new();
    (world.settings.feed_commits_max, world.silences) = (10, vec![(3, LONG_DEAD)]);
    for id in 100..400 {
        world.replace_tablets(id..id + 1);
        let mut commit = write(&[1, 2]);
        commit.writes[0].shares[0].0 = TabletId(id);
        world.apply(Command::Commit(commit)).unwrap();
        world.settle();
        assert!(world.feed(3).len() < 15);
    }
}

#[test]
fn default_replicas_follow_the_backends_that_are_up() {
    let mut world = World::new();
    world
        .apply(Command::RaiseVersion(ClusterVersion::V2))
        .unwrap();
    assert_eq!(world.decommission(3), Err(ErrorKind::Invalid));
    let table = world.state.table_mut(TABLE).unwrap();
    Arc::make_mut(&mut table.definition).default_replicas = true;
    for port in [3, 2] {
        world.decommission(port).unwrap();
        world.settle();
        assert_eq!(world.state.under_replicated(&world.survey()), 0);
    }
    assert_eq!(world.homes(), [1]);
    assert_eq!(world.decommission(1), Err(ErrorKind::Invalid));

    (4..=6).for_each(|id| world.register(id, id));
    (world.silences, world.full) = (vec![(5, LONG_DEAD)], vec![6]);
    world.settle();
    assert_eq!(world.homes(), [1, 4]);
    assert_eq!(world.state.under_replicated(&world.survey()), 0);
    (world.silences, world.full) = (Vec::new(), Vec::new());
    world.settle();
    assert_eq!(world.homes().len(), 3);

    // Backends that are down leave it under-replicated, and do not lower its number.
    world.silences = vec![(5, LONG_DEAD), (6, LONG_DEAD)];
    world.settle();
    assert_eq!(world.homes().len(), 3);
    assert_eq!(world.state.under_replicated(&world.survey()), 1);
}

//! Tests of three nodes that replicate one tablet, where a write may be staged on only some of
//! them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use freshet_api::backend::{Backend, ChecksumRequest, ReplicaHealth};
use freshet_api::frontend::{FeedEntry, TabletCommit, TabletLocation, WritePresence};
use freshet_env::settings::Settings;
use freshet_types::schema::{ColumnType, TableSchema};
use freshet_types::{BackendId, ErrorKind, TabletId, Tso};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::faults::{TABLET, fragment, new_write, schema, table};
use super::harness::{Harness, MockNetwork, address, flip_a_byte, staged};

const ALL: [usize; 3] = [0, 1, 2];

struct ReplicaGroup {
    nodes: Vec<Harness>,
    ids: Vec<BackendId>,
    /// The nodes that have a replica, and so are sent the commits.
    members: Vec<usize>,
    version: Tso,
    expected: BTreeMap<i64, i64>,
    records: u64,
}

impl ReplicaGroup {
    async fn new(settings: Settings) -> Self {
        let (network, mut nodes) = (MockNetwork::default(), Vec::new());
        for _ in ALL {
            nodes.push(Harness::on(network.clone(), settings.clone()).await);
        }
        Self {
            ids: nodes.iter().map(|node| node.node().id()).collect(),
            nodes,
            members: ALL.into(),
            version: Tso::ZERO,
            expected: BTreeMap::new(),
            records: 0,
        }
    }

    /// Starts a group whose nodes keep no write for their peers past a checkpoint.
    async fn forgetful() -> Self {
        let settings = Settings {
            catch_up_bytes_max: 0,
            ..Settings::default()
        };
        Self::new(settings).await
    }

    async fn put(&mut self, staged_on: &[usize], keys: Range<i64>) {
        let (write, value) = (new_write(Tso::MAX), self.records as i64);
        for node in staged_on {
            let fragments = fragment(keys.clone(), value);
            self.nodes[*node].stage(&write, &fragments).await.unwrap();
        }
        self.records += keys.clone().count() as u64;
        self.expected.extend(keys.map(|key| (key, value)));
        let previous = self.version;
        self.version = self.nodes[0].frontend.next_tso();
        self.publish(|group, node| {
            let commit = TabletCommit {
                tablet: TABLET,
                previous,
                schema: (previous == Tso::ZERO).then(schema),
                writes: staged(&[write.id]),
                tombstones_expired: None,
                keeps_before_images: false,
                presence: match staged_on.contains(&node) {
                    true => WritePresence::Here,
                    false => WritePresence::Elsewhere,
                },
            };
            FeedEntry {
                commits: Vec::from_iter(group.members.contains(&node).then_some(commit)),
                ..FeedEntry::default()
            }
        });
    }

    fn publish(&self, entry_for: impl Fn(&Self, usize) -> FeedEntry) -> Tso {
        let backends = self.members.iter().map(|node| (self.ids[*node], address()));
        let location = TabletLocation {
            version: self.version,
            backends: backends.collect(),
        };
        let tsos = ALL.map(|node| {
            let frontend = &self.nodes[node].frontend;
            let locations = [(TABLET, location.clone())].into();
            frontend.state.send_modify(|c| c.locations = locations);
            frontend.publish_entry(entry_for(self, node))
        });
        tsos[0]
    }

    fn tell(&self, told: usize, entry: FeedEntry) -> Tso {
        self.publish(|_, node| match node == told {
            true => entry.clone(),
            false => FeedEntry::default(),
        })
    }

    fn admit(&mut self, node: usize) {
        self.members.push(node);
        let entry = FeedEntry {
            catch_up_to: vec![(TABLET, self.version)],
            ..FeedEntry::default()
        };
        self.tell(node, entry);
    }

    async fn checkpoint(&self, nodes: &[usize]) {
        for node in nodes {
            self.nodes[*node].checkpoint().await;
        }
    }

    async fn assert_agreement(&self, nodes: &[usize]) {
        let expected = self.expected.iter();
        let expected: Vec<_> = expected.map(|(k, v)| vec![Some(*k), Some(*v)]).collect();
        let mut checksums = Vec::new();
        for node in nodes.iter().map(|node| &self.nodes[*node]) {
            node.eventually(|node| {
                let tablets = node.node().storage.report(vec![TABLET]).replicas;
                matches!(&tablets[..], [t]
                    if t.version == self.version && t.health == ReplicaHealth::Healthy)
            })
            .await;
            assert_eq!(node.scan(table(self.version)).await.unwrap(), expected);
            checksums.push(node.node().checksum_replica(self.audit()).await.unwrap());
        }
        assert_eq!(checksums[0].records.count, self.records);
        assert!(checksums.iter().all(|checksum| *checksum == checksums[0]));
    }

    fn audit(&self) -> ChecksumRequest {
        ChecksumRequest {
            tablet: TABLET,
            version: self.version,
            schema: schema(),
            records_after: Tso::ZERO,
        }
    }
}

#[tokio::test]
async fn a_replica_that_was_away_fetches_its_writes_and_copies_nothing() {
    let mut group = ReplicaGroup::new(Settings::default()).await;
    group.put(&ALL, 0..100).await;
    group.checkpoint(&ALL).await;
    let own_files = group.nodes[2].files("segments");
    group.nodes[2].stop().await;
    for start in 0..20 {
        group.put(&[0, 1], start..start + 10).await;
    }
    group.checkpoint(&[0, 1]).await;
    assert!(group.nodes[2].start().await);
    group.assert_agreement(&ALL).await;
    assert_eq!(group.nodes[2].files("segments"), own_files);
}

#[tokio::test]
async fn a_replica_copies_the_tablet_once_its_peers_have_forgotten_the_writes() {
    let mut group = ReplicaGroup::forgetful().await;
    group.put(&ALL, 0..100).await;
    group.nodes[2].stop().await;
    group.put(&[0, 1], 50..150).await;
    group.checkpoint(&[0, 1]).await;
    group.put(&[0, 1], 0..10).await;
    assert!(group.nodes[2].start().await);
    group.assert_agreement(&ALL).await;

    // The copy is durable without a checkpoint.
    group.nodes[0].stop().await;
    group.nodes[1].stop().await;
    group.nodes[2].restart().await;
    group.assert_agreement(&[2]).await;
}

#[tokio::test]
async fn two_replicas_that_each_lack_a_write_outlive_the_one_that_had_both() {
    let mut group = ReplicaGroup::forgetful().await;
    group.put(&ALL, 0..10).await;
    group.nodes[0].network.clear();
    for start in 0..4 {
        group.put(&[0, 1 + start as usize % 2], start..20).await;
    }
    // Nodes 1 and 2 are both stalled, so their checkpoints must keep the writes that they hold.
    group.checkpoint(&ALL).await;
    group.checkpoint(&ALL).await;
    group.nodes[0].stop().await;
    group.nodes[1].restart().await;
    group.nodes[2].restart().await;
    group.assert_agreement(&[1, 2]).await;
}

#[tokio::test]
async fn a_write_that_came_without_a_tablets_fragment_is_not_applied_as_empty() {
    let mut group = ReplicaGroup::new(Settings::default()).await;
    let write = new_write(Tso::MAX);
    let [(_, rows)] = fragment(0..10, 0);
    for (node, tablet) in [(0, TABLET), (1, TABLET), (2, TabletId(99))] {
        let fragments = [(tablet, rows.clone())];
        group.nodes[node].stage(&write, &fragments).await.unwrap();
    }
    group.version = group.nodes[0].frontend.next_tso();
    group.publish(|_, _| FeedEntry {
        commits: vec![TabletCommit {
            tablet: TABLET,
            previous: Tso::ZERO,
            schema: Some(schema()),
            writes: staged(&[write.id]),
            tombstones_expired: None,
            keeps_before_images: false,
            presence: WritePresence::Here,
        }],
        ..FeedEntry::default()
    });
    (group.expected, group.records) = ((0..10).map(|key| (key, 0)).collect(), 10);
    group.assert_agreement(&ALL).await;
}

#[tokio::test]
async fn a_damaged_segment_or_manifest_is_copied_again() {
    let mut group = ReplicaGroup::forgetful().await;
    for folder in ["segments", "tablets"] {
        group.put(&ALL, 0..1000).await;
        group.checkpoint(&ALL).await;
        group.nodes[1].stop().await;
        flip_a_byte(group.nodes[1].files(folder));
        assert!(group.nodes[1].start().await);
        if folder == "segments" {
            let found = group.nodes[1].node().checksum_replica(group.audit()).await;
            assert_eq!(found.unwrap_err().kind, ErrorKind::Damaged);
        }
        while group.nodes[1]
            .node()
            .checksum_replica(group.audit())
            .await
            .is_err()
        {
            tokio::task::yield_now().await;
        }
        group.assert_agreement(&ALL).await;
    }
}

#[tokio::test]
async fn a_replica_that_cannot_apply_a_commit_is_copied() {
    let mut group = ReplicaGroup::new(Settings::default()).await;
    let write = new_write(Tso::MAX);
    for node in &group.nodes {
        node.stage(&write, &fragment(0..10, 0)).await.unwrap();
    }
    let mut unusable = TableSchema::clone(&schema());
    unusable.columns[0].column_type = ColumnType::Decimal {
        precision: 0,
        scale: 0,
    };
    group.version = group.nodes[0].frontend.next_tso();
    group.publish(|_, node| FeedEntry {
        commits: vec![TabletCommit {
            tablet: TABLET,
            previous: Tso::ZERO,
            schema: Some(if node == 2 {
                Arc::new(unusable.clone())
            } else {
                schema()
            }),
            writes: staged(&[write.id]),
            tombstones_expired: None,
            keeps_before_images: false,
            presence: WritePresence::All,
        }],
        ..FeedEntry::default()
    });
    (group.expected, group.records) = ((0..10).map(|key| (key, 0)).collect(), 10);
    group.assert_agreement(&ALL).await;
    assert!(
        group.nodes[2]
            .node()
            .storage
            .failures
            .commits
            .load(Ordering::Relaxed)
            > 0
    );
}

#[tokio::test]
async fn a_damaged_peer_is_not_copied() {
    let mut group = ReplicaGroup::forgetful().await;
    group.members = vec![0, 1];
    group.put(&[0, 1], 0..1000).await;
    group.checkpoint(&ALL).await;
    group.assert_agreement(&[0, 1]).await;
    flip_a_byte(group.nodes[0].files("segments"));
    group.admit(2);
    group.assert_agreement(&[2, 1]).await;
}

#[tokio::test]
async fn a_replica_can_leave_and_come_back_whether_or_not_it_was_erased() {
    let mut group = ReplicaGroup::new(Settings::default()).await;
    for (is_erased, is_listed) in [(false, true), (true, true), (true, false)] {
        group.put(&ALL, 0..10).await;
        group.assert_agreement(&ALL).await;
        group.members = vec![0, 1];
        let entry = FeedEntry {
            dropped: Vec::from_iter(is_listed.then_some(TABLET)),
            kept: (!is_listed).then(Vec::new),
            ..FeedEntry::default()
        };
        let dropped = group.tell(2, entry);
        if is_erased {
            group.nodes[2].node().storage.raise_oldest_snapshot(dropped);
            group.checkpoint(&[2]).await;
            assert!(group.nodes[2].files("tablets").is_empty());
        }
        group.put(&[0, 1], 5..15).await;
        group.admit(2);
        group.assert_agreement(&ALL).await;

        // A replay of the drop must not erase the new replica.
        group.nodes[2].network.clear();
        group.nodes[2].restart().await;
        group.nodes[2].node().storage.raise_oldest_snapshot(dropped);
        group.checkpoint(&[2]).await;
        group.assert_agreement(&[2]).await;
        group.nodes[0].restart().await;
        group.nodes[1].restart().await;
    }
}

#[tokio::test]
async fn a_stalled_tablet_that_is_dropped_lets_go_of_everything() {
    let mut group = ReplicaGroup::new(Settings::default()).await;
    group.put(&ALL, 0..10).await;
    group.checkpoint(&ALL).await;
    group.nodes[0].network.clear();
    group.put(&[0, 1], 0..10).await;
    group.members = vec![0, 1];
    group.tell(2, FeedEntry::default());
    let node = &group.nodes[2];
    while !(node.files("tablets").is_empty() && node.files("segments").is_empty()) {
        node.checkpoint().await;
    }
    assert!(node.node().storage.all_tablets().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_agree_after_random_majorities_restarts_checkpoints_and_compactions() {
    for seed in 0..6 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let settings = Settings {
            catch_up_bytes_max: [0, 1 << 20][seed as usize % 2],
            logged_write_bytes_max: [0, 500, 1 << 20][seed as usize % 3],
            feed_commits_max: 4,
            ..Settings::default()
        };
        let mut group = ReplicaGroup::new(settings).await;
        let network = group.nodes[0].network.clone();
        for _ in 0..60 {
            let node = random.random_range(0..3);
            match random.random_range(0..11) {
                10 => group.nodes[node].compact(Tso::ZERO).await.unwrap(),
                0 => group.nodes[node].restart().await,
                1 | 2 => group.checkpoint(&[node]).await,
                // Peers cannot reach the node until it next restarts.
                3 => drop(network.remove(&group.ids[node])),
                _ => {
                    let start = random.random_range(0..50);
                    let keys = start..start + random.random_range(1..40);
                    group.put(&[node, (node + 1) % 3], keys).await;
                }
            }
        }
        let lost = random.random_range(0..3);
        group.nodes[lost].stop().await;
        let survivors = [(lost + 1) % 3, (lost + 2) % 3];
        for node in survivors {
            group.nodes[node].restart().await;
        }
        group.assert_agreement(&survivors).await;
    }
}

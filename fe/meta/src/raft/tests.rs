//! Tests of one member's files through restarts, crashes and damage.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use freshet_types::schema::ColumnType;
use freshet_types::{
    BackendId, ClusterVersion, DatabaseId, ErrorKind, Result, TabletId, Tso, WriteId,
};
use openraft::storage::RaftStateMachine;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{RaftSnapshotBuilder, StorageError};
use tempfile::TempDir;
use tokio_util::task::TaskTracker;

use super::checkpoint::SledCheckpoint;
use super::log::MetaLog;
use super::open_storage;
use super::state_machine::MetaStateMachine;
use super::types::MetaRaftTypes;
use crate::group::fixtures::{DEADLINE, commit, open_purging, raft_of, snapshot_and_purge};
use crate::group::{MemberConfig, MetaGroup};
use crate::state::fixtures::{put, set_up, write};
use crate::state::{
    CatalogChange, CommandOutcome, CommitRequest, MetaCommand, MetaState, Proposal, WriteLabel,
};

fn at(address: &str) -> MemberConfig {
    MemberConfig {
        address: address.into(),
        ..MemberConfig::default()
    }
}

async fn try_open(directory: &Path) -> Result<Arc<MetaGroup>> {
    open_purging(directory, at("127.0.0.1:1")).await
}

async fn found() -> (TempDir, Arc<MetaGroup>) {
    let directory = TempDir::new().unwrap();
    let meta = try_open(directory.path()).await.unwrap();
    for command in set_up() {
        meta.propose(command).await.unwrap();
    }
    (directory, meta)
}

/// Makes commits that add, change and remove stored records.
async fn work(meta: &MetaGroup) {
    let through = meta.latest().last_tso();
    for _ in 0..20 {
        let label = WriteLabel {
            database: DatabaseId(1),
            name: meta.latest().last_tso().to_string(),
            write: WriteId(7),
            keep: DEADLINE,
        };
        commit(
            meta,
            CommitRequest {
                labels: vec![label],
                ..write(&[1, 2])
            },
        )
        .await;
    }
    let forget = MetaCommand::ForgetFeed {
        backend: BackendId(1),
        through,
    };
    meta.propose(forget).await.unwrap();
}

async fn close(meta: Arc<MetaGroup>) -> Arc<MetaState> {
    meta.shutdown().await.unwrap();
    meta.latest()
}

async fn reopen(directory: &Path, expected: &MetaState) -> Arc<MetaGroup> {
    let meta = try_open(directory).await.unwrap();
    assert_eq!(*meta.latest(), *expected);
    meta
}

/// A closed node whose state needs both its snapshot and its log.
async fn closed_with_history() -> (TempDir, Arc<MetaState>) {
    let (directory, meta) = found().await;
    work(&meta).await;
    snapshot_and_purge(&meta).await;
    work(&meta).await;
    (directory, close(meta).await)
}

/// Copies the checkpoint for a test to open, since sled's threads can hold its lock for a moment
/// after it is closed.
fn copy_of_sled(directory: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for name in ["conf", "db"] {
        fs::copy(directory.join("applied").join(name), copy.path().join(name)).unwrap();
    }
    copy
}

fn replace_sled(directory: &Path, with: &Path) {
    fs::remove_dir_all(directory.join("applied")).unwrap();
    fs::rename(with, directory.join("applied")).unwrap();
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn flip_middle(path: &Path) {
    edit(path, |bytes| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
    });
}

fn log_file(directory: &Path) -> PathBuf {
    let files = fs::read_dir(directory.join("log")).unwrap();
    let files = files.map(|file| file.unwrap().path());
    files
        .filter(|path| path.extension().is_some_and(|end| end == "wal"))
        .max()
        .unwrap()
}

struct TestStores;

impl StoreBuilder<MetaRaftTypes, MetaLog, MetaStateMachine, TempDir> for TestStores {
    async fn build(
        &self,
    ) -> Result<(TempDir, MetaLog, MetaStateMachine), StorageError<MetaRaftTypes>> {
        let directory = TempDir::new().unwrap();
        let (_, log, machine) = open_storage(directory.path(), &TaskTracker::new())
            .await
            .unwrap();
        Ok((directory, log, machine))
    }
}

#[tokio::test]
async fn the_storage_passes_the_openraft_suite() {
    Suite::test_all(TestStores).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_proposals_get_distinct_rising_tsos_and_are_visible_when_answered() {
    let (_directory, meta) = found().await;
    let client = |meta: Arc<MetaGroup>| async move {
        let mut tsos = Vec::new();
        for _ in 0..25 {
            let tso = commit(&meta, write(&[1, 2])).await;
            assert!(meta.latest().last_tso() >= tso);
            tsos.push(tso);
        }
        assert!(tsos.is_sorted());
        tsos
    };
    let clients = (0..16).map(|_| tokio::spawn(client(meta.clone())));
    let mut tsos = futures::future::try_join_all(clients)
        .await
        .unwrap()
        .concat();
    tsos.sort();
    assert!(tsos.is_sorted_by(|a, b| a < b));
    let feed = close(meta)
        .await
        .feed_after(BackendId(1), Tso::ZERO)
        .unwrap();
    let committed = feed
        .entries
        .iter()
        .filter(|entry| !entry.commits.is_empty());
    assert_eq!(Vec::from_iter(committed.map(|entry| entry.tso)), tsos);
}

#[tokio::test]
async fn concurrent_commits_share_entries_and_keep_their_own_outcomes() {
    let (directory, meta) = found().await;
    let raise = MetaCommand::RaiseVersion(ClusterVersion::V2);
    meta.propose(raise).await.unwrap();
    let last_index = async || {
        let last = raft_of(&meta).with_raft_state(|state| state.log_ids.last().map(|id| id.index));
        last.await.unwrap().unwrap()
    };
    let before = last_index().await;
    let commits = (0..30).map(|key| {
        let mut commit = put(&[key], ColumnType::Int);
        if key % 3 == 0 {
            commit.required_versions = vec![(TabletId(4), Tso::MAX)];
        }
        meta.propose(MetaCommand::Commit(commit))
    });
    let mut tsos = Vec::new();
    for (key, outcome) in (0..).zip(futures::future::join_all(commits).await) {
        match outcome.unwrap() {
            CommandOutcome::Applied(tso) if key % 3 != 0 => tsos.push(tso),
            outcome => assert_eq!((outcome, key % 3), (CommandOutcome::Outdated, 0)),
        }
    }
    assert!(tsos.is_sorted_by(|a, b| a < b));
    assert_eq!(last_index().await, before + 2);

    // The rows come back from the log, and then from sled.
    let state = close(meta).await;
    fs::remove_dir_all(directory.path().join("applied")).unwrap();
    close(reopen(directory.path(), &state).await).await;
    let sled = copy_of_sled(directory.path());
    assert_eq!(
        SledCheckpoint::open(sled.path()).unwrap().applied().state,
        state
    );
}

#[tokio::test]
async fn a_flush_brings_the_checkpoint_up_to_date() {
    let (directory, meta) = found().await;
    work(&meta).await;
    meta.flush_checkpoint().await;
    let sled = copy_of_sled(directory.path());
    assert_eq!(
        SledCheckpoint::open(sled.path()).unwrap().applied().state,
        meta.latest()
    );
    meta.shutdown().await.unwrap();
    meta.flush_checkpoint().await;
}

#[tokio::test]
async fn a_refusal_is_returned_unchanged_and_a_stopped_node_is_unavailable() {
    let (_directory, meta) = found().await;
    let command = MetaCommand::Commit(CommitRequest {
        changes: vec![CatalogChange::DropDatabase {
            name: "missing".into(),
        }],
        ..CommitRequest::default()
    });
    let proposal = Proposal {
        clock: Tso::ZERO,
        command: command.clone(),
    };
    let refusal = MetaState::clone(&meta.latest())
        .apply(&proposal)
        .unwrap_err();
    assert_eq!(meta.propose(command).await, Err(refusal));

    let mut states = meta.watch();
    assert!(!states.has_changed().unwrap());
    let tso = commit(&meta, write(&[1, 2])).await;
    states.changed().await.unwrap();
    assert_eq!(states.borrow().last_tso(), tso);

    meta.shutdown().await.unwrap();
    assert_eq!(
        meta.propose(MetaCommand::Tick).await.unwrap_err().kind,
        ErrorKind::Unavailable
    );
    assert_eq!(
        meta.read_barrier().await.unwrap_err().kind,
        ErrorKind::Unavailable
    );
    assert_eq!(futures::FutureExt::now_or_never(meta.failed()), None);
}

#[tokio::test]
async fn the_state_survives_restarts_snapshots_and_purges_and_sled_follows_it() {
    let (directory, mut meta) = found().await;
    for round in 0..4 {
        work(&meta).await;
        if round % 2 == 1 {
            snapshot_and_purge(&meta).await;
        }
        let state = close(meta).await;
        let sled = copy_of_sled(directory.path());
        assert_eq!(
            SledCheckpoint::open(sled.path()).unwrap().applied().state,
            state
        );
        meta = reopen(directory.path(), &state).await;
    }
    close(meta).await;
}

#[tokio::test]
async fn sled_follows_a_commit_that_changes_thousands_of_records() {
    let (directory, meta) = found().await;
    let label = |number: u32| WriteLabel {
        database: DatabaseId(1),
        name: number.to_string(),
        write: WriteId(7),
        keep: DEADLINE,
    };
    let large = CommitRequest {
        labels: (0..3000).map(label).collect(),
        ..write(&[1, 2])
    };
    commit(&meta, large).await;
    let state = close(meta).await;
    let sled = copy_of_sled(directory.path());
    assert_eq!(
        SledCheckpoint::open(sled.path()).unwrap().applied().state,
        state
    );
}

#[tokio::test]
async fn a_sled_that_is_missing_or_damaged_is_rebuilt() {
    let damages: [fn(&Path); 6] = [
        |sled| fs::remove_dir_all(sled).unwrap(),
        |sled| edit(&sled.join("db"), |bytes| bytes.fill(0xA5)),
        |sled| edit(&sled.join("db"), |bytes| bytes.truncate(1000)),
        |sled| edit(&sled.join("db"), |bytes| bytes[2000] ^= 1),
        |sled| flip_middle(&sled.join("conf")),
        |sled| drop(sled::open(sled).unwrap().pop_min().unwrap().unwrap()),
    ];
    for damage in damages {
        let (directory, state) = closed_with_history().await;
        replace_sled(directory.path(), copy_of_sled(directory.path()).path());
        damage(&directory.path().join("applied"));
        close(reopen(directory.path(), &state).await).await;
        let sled = copy_of_sled(directory.path());
        assert_eq!(
            SledCheckpoint::open(sled.path()).unwrap().applied().state,
            state
        );
    }
}

#[tokio::test]
async fn a_sled_that_is_behind_the_log_or_the_snapshot_catches_up() {
    for purge in [false, true] {
        let (directory, state) = closed_with_history().await;
        let old = copy_of_sled(directory.path());
        let meta = reopen(directory.path(), &state).await;
        work(&meta).await;
        if purge {
            snapshot_and_purge(&meta).await;
        }
        let state = close(meta).await;
        replace_sled(directory.path(), old.path());
        close(reopen(directory.path(), &state).await).await;
    }
}

/// Adds to the log what a crash leaves of writes that were never synced.
async fn add_unsynced(directory: &Path, tear: fn(&mut Vec<u8>)) {
    let (mark, sled) = (directory.join("log.synced"), copy_of_sled(directory));
    let old_mark = fs::read(&mark).unwrap();
    let synced_bytes = fs::read(log_file(directory)).unwrap().len();
    let meta = try_open(directory).await.unwrap();
    work(&meta).await;
    close(meta).await;
    edit(&log_file(directory), |bytes| {
        let mut unsynced = bytes.split_off(synced_bytes);
        tear(&mut unsynced);
        bytes.extend(unsynced);
    });
    fs::write(mark, old_mark).unwrap();
    replace_sled(directory, sled.path());
}

#[tokio::test]
async fn a_torn_write_at_the_end_of_the_log_is_dropped() {
    let tears: [fn(&mut Vec<u8>); 5] = [
        |unsynced| unsynced.truncate(6),
        |unsynced| unsynced.fill(0),
        |unsynced| unsynced.fill(0xA5),
        |unsynced| unsynced[12..].fill(0),
        // A later page reached the disk, and an earlier one did not.
        |unsynced| unsynced[12..512].fill(0),
    ];
    for tear in tears {
        let (directory, state) = closed_with_history().await;
        add_unsynced(directory.path(), tear).await;
        let meta = reopen(directory.path(), &state).await;
        work(&meta).await;
        let state = close(meta).await;
        close(reopen(directory.path(), &state).await).await;
    }
}

#[tokio::test]
async fn a_torn_mark_does_not_stop_the_start() {
    let (directory, state) = closed_with_history().await;
    flip_middle(&directory.path().join("log.synced"));
    close(reopen(directory.path(), &state).await).await;
}

#[tokio::test]
async fn synced_entries_are_missed_even_without_sled_to_tell() {
    let (directory, _) = closed_with_history().await;
    fs::remove_dir_all(directory.path().join("applied")).unwrap();
    let file = log_file(directory.path());
    edit(&file, |bytes| bytes.truncate(bytes.len() - 1));
    let damaged = fs::read(&file).unwrap();
    let error = try_open(directory.path()).await.err().unwrap();
    assert_eq!(error.kind, ErrorKind::Damaged);
    assert_eq!(fs::read(&file).unwrap(), damaged);
}

#[tokio::test]
async fn damage_to_a_synced_file_stops_the_start() {
    let damages: [fn(&Path); 8] = [
        |meta| flip_middle(&meta.join("snapshot")),
        |meta| flip_middle(&log_file(meta)),
        |meta| flip_middle(&meta.join("node")),
        |meta| edit(&log_file(meta), |bytes| *bytes.last_mut().unwrap() ^= 1),
        |meta| edit(&log_file(meta), |bytes| bytes.truncate(bytes.len() - 1)),
        |meta| fs::remove_dir_all(meta.join("log")).unwrap(),
        |meta| fs::remove_file(meta.join("node")).unwrap(),
        |meta| {
            fs::remove_file(meta.join("snapshot")).unwrap();
            fs::remove_dir_all(meta.join("applied")).unwrap();
        },
    ];
    for (case, damage) in damages.into_iter().enumerate() {
        let (directory, _) = closed_with_history().await;
        replace_sled(directory.path(), copy_of_sled(directory.path()).path());
        damage(directory.path());
        let kind = try_open(directory.path())
            .await
            .err()
            .map(|error| error.kind);
        assert_eq!(kind, Some(ErrorKind::Damaged), "case {case}");
    }
}

#[tokio::test]
async fn an_installed_snapshot_is_published_and_an_older_one_never_replaces_it() {
    let (_source, meta) = found().await;
    work(&meta).await;
    snapshot_and_purge(&meta).await;
    let sent = raft_of(&meta).get_snapshot().await.unwrap().unwrap();
    let state = close(meta).await;

    let (_target, _log, mut machine) = TestStores.build().await.unwrap();
    let mut overtaken = machine.get_snapshot_builder().await;
    let torn = sent.snapshot[1..].to_vec();
    machine
        .install_snapshot(&sent.meta, torn)
        .await
        .unwrap_err();
    machine
        .install_snapshot(&sent.meta, sent.snapshot.clone())
        .await
        .unwrap();
    assert_eq!(*machine.watch().0.borrow(), state);
    overtaken.build_snapshot().await.unwrap();
    let kept = machine.get_current_snapshot().await.unwrap().unwrap();
    assert_eq!((kept.meta, kept.snapshot), (sent.meta, sent.snapshot));
}

#[tokio::test]
async fn a_snapshot_that_was_damaged_after_the_start_is_not_sent() {
    let (directory, _log, mut machine) = TestStores.build().await.unwrap();
    let mut builder = machine.get_snapshot_builder().await;
    builder.build_snapshot().await.unwrap();
    flip_middle(&directory.path().join("snapshot"));
    assert!(machine.get_current_snapshot().await.is_err());
}

#[tokio::test]
async fn a_disk_failure_stops_the_node_and_loses_nothing() {
    let (directory, meta) = found().await;
    work(&meta).await;
    let obstacle = directory.path().join("snapshot.tmp");
    fs::create_dir(&obstacle).unwrap();
    raft_of(&meta).trigger().snapshot().await.unwrap();
    let failure = tokio::time::timeout(DEADLINE, meta.failed()).await.unwrap();
    assert_eq!(failure.kind, ErrorKind::Io);
    assert_eq!(
        meta.propose(MetaCommand::Tick).await.unwrap_err().kind,
        ErrorKind::Unavailable
    );
    assert_eq!(meta.shutdown().await, Err(failure));

    fs::remove_dir(obstacle).unwrap();
    close(reopen(directory.path(), &meta.latest()).await).await;
}

#[tokio::test]
async fn a_directory_has_one_user_whose_address_may_change() {
    let (directory, meta) = found().await;
    assert!(try_open(directory.path()).await.is_err());
    close(meta).await;

    let meta = MetaGroup::open(directory.path(), at("127.0.0.1:2"), &Default::default())
        .await
        .unwrap();
    let members =
        raft_of(&meta).with_raft_state(|state| state.membership_state.committed().clone());
    let members = members.await.unwrap();
    assert_eq!(
        Vec::from_iter(members.nodes().map(|(_, node)| &node.addr)),
        ["127.0.0.1:2"]
    );
    close(meta).await;
}

//! Tests of shared files, the cache of loaded segments, truncated files, and commits that fail.

use std::fs::{self, File};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use freshet_api::backend::*;
use freshet_env::settings::Settings;
use freshet_types::schema::{ColumnType, TableSchema};
use freshet_types::{ErrorKind, TabletId, Tso, TsoRange, WriteId};
use futures::TryStreamExt;

use super::faults::{TABLET, fragment, new_write, rows, schema, table, with_files};
use super::harness::Harness;
use crate::segment::read_intact;

pub fn tablets(count: u64) -> impl Iterator<Item = TabletId> + Clone {
    (100..100 + count).map(TabletId)
}

pub fn table_of(tablet: TabletId, version: Tso) -> ScanRequest {
    ScanRequest {
        tablet,
        ..table(version)
    }
}

impl Harness {
    /// Stages the same rows for each tablet.
    pub async fn stage_in(&self, tablets: &[TabletId], keys: i64, value: i64) -> WriteId {
        let (write, [(_, rows)]) = (new_write(Tso::MAX), fragment(0..keys, value));
        let fragments = Vec::from_iter(tablets.iter().map(|id| (*id, rows.clone())));
        self.stage(&write, &fragments).await.unwrap();
        write.id
    }

    pub async fn put_in(&mut self, tablets: &[TabletId], keys: i64, value: i64) -> Tso {
        let write = self.stage_in(tablets, keys, value).await;
        let writes = Vec::from_iter(tablets.iter().map(|id| (*id, vec![write])));
        self.commit(&schema(), &writes)
    }

    pub fn health(&self, tablet: TabletId) -> ReplicaHealth {
        let tablet = self.node().storage.tablet(tablet);
        tablet.map_or(ReplicaHealth::Healthy, |tablet| tablet.health())
    }

    /// Moves the segment directory away or back. While it is away, no file can be opened or
    /// created.
    pub fn hide_segments(&self, are_hidden: bool) {
        let [usual, hidden] = ["segments", "hidden"].map(|it| self.directory.path().join(it));
        match are_hidden {
            true => fs::rename(usual, hidden).unwrap(),
            false => fs::rename(hidden, usual).unwrap(),
        }
    }

    fn segment_bytes(&self) -> u64 {
        let files = self.files("segments").into_iter();
        files.flat_map(fs::metadata).map(|file| file.len()).sum()
    }

    fn cut_segments_short(&self, bytes: u64) {
        for path in self.files("segments") {
            let file = File::options().write(true).open(path).unwrap();
            file.set_len(bytes).unwrap();
        }
    }
}

#[tokio::test]
async fn many_tablets_and_spills_share_their_files() {
    let settings = Settings {
        write_buffer_bytes: 8000,
        ..Settings::default()
    };
    let mut harness = Harness::new(settings).await;
    let all = Vec::from_iter(tablets(100));
    harness.put_in(&all, 30, 1).await;
    assert_eq!(harness.files("segments").len(), 1);

    // Each tablet's before-images are in its memtable.
    let version = harness.put_in(&all, 30, 2).await;
    harness.checkpoint().await;
    assert!(harness.files("segments").len() <= 6);
    harness.restart().await;
    for tablet in all {
        let scan = table_of(tablet, version);
        assert_eq!(harness.scan(scan).await, Ok(rows(0..30, 2)));
    }
}

#[tokio::test]
async fn the_space_of_dropped_tablets_in_a_shared_file_is_given_back() {
    let settings = Settings {
        logged_write_bytes_max: 0,
        checkpoint_interval: Duration::from_millis(50),
        compaction_interval: Duration::from_millis(50),
        ..Settings::default()
    };
    let mut harness = Harness::new(settings).await;
    let all = Vec::from_iter(tablets(20));
    let version = harness.put_in(&all, 100, 1).await;
    let bytes = harness.segment_bytes();
    let dropped = harness.frontend.publish(Vec::new(), all[2..].to_vec());
    harness.node().storage.raise_oldest_snapshot(dropped);
    harness.eventually(|h| h.segment_bytes() <= bytes / 9).await;
    harness.restart().await;
    for tablet in &all[..2] {
        let mut scan = table_of(*tablet, version);
        assert_eq!(harness.scan(scan.clone()).await, Ok(rows(0..100, 1)));
        scan.source = ScanSource::Records(TsoRange::ALL);
        assert_eq!(harness.scan(scan).await, Ok(rows(0..100, 1)));
    }
}

#[tokio::test]
async fn a_damaged_manifest_keeps_the_file_that_it_shares() {
    let mut harness = with_files().await;
    let all = Vec::from_iter(tablets(2));
    let version = harness.put_in(&all, 10, 1).await;
    harness.checkpoint().await;
    harness.stop().await;
    let path = (harness.directory.path()).join(format!("tablets/{}.manifest", all[0]));
    let intact = fs::read(&path).unwrap();
    fs::write(&path, "damaged").unwrap();
    assert!(harness.start().await);
    let dropped = harness.frontend.publish(Vec::new(), vec![all[1]]);
    harness.node().storage.raise_oldest_snapshot(dropped);
    harness.checkpoint().await;
    harness.stop().await;
    fs::write(path, intact).unwrap();
    assert!(harness.start().await);
    let scan = table_of(all[0], version);
    assert_eq!(harness.scan(scan).await, Ok(rows(0..10, 1)));
}

#[tokio::test]
async fn segments_are_unloaded_and_loaded_again() {
    let settings = Settings {
        logged_write_bytes_max: 0,
        mem_limit_bytes: Some(16 * 50_000),
        ..Settings::default()
    };
    let mut harness = Harness::new(settings).await;
    let all = Vec::from_iter(tablets(100));
    let version = harness.put_in(&all, 5, 1).await;
    for tablet in all.iter().chain(&all) {
        let scan = table_of(*tablet, version);
        assert_eq!(harness.scan(scan).await, Ok(rows(0..5, 1)));
    }
    let is_within = |h: &Harness| h.node().storage.segments.loaded_bytes() <= 50_000;
    harness.eventually(is_within).await;
    let tablets = harness.node().storage.all_tablets();
    let loaded = tablets
        .iter()
        .filter(|it| it.state().parts[0].segment.is_loaded());
    assert!((1..50).contains(&loaded.count()));
}

#[tokio::test]
async fn a_file_that_is_cut_short_fails_a_scan_and_changes_no_batch_already_given() {
    let net = ScanSource::Changes(TsoRange::ALL, ChangeMode::MinDelta);
    for (source, bytes) in [(table(Tso::ZERO).source, 4096), (net, 0)] {
        let mut harness = with_files().await;
        let mut scan = table(harness.put(0..20_000, 1).await);
        scan.source = source;
        let mut batches = harness.node().scan(scan.clone()).await.unwrap();
        let first = batches.try_next().await.unwrap().unwrap();
        harness.cut_segments_short(bytes);
        let failure = batches.try_next().await.unwrap_err();
        assert!(failure.message.contains("cut short"), "{failure}");
        let values = first.column(1).as_primitive::<Int64Type>();
        assert!(values.iter().all(|value| value == Some(1)));
        assert_eq!(harness.scan_error(scan).await, ErrorKind::Damaged);
        harness
            .eventually(|h| h.health(TABLET) != ReplicaHealth::Healthy)
            .await;
    }
}

#[tokio::test]
async fn a_read_that_a_truncation_overtakes_is_not_trusted() {
    // Only the first truncation loses whole pages, and so raises SIGBUS.
    for bytes_lost in [100_000, 100] {
        let mut harness = with_files().await;
        let version = harness.put(0..20_000, 1).await;
        let state = harness.node().storage.state_at(TABLET, version).await;
        let sources = [state.unwrap().parts[0].segment.rows().unwrap()];
        let read = read_intact(&sources, || {
            harness.cut_segments_short(harness.segment_bytes() - bytes_lost);
            Ok(sources[0].lsn(19_999))
        });
        assert_eq!(read.unwrap_err().kind, ErrorKind::Damaged);
    }
}

#[tokio::test]
async fn a_commit_that_cannot_be_applied_stops_only_its_tablet() {
    let mut harness = Harness::new(Settings::default()).await;
    let mut unusable = TableSchema::clone(&schema());
    unusable.columns[0].column_type = ColumnType::Decimal {
        precision: 0,
        scale: 0,
    };
    let write = harness.stage_keys(0..10, 1).await;
    let failed = harness.commit(&Arc::new(unusable), &[(TABLET, vec![write])]);
    let other = TabletId(100);
    for value in 0..2 {
        let failure = harness.scan(table(failed)).await.unwrap_err();
        assert!(failure.message.contains("cannot apply"), "{failure}");
        let version = harness.put_in(&[other], 10, value).await;
        harness.checkpoint().await;
        harness.restart().await;
        let scan = table_of(other, version);
        assert_eq!(harness.scan(scan).await, Ok(rows(0..10, value)));
    }
}

#[tokio::test]
async fn a_commit_and_a_checkpoint_that_fail_are_counted_and_tried_again() {
    let settings = Settings {
        memtable_bytes: 1000,
        ..Settings::default()
    };
    let mut harness = Harness::new(settings).await;
    harness.hide_segments(true);
    let small = harness.put_in(&[TabletId(100)], 1, 1).await;
    let large = harness.put(0..100, 1).await;
    assert_eq!(harness.scan_error(table(large)).await, ErrorKind::Damaged);
    assert_eq!(
        harness.node().flush().await.unwrap_err().kind,
        ErrorKind::Io
    );
    let failures = &harness.node().storage.failures;
    assert!(failures.commits.load(Ordering::Relaxed) > 0);
    assert_eq!(failures.checkpoints.load(Ordering::Relaxed), 1);

    harness.hide_segments(false);
    harness
        .eventually(|h| h.health(TABLET) == ReplicaHealth::Healthy)
        .await;
    harness.checkpoint().await;
    harness.restart().await;
    assert_eq!(harness.scan(table(large)).await, Ok(rows(0..100, 1)));
    let scan = table_of(TabletId(100), small);
    assert_eq!(harness.scan(scan).await, Ok(rows(0..1, 1)));
}

#[tokio::test]
async fn a_compaction_that_fails_is_counted_and_tried_again() {
    let mut harness = with_files().await;
    for key in 0..8 {
        harness.put(key..key + 1, 1).await;
    }
    harness.checkpoint().await;
    harness.settings.compaction_interval = Duration::from_millis(10);
    harness.settings.disk_reserve_bytes = usize::MAX;
    harness.restart().await;
    let failures = |h: &Harness| {
        h.node()
            .storage
            .failures
            .compactions
            .load(Ordering::Relaxed)
    };
    harness.eventually(|h| failures(h) > 1).await;
}

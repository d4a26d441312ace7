//! Tests of compaction, retention and pruning: what they leave on disk, and how much a scan reads.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, Int64Array, StringArray, UInt32Array};
use arrow::compute::{cast, take};
use freshet_api::backend::*;
use freshet_api::frontend::FeedEntry;
use freshet_env::settings::Settings;
use freshet_types::schema::{Column, ColumnType, TableSchema};
use freshet_types::{ColumnId, ErrorKind, Result, Tso, TsoRange};
use rand::prelude::*;

use super::faults::{TABLET, rows, schema, table, with_files};
use super::harness::{Harness, flip_a_byte};
use crate::compaction::CompactionMode;
use crate::segment::{SegmentStore, stored_batch};
use crate::tablet::TabletState;

impl Harness {
    pub async fn compact(&self, oldest_snapshot: Tso) -> Result<()> {
        let order = CompactionRequest {
            tablets: vec![TABLET],
            goal: CompactionGoal::Compressed,
            after: self.frontend.last_tso(),
            oldest_snapshot,
        };
        self.node().compact(order).await
    }

    /// Runs background compaction until it has nothing left to do. Returns the number of tasks.
    async fn compact_fully(&self) -> usize {
        self.checkpoint().await;
        let storage = &self.node().storage;
        storage.raise_oldest_snapshot(self.frontend.last_tso());
        let tablet = storage.tablet(TABLET).unwrap();
        let compact = || storage.compact(&tablet, CompactionMode::Background, &storage.stopping);
        let tasks = (0..100).take_while(|_| compact().unwrap()).count();
        assert!(tasks < 100, "compaction has no end");
        self.checkpoint().await;
        tasks
    }

    fn state(&self) -> Arc<TabletState> {
        self.node().storage.tablet(TABLET).unwrap().state()
    }

    fn purge_binlog(&self, through: Tso) -> Tso {
        self.frontend.publish_entry(FeedEntry {
            purged: vec![(TABLET, through)],
            ..FeedEntry::default()
        })
    }

    async fn binlog_size(&self, after: Tso, through: Tso, listed_bytes: u64) -> BinlogSize {
        let request = BinlogSizeRequest {
            tablet: TABLET,
            version: through,
            range: TsoRange { after, through },
            listed_bytes,
        };
        self.node().binlog_size(request).await.unwrap()
    }
}

/// Starts a node on which a full segment has 512 rows.
async fn with_small_segments(compress_after: Duration) -> Harness {
    let settings = Settings {
        logged_write_bytes_max: 0,
        memtable_bytes: 16 << 10,
        compaction_interval: Duration::from_secs(3600),
        compress_after,
        ..Settings::default()
    };
    Harness::new(settings).await
}

fn records(after: Tso, version: Tso) -> ScanRequest {
    let mut scan = table(version);
    scan.source = ScanSource::Records(TsoRange {
        after,
        ..TsoRange::ALL
    });
    scan
}

fn filter(column: u32, ranges: &[(Option<i64>, Option<i64>)]) -> Vec<ColumnFilter> {
    let (lows, highs): (Vec<_>, Vec<_>) = ranges.iter().copied().unzip();
    let [lows, highs] = [lows, highs].map(|ends| Arc::new(Int64Array::from(ends)) as ArrayRef);
    vec![ColumnFilter::new(ColumnId(column), lows, highs).unwrap()]
}

#[tokio::test]
async fn a_sorted_load_is_left_alone_and_overlapping_or_wasteful_files_are_not() {
    let mut harness = with_small_segments(Duration::MAX).await;
    for start in 0..6 {
        harness.put(start * 400..(start + 1) * 400, 1).await;
    }
    assert_eq!(harness.compact_fully().await, 0);

    let mut version = Tso::ZERO;
    for first in 0..8 {
        version = harness.put((first..2400).step_by(8), 2).await;
    }
    assert!(harness.compact_fully().await > 0);
    let state = harness.state();
    let key_ranges = state
        .parts
        .iter()
        .map(|part| part.key_range.clone().unwrap());
    let key_ranges: Vec<_> = itertools::sorted(key_ranges).collect();
    assert!(key_ranges.is_sorted_by(|one, next| one.1 < next.0));
    assert!(state.parts.iter().all(|part| part.deleted.is_empty()));
    assert_eq!(harness.scan(table(version)).await, Ok(rows(0..2400, 2)));

    version = harness.put(0..200, 2).await;
    assert_eq!(harness.compact_fully().await, 1);
    let stored = harness.state().parts.clone();
    assert!(stored.iter().all(|part| part.deleted.is_empty()));
    assert_eq!(harness.scan(table(version)).await, Ok(rows(0..2400, 2)));
}

#[tokio::test]
async fn small_files_are_merged_and_cold_ones_compressed() {
    for (compress_after, is_cold) in [(Duration::MAX, false), (Duration::ZERO, true)] {
        let mut harness = with_small_segments(compress_after).await;
        let mut version = Tso::ZERO;
        for key in 0..40 {
            version = harness.put(key..key + 1, 1).await;
        }
        harness.compact_fully().await;
        assert!(harness.files("segments").len() <= 3);
        assert!(
            harness
                .state()
                .files()
                .all(|it| it.is_compressed() == is_cold)
        );
        harness.restart().await;
        for scan in [table(version), records(Tso::ZERO, version)] {
            assert_eq!(harness.scan(scan).await, Ok(rows(0..40, 1)));
        }
    }
}

#[tokio::test]
async fn a_reader_from_before_an_alter_keeps_the_dropped_column() {
    let mut harness = with_files().await;
    let old = harness.put(0..10, 7).await;
    let mut narrower = TableSchema::clone(&schema());
    narrower.columns.pop();
    let write = harness.stage_keys(10..20, 7).await;
    let new = harness.commit(&Arc::new(narrower), &[(TABLET, vec![write])]);
    harness.compact(old).await.unwrap();
    for scan in [table(old), records(Tso::ZERO, old)] {
        assert_eq!(harness.scan(scan).await, Ok(rows(0..10, 7)));
    }
    harness.compact(new).await.unwrap();
    assert_eq!(harness.state().parts.len(), 1);
}

#[tokio::test]
async fn a_crash_before_or_after_the_swap_loses_nothing_and_leaves_no_file() {
    let mut harness = with_files().await;
    harness.put(0..100, 1).await;
    let version = harness.put(0..100, 2).await;
    for is_swapped in [false, true] {
        harness.checkpoint().await;
        let files = harness.files("segments").len();
        let storage = Arc::clone(&harness.node().storage);
        let tablet = storage.tablet(TABLET).unwrap();
        let (state, mut tasks) = storage.plan(&tablet, CompactionMode::Manual);
        let rewritten = storage.rewrite(&state, tasks.remove(0), || Ok(())).unwrap();
        assert!(harness.files("segments").len() > files);
        if is_swapped {
            tablet.edit(storage.context(), |state| rewritten.swap_into(state));
            storage.segments.sweep();
        }
        drop((storage, tablet, state, tasks));
        harness.restart().await;
        assert_eq!(harness.scan(table(version)).await, Ok(rows(0..100, 2)));
        harness
            .eventually(|h| h.files("segments").len() == files)
            .await;
    }
}

#[tokio::test]
async fn bytes_that_go_bad_are_not_given_a_fresh_checksum() {
    let mut harness = with_files().await;
    let version = harness.put(0..1000, 1).await;
    assert_eq!(harness.scan(table(version)).await, Ok(rows(0..1000, 1)));
    let (path, intact) = flip_a_byte(harness.files("segments"));
    let refusal = harness.compact(version).await.unwrap_err();
    assert_eq!(refusal.kind, ErrorKind::Damaged);
    let health = |h: &Harness| h.node().storage.tablet(TABLET).unwrap().health();
    harness
        .eventually(|h| health(h) != ReplicaHealth::Healthy)
        .await;

    harness.stop().await;
    fs::write(path, intact).unwrap();
    assert!(harness.start().await);
    harness.compact(version).await.unwrap();
    harness.stop().await;
    for path in harness.files("segments") {
        flip_a_byte(vec![path]);
    }
    assert!(harness.start().await);
    assert_eq!(harness.scan_error(table(version)).await, ErrorKind::Damaged);
}

#[tokio::test]
async fn purged_records_last_until_the_oldest_snapshot_passes() {
    let mut harness = Harness::new(Settings::default()).await;
    let first = harness.put(0..5, 1).await;
    let second = harness.put(5..10, 1).await;
    let purge = harness.purge_binlog(first);
    harness.compact(second).await.unwrap();
    harness.restart().await;
    let all = records(Tso::ZERO, second);
    assert_eq!(harness.scan(all.clone()).await, Ok(rows(0..10, 1)));

    harness.compact(purge).await.unwrap();
    harness.restart().await;
    assert_eq!(harness.scan_error(all).await, ErrorKind::Unavailable);
    assert_eq!(
        harness.scan(records(first, second)).await,
        Ok(rows(5..10, 1))
    );
    assert_eq!(harness.state().stored_runs[0].recorded.len(), 5);

    harness.compact(harness.purge_binlog(second)).await.unwrap();
    assert_eq!(harness.files("segments").len(), 1);
    assert_eq!(harness.scan(table(second)).await, Ok(rows(0..10, 1)));
}

#[tokio::test]
async fn a_tso_range_is_sized_commit_by_commit_within_a_run() {
    let mut harness = Harness::new(Settings::default()).await;
    let mut tsos = Vec::new();
    for commit in 0..4 {
        tsos.push(harness.put(commit * 10..commit * 10 + 10, 1).await);
    }
    harness.checkpoint().await;
    let all = harness.binlog_size(Tso::ZERO, tsos[3], 0).await;
    assert_eq!(all.commits, Some((tsos[0], tsos[3])));
    let each = all.bytes / 4;
    let expected = BinlogSize {
        commits: Some((tsos[1], tsos[3])),
        bytes: 3 * each,
        oldest: vec![(tsos[1], each), (tsos[2], each)],
    };
    assert_eq!(
        harness.binlog_size(tsos[0], tsos[3], each + 1).await,
        expected
    );
}

#[tokio::test]
async fn filters_leave_unread_the_keys_and_zones_that_they_rule_out() {
    let mut harness = with_files().await;
    let first = harness.put(0..20_000, 1).await;
    let version = harness.put(16_384..30_000, 2).await;
    for is_compressed in [false, true] {
        if is_compressed {
            harness.compact(version).await.unwrap();
        }
        let mut scan = table(version);
        let ends = [
            (None, Some(1)),
            (Some(17_000), Some(17_000)),
            (Some(29_999), None),
        ];
        scan.filters = filter(0, &ends);
        let sought = [
            rows(0..2, 1),
            rows(17_000..17_001, 2),
            rows(29_999..30_000, 2),
        ];
        assert_eq!(harness.scan(scan.clone()).await, Ok(sought.concat()));
        let estimate = harness
            .node()
            .estimate(vec![scan.clone(), table(version)])
            .await;
        let read = Vec::from_iter(estimate.unwrap().iter().map(|it| it.read));
        assert!(matches!(read[..], [4..=5, 30_000]));
        scan.source = ScanSource::RowsAt(first);
        let then = [rows(0..2, 1), rows(17_000..17_001, 1)];
        assert_eq!(harness.scan(scan).await, Ok(then.concat()));

        let mut scan = table(version);
        scan.filters = filter(1, &[(Some(2), None)]);
        assert!(harness.scan(scan).await == Ok(rows(16_384..30_000, 2)));
    }
}

#[test]
fn every_type_comes_back_from_the_compressed_format() {
    use ColumnType::*;
    const ROWS: u32 = 6000;
    let decimal = |precision| Decimal {
        precision,
        scale: 2,
    };
    let times = [0, 3, 6].map(|precision| DateTime { precision });
    let numbers = [
        Boolean, TinyInt, SmallInt, Int, BigInt, LargeInt, Float, Double,
    ];
    let others = [decimal(9), decimal(18), decimal(38), Date, String, String];
    let mut random = StdRng::seed_from_u64(1);
    let mut schema = TableSchema::clone(&schema());
    let (mut columns, mut arrays) = (Vec::new(), Vec::<ArrayRef>::new());
    for (id, column_type) in (0..).zip([&[BigInt][..], &numbers, &times, &others].concat()) {
        let values = (0..ROWS).map(|_| {
            let value = random.random::<i64>() >> random.random_range(0..64);
            random.random_bool(0.9).then_some(value)
        });
        // A value that the type cannot hold becomes NULL.
        let values: Int64Array = values.collect();
        let through = if column_type == Date { Int } else { BigInt };
        let values = cast(&values, &through.arrow()).unwrap();
        arrays.push(cast(&values, &column_type.arrow()).unwrap());
        columns.push(Column::new(ColumnId(id), "", column_type));
    }
    let long = |row: u32| "é".repeat(if row.is_multiple_of(999) { 50_000 } else { 0 });
    *arrays.last_mut().unwrap() = Arc::new(StringArray::from_iter_values((0..ROWS).map(long)));
    schema.columns = columns;

    let directory = tempfile::tempdir().unwrap();
    let store = SegmentStore::open(directory.path().into(), &Settings::default()).unwrap();
    for (distinct, step) in [(200, 1), (300, 1 << 40), (6000, 1), (6000, 1 << 40)] {
        let stamps: Vec<_> = (0..ROWS)
            .map(|row| i64::from(row % distinct) * step)
            .collect();
        let batch = stored_batch(&schema, arrays.clone(), None, Some(stamps.clone())).unwrap();
        let segment = store.write_compressed(&batch, &[ColumnId(0)]).unwrap();
        let stored = segment.rows().unwrap();
        assert!((0..ROWS).map(|row| stored.lsn(row)).eq(stamps));
        assert!(stored.text_bytes(999) >= 100_000 && stored.text_bytes(1) < 100);
        for (column, array) in schema.columns.iter().zip(&arrays) {
            let start = random.random_range(0..ROWS);
            let rest = array.slice(start as usize, (ROWS - start) as usize);
            assert_eq!(&stored.slice(column, start..ROWS).unwrap(), &rest);
            let count = *[1, 20, 2000].choose(&mut random).unwrap();
            let picks: Vec<_> = (0..count).map(|_| random.random_range(0..ROWS)).collect();
            let expected = take(array, &UInt32Array::from(picks.clone()), None).unwrap();
            assert_eq!(&stored.take(column, picks).unwrap(), &expected);
        }
    }
}

//! Tests that each buffer stays within its quota of a small `mem_limit`, and that writers wait for
//! apply.

use std::sync::{Arc, mpsc};

use arrow::array::{ArrayRef, Int8Array, Int64Array, RecordBatch, StringArray};
use freshet_api::backend::*;
use freshet_env::memory;
use freshet_env::settings::Settings;
use freshet_types::schema::{Column, ColumnType, TableSchema};
use freshet_types::{ColumnId, TabletId, Tso, TsoRange};
use futures::{StreamExt, TryStreamExt, stream};

use super::faults::{TABLET, fragment, new_write, rows, schema, table, with_files};
use super::files::{table_of, tablets};
use super::harness::{Harness, staged};

const MEM_LIMIT: usize = 1 << 20;

async fn with_little_memory() -> Harness {
    let settings = Settings {
        mem_limit_bytes: Some(MEM_LIMIT),
        ..Settings::default()
    };
    Harness::new(settings).await
}

#[tokio::test]
async fn a_long_transaction_is_spilled_and_commits_as_few_parts() {
    let mut harness = with_little_memory().await;
    let mut writes = Vec::new();
    for first in (0..2000).step_by(10) {
        let (write, [(_, mut rows)]) = (new_write(Tso::MAX), fragment(first..first + 10, 1));
        rows.iter_mut()
            .for_each(|row| row[3] = row[0].map(|key| key + 1));
        harness.stage(&write, &[(TABLET, rows)]).await.unwrap();
        writes.push(write.id);
        assert!(harness.node().storage.staging.undecided_bytes() < MEM_LIMIT / 8);
    }
    assert!(harness.files("segments").len() < writes.len() / 4);
    harness.restart().await;
    let mut own = table(Tso::ZERO);
    own.source = ScanSource::Rows {
        staged: staged(&writes),
    };
    assert_eq!(harness.scan(own).await, Ok(rows(0..2000, 1)));

    let version = harness.commit(&schema(), &[(TABLET, writes)]);
    assert_eq!(harness.scan(table(version)).await, Ok(rows(0..2000, 1)));
    assert!(
        harness
            .node()
            .storage
            .tablet(TABLET)
            .unwrap()
            .state()
            .parts
            .len()
            < 4
    );
}

#[tokio::test]
async fn the_before_images_of_many_tablets_are_spilled() {
    let mut harness = with_little_memory().await;
    let all = Vec::from_iter(tablets(100));
    let first = harness.put_in(&all, 500, 1).await;
    let storage = Arc::clone(&harness.node().storage);
    let (release, released) = mpsc::channel::<()>();
    let (held, is_held) = tokio::sync::oneshot::channel();
    let holder = Arc::clone(&storage);
    std::thread::spawn(move || {
        let _no_checkpoint = holder.checkpointing.lock();
        held.send(()).unwrap();
        let _ = released.recv();
    });
    is_held.await.unwrap();

    let version = harness.put_in(&all, 500, 2).await;
    for tablet in all {
        let mut scan = table_of(tablet, version);
        scan.source = ScanSource::RowsAt(first);
        assert_eq!(harness.scan(scan).await, Ok(rows(0..500, 1)));
    }
    assert!(storage.memtables.bytes() < MEM_LIMIT / 2);
    drop(release);
}

#[tokio::test]
async fn tablets_share_their_schema_also_after_a_restart() {
    let mut harness = Harness::new(Settings::default()).await;
    for tablet in tablets(3) {
        harness.put_in(&[tablet], 1, 1).await;
    }
    for _ in 0..2 {
        harness.checkpoint().await;
        let tablets = harness.node().storage.all_tablets();
        let schemas = Vec::from_iter(tablets.iter().flat_map(|it| it.state().schema.clone()));
        assert_eq!(schemas.len(), 3);
        assert!(schemas.iter().all(|it| Arc::ptr_eq(it, &schemas[0])));
        drop(tablets);
        harness.restart().await;
    }
}

#[tokio::test]
async fn long_text_comes_in_small_batches_and_does_not_shorten_those_of_other_columns() {
    const ROWS: i64 = 400;
    let mut harness = with_files().await;
    let mut wide = TableSchema::clone(&schema());
    wide.columns[1] = Column::new(ColumnId(1), "", ColumnType::String);
    let mut write = new_write(Tso::MAX);
    write.schema = Arc::new(wide);
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(1..=ROWS));
    let columns = vec![
        Arc::clone(&numbers),
        Arc::new(StringArray::new_repeated("x".repeat(50_000), ROWS as usize)),
        Arc::new(Int8Array::from_value(0, ROWS as usize)),
        numbers,
    ];
    let batch = RecordBatch::try_new(write.batch_schema(), columns).unwrap();
    let (tablet, mut checksum) = (TABLET, FragmentChecksum::default());
    checksum.add(&batch);
    let messages = [
        StageMessage::Rows { tablet, batch },
        StageMessage::Seal(vec![(tablet, checksum)]),
    ];
    let staged = harness
        .node()
        .stage(write.clone(), stream::iter(messages).boxed());
    staged.await.unwrap();

    let mut scan = table(harness.commit(&write.schema, &[(TABLET, vec![write.id])]));
    scan.schema = write.schema;
    for source in [scan.source.clone(), ScanSource::Records(TsoRange::ALL)] {
        scan.source = source;
        let read = async |scan| {
            let batches = harness.node().scan(scan).await.unwrap();
            batches.try_collect::<Vec<_>>().await.unwrap()
        };
        let batches = read(scan.clone()).await;
        assert!(batches.iter().all(|it| memory::batch_bytes(it) < 2 << 20));
        assert_eq!(
            batches.iter().map(RecordBatch::num_rows).sum::<usize>(),
            ROWS as usize
        );
        let mut keys = scan.clone();
        keys.columns.truncate(1);
        assert_eq!(read(keys).await.len(), 1);
    }
}

#[tokio::test]
async fn a_write_waits_for_its_own_tablets_to_apply_and_for_no_others() {
    let mut harness = Harness::new(Settings::default()).await;
    let first = harness.put(0..1, 1).await;
    harness.scan(table(first)).await.unwrap();
    let storage = Arc::clone(&harness.node().storage);
    let tablet = storage.tablet(TABLET).unwrap();
    let (release, released) = mpsc::channel::<()>();
    let (held, is_held) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        tablet.edit(storage.context(), |_| {
            held.send(()).unwrap();
            let _ = released.recv();
        });
    });
    is_held.await.unwrap();
    let large = harness.put(0..400_000, 2).await;
    harness
        .eventually(|h| h.node().storage.feed_position() == large)
        .await;

    let waiting = async {
        harness.stage_keys(0..1, 3).await;
        harness
            .node()
            .storage
            .tablet(TABLET)
            .unwrap()
            .state()
            .version
    };
    let other = async {
        harness.stage_in(&[TabletId(100)], 1, 1).await;
        harness.stage_in(&[TabletId(100)], 1, 1).await;
        drop(release);
    };
    assert_eq!(tokio::join!(waiting, other).0, large);
}

#[tokio::test]
async fn a_stalled_tablet_refuses_writes_before_it_holds_up_the_others() {
    let mut harness = with_little_memory().await;
    let never_staged = new_write(Tso::MAX);
    harness.commit(&schema(), &[(TABLET, vec![never_staged.id])]);
    let mut refusal = None;
    for _ in 0..100 {
        let write = new_write(Tso::MAX);
        refusal = harness.stage(&write, &fragment(0..200, 1)).await.err();
        if refusal.is_some() {
            break;
        }
        harness.commit(&schema(), &[(TABLET, vec![write.id])]);
        harness.checkpoint().await;
    }
    assert!(refusal.unwrap().message.contains("too far behind"));
    let version = harness.put_in(&[TabletId(100)], 10, 1).await;
    let scan = table_of(TabletId(100), version);
    assert_eq!(harness.scan(scan).await, Ok(rows(0..10, 1)));
}

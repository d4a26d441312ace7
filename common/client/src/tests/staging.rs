use std::time::Duration;

use freshet_api::frontend::ReplicaSet;
use freshet_types::{ErrorKind, Tso};

use super::BackendFault::{Fails, Freezes};
use super::*;
use crate::write::{StagedWriteGuard, Stager};

const MEBIBYTE_ROWS: i64 = 1 << 17;

fn replica_set(present: &[u64], next: &[u64]) -> ReplicaSet {
    let ids = |ids: &[u64]| ids.iter().copied().map(BackendId).collect();
    ReplicaSet {
        present: ids(present),
        next: ids(next),
    }
}

/// Stages the same array `batches` times, so that its reference count shows how many batches are
/// still queued.
async fn stage(
    backends: &[Arc<FakeBackend>],
    replica_set: ReplicaSet,
    rows: &ArrayRef,
    batches: usize,
) -> Result<StagedWriteGuard> {
    let mut stager = Stager::new(WriteHeader {
        id: WriteId(1),
        deadline: Tso::MAX,
        schema: schema(),
        kind: WriteKind::Rows,
    });
    for _ in 0..batches {
        let batch = RecordBatch::try_from_iter([(LSN_FIELD, Arc::clone(rows))])?;
        let connect = |id: BackendId| Ok(Arc::clone(&backends[id.0 as usize]) as _);
        stager.send(TABLET, &replica_set, connect, batch).await?;
    }
    stager.seal().await
}

fn rows(count: i64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..count))
}

fn durable_on(staged: &StagedWriteGuard) -> Vec<u64> {
    (0..4)
        .filter(|id| staged.is_durable_on(BackendId(*id)))
        .collect()
}

async fn eventually(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let limit = Duration::from_secs(5);
    tokio::time::timeout(limit, wait).await.unwrap();
}

#[tokio::test]
async fn a_write_goes_on_without_one_replica_of_three() {
    for fault in [Fails(0), Fails(20), Fails(50), Freezes(0), Freezes(50)] {
        let backends = backends([BackendFault::None, fault, BackendFault::None]);
        let staged = stage(&backends, replica_set(&[0, 1, 2], &[]), &rows(10), 50).await;
        assert_eq!(durable_on(&staged.unwrap()), [0, 2]);
    }
}

#[tokio::test]
async fn a_frozen_replica_is_not_queued_a_large_write() {
    let backends = backends([Freezes(1), BackendFault::None, BackendFault::None]);
    let rows = rows(MEBIBYTE_ROWS);
    let staged = stage(&backends, replica_set(&[0, 1, 2], &[]), &rows, 100).await;
    eventually(|| Arc::strong_count(&rows) == 1).await;
    backends[0].script.thawed.set(()).unwrap();
    assert_eq!(durable_on(&staged.unwrap()), [1, 2]);
}

#[tokio::test]
async fn writes_that_wait_for_a_frozen_replica_are_bounded() {
    let backends = backends([Freezes(0), BackendFault::None, BackendFault::None]);
    let rows = rows(1);
    for _ in 0..3000 {
        let staged = stage(&backends, replica_set(&[0, 1, 2], &[]), &rows, 1).await;
        staged.unwrap().set_may_be_committed(true);
    }
    eventually(|| Arc::strong_count(&rows) <= 1 + 1024).await;
}

#[tokio::test]
async fn a_slow_replica_that_is_needed_is_waited_for() {
    let backends = backends([Freezes(1), Fails(0), BackendFault::None]);
    let rows = rows(MEBIBYTE_ROWS);
    let thaw = async {
        eventually(|| Arc::strong_count(&rows) > 16).await;
        assert!(Arc::strong_count(&rows) < 64);
        backends[0].script.thawed.set(()).unwrap();
    };
    let (staged, ()) = tokio::join!(
        stage(&backends, replica_set(&[0, 1, 2], &[]), &rows, 100),
        thaw
    );
    assert_eq!(durable_on(&staged.unwrap()), [0, 2]);
}

#[tokio::test]
async fn a_late_replica_finishes_the_write_and_is_aborted_with_the_rest() {
    let backends = backends([BackendFault::None, BackendFault::None, Freezes(0)]);
    let staged = stage(&backends, replica_set(&[0, 1, 2], &[]), &rows(10), 2).await;
    let staged = staged.unwrap();
    backends[2].script.thawed.set(()).unwrap();
    eventually(|| durable_on(&staged) == [0, 1, 2]).await;
    drop(staged);
    eventually(|| {
        backends
            .iter()
            .all(|b| b.aborts.load(Ordering::Relaxed) == 1)
    })
    .await;
}

#[tokio::test]
async fn a_write_with_no_majority_names_the_backends_and_is_aborted() {
    let backends = backends([Fails(1), BackendFault::None, Fails(0)]);
    let staged = stage(&backends, replica_set(&[0, 1, 2], &[]), &rows(10), 1).await;
    let error = staged.err().unwrap();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    assert!(
        error
            .message
            .ends_with("backend 0: it failed; backend 2: it failed")
    );
    eventually(|| backends[1].aborts.load(Ordering::Relaxed) == 1).await;
}

#[tokio::test]
async fn a_joining_replica_is_sent_the_write_but_neither_counts_nor_blocks() {
    let rows = rows(10);
    let healthy = backends([BackendFault::None; 2]);
    let staged = stage(&healthy, replica_set(&[0], &[1]), &rows, 1).await;
    assert_eq!(durable_on(&staged.unwrap()), [0, 1]);

    let frozen = backends([BackendFault::None, Freezes(0)]);
    let staged = stage(&frozen, replica_set(&[0], &[1]), &rows, 1).await;
    assert_eq!(durable_on(&staged.unwrap()), [0]);

    let alone = backends([Fails(0), BackendFault::None]);
    assert!(
        stage(&alone, replica_set(&[0], &[1]), &rows, 1)
            .await
            .is_err()
    );
}

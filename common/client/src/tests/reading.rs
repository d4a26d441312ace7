use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use freshet_types::{ErrorKind, Tso, TsoRange};
use futures::TryStreamExt;

use super::BackendFault::{Fails, Freezes};
use super::*;
use crate::failover::{self, ReplicaBackends};

fn replicas(faults: [BackendFault; 3]) -> ReplicaBackends {
    backends(faults).into_iter().map(|fake| fake as _).collect()
}

async fn read(replicas: ReplicaBackends, columns: Vec<ScanColumn>) -> Result<Vec<RecordBatch>> {
    let scan = ScanRequest {
        filters: Vec::new(),
        tablet: TABLET,
        version: Tso(9),
        schema: schema(),
        source: ScanSource::Changes(TsoRange::ALL, ChangeMode::Detail),
        columns,
    };
    let batch_schema = scan.batch_schema()?;
    let batches: Vec<_> = failover::scan(replicas, scan, |_| true)
        .await?
        .try_collect()
        .await?;
    assert!(batches.iter().all(|batch| batch.schema() == batch_schema));
    Ok(batches)
}

#[tokio::test]
async fn a_scan_gives_each_row_once_wherever_its_replicas_fail_or_freeze() {
    let failures = (0..12).map(|at| [Fails(at), Fails(11 - at), BackendFault::None]);
    let freezes = [0, 5].map(|at| [Freezes(at), Fails(7), BackendFault::None]);
    let reads = failures.chain(freezes).map(|faults| async move {
        let batches = read(replicas(faults), vec![ScanColumn::Value(ColumnId(0))]).await;
        let mut keys = Vec::new();
        for batch in batches.unwrap() {
            keys.extend_from_slice(batch.column(0).as_primitive::<Int64Type>().values());
        }
        keys.sort();
        assert_eq!(keys, Vec::from_iter(0..ROWS));

        let batches = read(replicas(faults), Vec::new()).await.unwrap();
        let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        assert_eq!(count as i64, ROWS);
    });
    futures::future::join_all(reads).await;
}

#[tokio::test]
async fn a_scan_that_no_replica_can_finish_names_them_all() {
    let columns = vec![ScanColumn::Lsn];
    let error = read(replicas([Fails(3); 3]), columns).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    for id in 0..3 {
        assert!(error.message.contains(&format!("backend {id}: it failed")));
    }
}

#[tokio::test]
async fn a_silent_replica_is_passed_over_and_then_suspected() {
    let replicas = replicas([Freezes(0), Fails(0), BackendFault::None]);
    let check = CheckRequest {
        tablet: TABLET,
        version: Tso(9),
        schema: schema(),
        write: WriteFragment::Staged(WriteId(1)),
        condition: CheckCondition::UnchangedSince(Tso(1)),
    };
    assert_eq!(failover::check(replicas.clone(), check).await, Ok(true));
    let suspects = replicas.iter().map(|replica| replica.link().is_suspect());
    assert_eq!(Vec::from_iter(suspects), [true, false, false]);
}

#[tokio::test]
async fn an_error_in_the_request_is_not_taken_to_another_replica() {
    let ask = |replica: Arc<dyn Backend>| async move {
        replica.fetch(TABLET, MissingData::Version(Tso(1))).await
    };
    let answer = failover::ask_any(TABLET, replicas([BackendFault::None; 3]), ask).await;
    assert_eq!(answer.err().unwrap().kind, ErrorKind::Invalid);
}

//! A scan that resumes at another replica when its own fails halfway.
//!
//! Replicas hold the same rows in different orders, so a position in one replica's scan means
//! nothing to another. Instead, the scan also reads each row's TSO and LSN, which identify the row
//! on every replica. It remembers the rows that it has delivered, restarts from the beginning at
//! the next replica, and filters those rows out.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int8Type, Int64Type};
use freshet_api::backend::{
    Backend, BatchStream, ChangeMode, ChangeOp, ScanColumn, ScanRequest, ScanSource,
};
use freshet_types::{Error, Result};
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::{HEDGE_DELAY, ReplicaBackends, ask_any, first_answer, put_suspects_last};

/// The hedge delay once a scan has delivered rows. It is longer than at the start, since the next
/// replica has to read everything again.
const HEDGE_DELAY_MID_SCAN: Duration = Duration::from_secs(2);
/// The most memory for remembering delivered rows, which is some 16 million rows of large commits.
/// Past it, a scan can no longer change replica.
const DELIVERED_BYTES_MAX: usize = 128 << 20;

/// Reads each row exactly once, from whichever replicas answer.
///
/// `reserve` is told how many bytes the delivered rows take to remember. If it refuses them, they
/// are forgotten, and the scan stays with its replica.
pub async fn scan(
    mut replicas: ReplicaBackends,
    mut scan: ScanRequest,
    reserve: impl FnMut(usize) -> bool + Send + 'static,
) -> Result<BatchStream> {
    if let [only] = &replicas[..] {
        return only.scan(scan).await;
    }
    if scan.columns.is_empty() {
        return scan_without_columns(replicas, scan).await;
    }
    put_suspects_last(&mut replicas);
    let wanted = (0..scan.columns.len()).collect();
    let reader = ResumableScan {
        identity_columns: IdentityColumns::add_to(&mut scan),
        replicas,
        scan,
        wanted,
        current: None,
        delivered: Some(Arc::default()),
        reserve: Box::new(reserve),
    };
    Ok(stream::try_unfold(reader, ResumableScan::next).boxed())
}

/// Runs a scan that has no columns. Its batches take no memory, so they are all collected before
/// any is delivered, and a failover simply starts again.
async fn scan_without_columns(replicas: ReplicaBackends, scan: ScanRequest) -> Result<BatchStream> {
    let read_all = |replica: Arc<dyn Backend>| {
        let scan = scan.clone();
        async move { replica.scan(scan).await?.try_collect::<Vec<_>>().await }
    };
    let batches = ask_any(scan.tablet, replicas, read_all).await?;
    Ok(stream::iter(batches).map(Ok).boxed())
}

struct ResumableScan {
    /// The replicas in the order in which to try them. `current` comes from the first.
    replicas: ReplicaBackends,
    scan: ScanRequest,
    /// The positions of the columns that the caller asked for.
    wanted: Vec<usize>,
    identity_columns: IdentityColumns,
    current: Option<BatchStream>,
    /// The rows delivered so far, or `None` once there are too many to remember.
    delivered: Option<Arc<DeliveredRows>>,
    reserve: Box<dyn FnMut(usize) -> bool + Send>,
}

impl ResumableScan {
    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        let (batch, rest) = match (self.current.take(), self.delivered.clone()) {
            (current, Some(delivered)) => self.next_from_any(current, delivered).await?,
            (current, None) => next_batch(current.expect("a replica has been read")).await?,
        };
        let Some(batch) = batch else {
            return Ok(None);
        };
        self.current = Some(rest);
        if let Some(delivered) = &mut self.delivered {
            Arc::make_mut(delivered).extend(self.identity_columns.identities(&batch));
            let bytes = delivered.bytes();
            if bytes > DELIVERED_BYTES_MAX || !(self.reserve)(bytes) {
                self.delivered = None;
                (self.reserve)(0);
            }
        }
        Ok(Some((batch.project(&self.wanted)?, self)))
    }

    async fn next_from_any(
        &mut self,
        mut current: Option<BatchStream>,
        delivered: Arc<DeliveredRows>,
    ) -> Result<(Option<RecordBatch>, BatchStream)> {
        let hedge_delay = current
            .as_ref()
            .map_or(HEDGE_DELAY, |_| HEDGE_DELAY_MID_SCAN);
        let (replicas, scan, identity_columns) =
            (&self.replicas, &self.scan, self.identity_columns);
        let sorted = OnceCell::new();
        let (delivered, sorted) = (&delivered, &sorted);
        let ask = |index: usize| match current.take() {
            Some(current) => next_batch(current).left_future(),
            None => async move {
                let batches = replicas[index].scan(scan.clone()).await?;
                if delivered.lsns.is_empty() {
                    return next_batch(batches).await;
                }
                let sort = || {
                    let delivered = Arc::clone(delivered);
                    spawn_blocking(move || delivered.sorted())
                };
                let sorted = Arc::clone(sorted.get_or_try_init(sort).await?);
                next_batch(skip_delivered(sorted, identity_columns, batches)).await
            }
            .right_future(),
        };
        let (winner, answer) = first_answer(scan.tablet, replicas, hedge_delay, ask).await?;
        if winner > 0 && !delivered.lsns.is_empty() {
            let (tablet, backend) = (scan.tablet, replicas[winner].link());
            tracing::info!("a scan of tablet {tablet} goes on at {backend}");
        }
        self.replicas.rotate_left(winner);
        Ok(answer)
    }
}

async fn next_batch(mut batches: BatchStream) -> Result<(Option<RecordBatch>, BatchStream)> {
    Ok((batches.try_next().await?, batches))
}

fn skip_delivered(
    delivered: Arc<Vec<RowIdentity>>,
    identity_columns: IdentityColumns,
    batches: BatchStream,
) -> BatchStream {
    let rest = batches.map(move |batch| {
        let batch = batch?;
        let is_new = |identity| delivered.binary_search(&identity).is_err();
        let new: Vec<_> = identity_columns.identities(&batch).map(is_new).collect();
        Ok::<_, Error>(filter_record_batch(&batch, &BooleanArray::from(new))?)
    });
    let rest = rest.try_filter(|batch| future::ready(batch.num_rows() > 0));
    rest.boxed()
}

/// Identifies a row on every replica: its TSO and its LSN. An update gives two change rows with one
/// LSN, so the LSN of the first is negated.
type RowIdentity = (i64, i64);

/// The positions of the columns that identify a row.
#[derive(Clone, Copy)]
struct IdentityColumns {
    tso: usize,
    lsn: usize,
    op: Option<usize>,
}

impl IdentityColumns {
    /// Adds the identity columns that a scan does not already read.
    fn add_to(scan: &mut ScanRequest) -> Self {
        let has_pairs = matches!(scan.source, ScanSource::Changes(_, ChangeMode::Detail));
        let mut position = |column| {
            let known = scan.columns.iter().position(|other| *other == column);
            known.unwrap_or_else(|| {
                scan.columns.push(column);
                scan.columns.len() - 1
            })
        };
        Self {
            tso: position(ScanColumn::Tso),
            lsn: position(ScanColumn::Lsn),
            op: has_pairs.then(|| position(ScanColumn::Op)),
        }
    }

    fn identities(self, batch: &RecordBatch) -> impl Iterator<Item = RowIdentity> {
        let numbers = |at: usize| batch.column(at).as_primitive::<Int64Type>().values();
        let ops = self
            .op
            .map(|at| batch.column(at).as_primitive::<Int8Type>());
        let rows = numbers(self.tso).iter().zip(numbers(self.lsn)).enumerate();
        rows.map(move |(row, (tso, lsn))| {
            let is_before = ops.is_some_and(|ops| ops.value(row) == ChangeOp::UpdateBefore as i8);
            (*tso, if is_before { -lsn } else { *lsn })
        })
    }
}

/// The identities of delivered rows. They are kept unsorted, since most scans never fail over and
/// so never look one up.
#[derive(Clone, Default)]
struct DeliveredRows {
    /// Each TSO with the number of consecutive rows that have it.
    tsos: Vec<(i64, usize)>,
    lsns: Vec<i64>,
}

impl DeliveredRows {
    fn extend(&mut self, identities: impl Iterator<Item = RowIdentity>) {
        for (tso, lsn) in identities {
            match self.tsos.last_mut() {
                Some((last, count)) if *last == tso => *count += 1,
                _ => self.tsos.push((tso, 1)),
            }
            self.lsns.push(lsn);
        }
    }

    fn bytes(&self) -> usize {
        self.tsos.capacity() * size_of::<(i64, usize)>() + self.lsns.capacity() * size_of::<i64>()
    }

    fn sorted(&self) -> Arc<Vec<RowIdentity>> {
        let tsos = self.tsos.iter();
        let tsos = tsos.flat_map(|(tso, count)| std::iter::repeat_n(*tso, *count));
        let mut identities: Vec<_> = tsos.zip(self.lsns.iter().copied()).collect();
        identities.sort_unstable();
        Arc::new(identities)
    }
}

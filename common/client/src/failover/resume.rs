//! A scan that goes on at another replica when its own fails halfway.
//!
//! Replicas hold the same rows in different orders, so a position means nothing to another one.
//! Instead each row comes with its TSO and LSN, which name it on all of them. The reader notes
//! those that it has passed on, and leaves them out of the next replica's scan.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int8Type, Int64Type};
use freshet_api::backend::{Backend, Batches, ChangeMode, ChangeOp, Scan, ScanColumn, Source};
use freshet_types::{Error, Result};
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::{PATIENCE, Replicas, ask_any, put_suspects_last, race};

/// Longer than at the start, since the next replica has to read everything again.
const PATIENCE_UNDER_WAY: Duration = Duration::from_secs(2);
/// A scan that has noted this much, some 16 million rows of large commits, stays with its replica.
const NOTES_BYTES_MAX: usize = 128 << 20;

/// Reads each row exactly once, from whichever replicas answer.
pub async fn scan(mut replicas: Replicas, mut scan: Scan) -> Result<Batches> {
    if let [only] = &replicas[..] {
        return only.scan(scan).await;
    }
    if scan.columns.is_empty() {
        return count(replicas, scan).await;
    }
    put_suspects_last(&mut replicas);
    let wanted = (0..scan.columns.len()).collect();
    let reader = Reader {
        naming: Naming::add_to(&mut scan),
        replicas,
        scan,
        wanted,
        current: None,
        passed: Some(Arc::default()),
    };
    Ok(stream::try_unfold(reader, Reader::next).boxed())
}

/// Batches without columns take no room, so none is passed on before the last has come.
async fn count(replicas: Replicas, scan: Scan) -> Result<Batches> {
    let read_all = |replica: Arc<dyn Backend>| {
        let scan = scan.clone();
        async move { replica.scan(scan).await?.try_collect::<Vec<_>>().await }
    };
    let batches = ask_any(scan.tablet, replicas, read_all).await?;
    Ok(stream::iter(batches).map(Ok).boxed())
}

struct Reader {
    /// The first is the one that `current` comes from.
    replicas: Replicas,
    scan: Scan,
    /// The positions of the columns that the caller asked for.
    wanted: Vec<usize>,
    naming: Naming,
    current: Option<Batches>,
    /// `None` once they are too many.
    passed: Option<Arc<Notes>>,
}

impl Reader {
    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        let (batch, rest) = match (self.current.take(), self.passed.clone()) {
            (current, Some(passed)) => self.next_from_any(current, passed).await?,
            (current, None) => first_of(current.expect("a replica has been read")).await?,
        };
        let Some(batch) = batch else {
            return Ok(None);
        };
        self.current = Some(rest);
        if let Some(passed) = &mut self.passed {
            Arc::make_mut(passed).extend(self.naming.names(&batch));
        }
        self.passed.take_if(|notes| notes.bytes() > NOTES_BYTES_MAX);
        Ok(Some((batch.project(&self.wanted)?, self)))
    }

    async fn next_from_any(
        &mut self,
        mut current: Option<Batches>,
        passed: Arc<Notes>,
    ) -> Result<(Option<RecordBatch>, Batches)> {
        let patience = current.as_ref().map_or(PATIENCE, |_| PATIENCE_UNDER_WAY);
        let (replicas, scan, naming) = (&self.replicas, &self.scan, self.naming);
        let sorted = OnceCell::new();
        let (passed, sorted) = (&passed, &sorted);
        let ask = |index: usize| match current.take() {
            Some(current) => first_of(current).left_future(),
            None => async move {
                let batches = replicas[index].scan(scan.clone()).await?;
                if passed.numbers.is_empty() {
                    return first_of(batches).await;
                }
                let sort = || {
                    let passed = Arc::clone(passed);
                    spawn_blocking(move || passed.sorted())
                };
                let sorted = Arc::clone(sorted.get_or_try_init(sort).await?);
                first_of(without(sorted, naming, batches)).await
            }
            .right_future(),
        };
        let (winner, answer) = race(scan.tablet, replicas, patience, ask).await?;
        if winner > 0 && !passed.numbers.is_empty() {
            let (tablet, backend) = (scan.tablet, replicas[winner].link());
            tracing::info!("a scan of tablet {tablet} goes on at {backend}");
        }
        self.replicas.rotate_left(winner);
        Ok(answer)
    }
}

async fn first_of(mut batches: Batches) -> Result<(Option<RecordBatch>, Batches)> {
    Ok((batches.try_next().await?, batches))
}

fn without(passed: Arc<Vec<Name>>, naming: Naming, batches: Batches) -> Batches {
    let rest = batches.map(move |batch| {
        let batch = batch?;
        let is_new = |name| passed.binary_search(&name).is_err();
        let new: Vec<_> = naming.names(&batch).map(is_new).collect();
        Ok::<_, Error>(filter_record_batch(&batch, &BooleanArray::from(new))?)
    });
    let rest = rest.try_filter(|batch| future::ready(batch.num_rows() > 0));
    rest.boxed()
}

/// A row's TSO and its LSN, negated for the first of the two rows that an update gives.
type Name = (i64, i64);

/// The positions of the columns that name a row.
#[derive(Clone, Copy)]
struct Naming {
    tso: usize,
    lsn: usize,
    op: Option<usize>,
}

impl Naming {
    fn add_to(scan: &mut Scan) -> Self {
        let has_pairs = matches!(scan.source, Source::Changes(_, ChangeMode::Detail));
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

    fn names(self, batch: &RecordBatch) -> impl Iterator<Item = Name> {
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

/// Names in the order in which they came, since most scans never need to look one up.
#[derive(Clone, Default)]
struct Notes {
    /// Each TSO with the number of consecutive rows that have it.
    tsos: Vec<(i64, usize)>,
    numbers: Vec<i64>,
}

impl Notes {
    fn extend(&mut self, names: impl Iterator<Item = Name>) {
        for (tso, number) in names {
            match self.tsos.last_mut() {
                Some((last, count)) if *last == tso => *count += 1,
                _ => self.tsos.push((tso, 1)),
            }
            self.numbers.push(number);
        }
    }

    fn bytes(&self) -> usize {
        size_of_val(&self.tsos[..]) + size_of_val(&self.numbers[..])
    }

    fn sorted(&self) -> Arc<Vec<Name>> {
        let tsos = self.tsos.iter();
        let tsos = tsos.flat_map(|(tso, count)| std::iter::repeat_n(*tso, *count));
        let mut names: Vec<_> = tsos.zip(self.numbers.iter().copied()).collect();
        names.sort_unstable();
        Arc::new(names)
    }
}

//! Turning a stream of unsorted batches into sorted runs.
//!
//! Half of a write's buffer fills while the other half is sorted into segments. If the future
//! is dropped, nothing holds their files and the next sweep deletes them.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{Int8Type, Int64Type, SchemaRef};
use bytes::Bytes;
use freshet_api::backend::{ACTION_FIELD, Action, StagePart, Tally, Write};
use freshet_env::memory::{self, overhead_bytes, split};
use freshet_env::settings::Settings;
use freshet_types::schema::KeyModel;
use freshet_types::{Result, TabletId, bail};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::StagedWrite;
use super::record::LogRecord;
use crate::resources::{Charge, Quotas, Usage};
use crate::segment::{BUFFER_BYTES_MAX, Keys, Segment, SegmentStore, TIGHT_BUFFER_BYTES};

/// Sorting this much takes less time than handing it to another thread.
const INLINE_BYTES_MAX: usize = 64 << 10;
const PARALLEL_FILES_MAX: usize = 8;

type Buffered = BTreeMap<TabletId, Vec<RecordBatch>>;
type Runs = Vec<(TabletId, Segment)>;

/// A sealed write. Its files are durable, and it only remains to log `record`.
pub struct Received {
    pub write: StagedWrite,
    pub record: Bytes,
    pub bytes: usize,
}

pub async fn receive(
    write: Write,
    mut parts: BoxStream<'static, StagePart>,
    settings: &Settings,
    segments: &Arc<SegmentStore>,
    all_buffers: &Arc<Usage>,
) -> Result<Received> {
    let quota = Quotas::new(settings).write_buffers();
    let mut receiver = Receiver {
        layout: write.batch_schema(),
        write,
        segments: Arc::clone(segments),
        buffer_bytes_max: settings.write_buffer_bytes.min(BUFFER_BYTES_MAX).min(quota) / 2,
        all_buffers: Arc::clone(all_buffers),
        quota,
        shares: BTreeMap::new(),
        buffered: Buffered::new(),
        buffered_bytes: all_buffers.charge(0),
        total_bytes: 0,
        spilling: None,
        runs: Runs::new(),
    };
    while let Some(part) = parts.next().await {
        match part {
            StagePart::Rows { tablet, batch } => receiver.add(tablet, &batch).await?,
            StagePart::Seal(tallies) => {
                receiver.verify(tallies)?;
                return receiver.finish(settings.logged_write_bytes_max).await;
            }
        }
    }
    bail!(Unavailable, "the write ended before all its rows were sent")
}

struct Receiver {
    write: Write,
    layout: SchemaRef,
    segments: Arc<SegmentStore>,
    buffer_bytes_max: usize,
    /// Those of every write, and what they may hold.
    all_buffers: Arc<Usage>,
    quota: usize,
    /// Each share's tally and last LSN.
    shares: BTreeMap<TabletId, (Tally, i64)>,
    buffered: Buffered,
    buffered_bytes: Charge,
    total_bytes: usize,
    spilling: Option<AbortOnDropHandle<Result<Runs>>>,
    runs: Runs,
}

impl Receiver {
    async fn add(&mut self, tablet: TabletId, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        for (piece, bytes) in split(self.admit(tablet, batch)?, self.buffer_bytes_max) {
            let buffered_bytes = self.buffered_bytes.bytes();
            let is_crowding = buffered_bytes > TIGHT_BUFFER_BYTES
                && (self.all_buffers.bytes() > self.quota || memory::is_tight());
            if is_crowding || buffered_bytes + bytes > self.buffer_bytes_max {
                self.spill().await?;
            }
            self.total_bytes += bytes;
            self.buffered_bytes.add(bytes + overhead_bytes(&piece));
            self.buffered.entry(tablet).or_default().push(piece);
        }
        Ok(())
    }

    /// Refuses whatever apply could not handle, since apply cannot refuse a commit.
    fn admit(&mut self, tablet: TabletId, batch: &RecordBatch) -> Result<RecordBatch> {
        let batch = RecordBatch::try_new(Arc::clone(&self.layout), batch.columns().to_vec())?;
        if let Some(actions) = batch.column_by_name(ACTION_FIELD) {
            let highest = match self.write.schema.model {
                KeyModel::Unique => Action::Delete,
                KeyModel::Duplicate => Action::Put,
            };
            let allowed = Action::Put as i8..=highest as i8;
            let actions = actions.as_primitive::<Int8Type>().values();
            if !actions.iter().all(|action| allowed.contains(action)) {
                bail!(Internal, "a staged row has an action that its table lacks");
            }
        }
        let (tally, last_lsn) = self.shares.entry(tablet).or_default();
        let lsns = batch.column(batch.num_columns() - 1);
        let lsns = lsns.as_primitive::<Int64Type>().values();
        if lsns[0] <= *last_lsn || !lsns.is_sorted_by(|earlier, later| earlier < later) {
            bail!(Internal, "rows for tablet {tablet} arrived out of order");
        }
        *last_lsn = lsns[lsns.len() - 1];
        tally.add(&batch);
        Ok(batch)
    }

    fn verify(&self, mut sent: Vec<(TabletId, Tally)>) -> Result<()> {
        sent.retain(|(_, tally)| tally.rows > 0);
        sent.sort_by_key(|(tablet, _)| *tablet);
        let received = self.shares.iter().map(|(id, (tally, _))| (*id, *tally));
        if !received.eq(sent) {
            bail!(Internal, "a write's rows were lost or doubled in transit");
        }
        Ok(())
    }

    async fn finish(mut self, logged_bytes_max: usize) -> Result<Received> {
        let has_files = self.spilling.is_some();
        if has_files || self.total_bytes > logged_bytes_max {
            let last = self.start_spill();
            self.finish_spill().await?;
            self.runs.extend(last.await??);
        } else if self.buffered_bytes.bytes() <= INLINE_BYTES_MAX {
            return self.seal();
        }
        spawn_blocking(move || self.seal()).await?
    }

    fn seal(self) -> Result<Received> {
        if !self.runs.is_empty() {
            self.segments.sync()?;
        }
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for (tablet, run) in self.runs {
            shares.entry(tablet).or_default().push(run);
        }
        for (tablet, batches) in self.buffered {
            let run = Segment::in_memory(sort(batches, self.write.schema.key_count)?);
            shares.entry(tablet).or_default().push(run);
        }
        let write = StagedWrite {
            id: self.write.id,
            deadline: self.write.deadline,
            kind: self.write.kind,
            shares,
        };
        Ok(Received {
            record: LogRecord::encode_staged(&write)?,
            write,
            bytes: self.total_bytes,
        })
    }

    async fn spill(&mut self) -> Result<()> {
        self.finish_spill().await?;
        self.spilling = Some(self.start_spill());
        Ok(())
    }

    fn start_spill(&mut self) -> AbortOnDropHandle<Result<Runs>> {
        let charge = mem::replace(&mut self.buffered_bytes, self.all_buffers.charge(0));
        let (segments, key_count) = (Arc::clone(&self.segments), self.write.schema.key_count);
        let files = stream::iter(mem::take(&mut self.buffered)).map(move |(tablet, batches)| {
            let segments = Arc::clone(&segments);
            async move {
                segments.disk.make_room().await?;
                let write = move || Ok((tablet, segments.write(&sort(batches, key_count)?)?));
                spawn_blocking(write).await?
            }
        });
        let runs = files.buffer_unordered(PARALLEL_FILES_MAX).try_collect();
        AbortOnDropHandle::new(tokio::spawn(async {
            let _charge = charge;
            runs.await
        }))
    }

    async fn finish_spill(&mut self) -> Result<()> {
        if let Some(spilling) = self.spilling.take() {
            self.runs.extend(spilling.await??);
        }
        Ok(())
    }
}

/// The sort is stable, so the rows of a key stay in LSN order.
fn sort(batches: Vec<RecordBatch>, key_count: usize) -> Result<RecordBatch> {
    let batch = concat_batches(batches[0].schema_ref(), &batches)?;
    drop(batches);
    let keys = Keys::new(&batch.columns()[..key_count])?;
    Ok(match keys.sorting(batch.num_rows() as u32) {
        Some(order) => take_record_batch(&batch, &UInt32Array::from(order))?,
        None => batch,
    })
}

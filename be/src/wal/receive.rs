//! Receives a write: turns its stream of unsorted batches into *staged runs* for each tablet. A
//! staged run is a segment of one write's rows for one tablet, sorted by key and then LSN.
//!
//! One half of the write's buffer fills while the other half is sorted and written to segment
//! files. If the future is dropped, nothing holds those files and the next sweep deletes them.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int64Type, SchemaRef};
use bytes::Bytes;
use freshet_api::backend::{FragmentChecksum, StageMessage, WriteHeader};
use freshet_env::memory::{self, overhead_bytes, split_batch};
use freshet_env::settings::Settings;
use freshet_types::{Result, TabletId, bail};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::StagedRows;
use super::record::WalRecord;
use super::staged_rows::sort_by_key;
use crate::resources::{MemoryCharge, MemoryQuotas, MemoryUsage};
use crate::segment::{BUFFER_BYTES_MAX, Segment, SegmentStore, TIGHT_BUFFER_BYTES};

/// Sorting this much takes less time than handing it to another thread.
const QUICK_SORT_BYTES_MAX: usize = 64 << 10;
const PARALLEL_FILES_MAX: usize = 8;

type BufferedRows = BTreeMap<TabletId, Vec<RecordBatch>>;
type SpilledRuns = Vec<(TabletId, Segment)>;

/// A write that has arrived in full. Its files are durable, and it only remains to log `record`.
pub struct ReceivedWrite {
    pub write: StagedRows,
    pub record: Bytes,
    pub bytes: usize,
}

/// Reads a write's stream to its last message. Its buffers are charged to `all_buffers`.
pub async fn receive(
    write: WriteHeader,
    mut messages: BoxStream<'static, StageMessage>,
    settings: &Settings,
    segments: &Arc<SegmentStore>,
    all_buffers: &Arc<MemoryUsage>,
) -> Result<ReceivedWrite> {
    let quota = MemoryQuotas::new(settings).write_buffers();
    let mut receiver = WriteReceiver {
        batch_schema: write.batch_schema(),
        write,
        segments: Arc::clone(segments),
        buffer_bytes_max: settings.write_buffer_bytes.min(BUFFER_BYTES_MAX).min(quota) / 2,
        all_buffers: Arc::clone(all_buffers),
        quota,
        fragments: BTreeMap::new(),
        buffered: BufferedRows::new(),
        buffered_bytes: all_buffers.charge(0),
        total_bytes: 0,
        spilling: None,
        runs: SpilledRuns::new(),
    };
    while let Some(message) = messages.next().await {
        match message {
            StageMessage::Rows { tablet, batch } => receiver.add(tablet, &batch).await?,
            StageMessage::Seal(checksums) => {
                receiver.verify(checksums)?;
                return receiver.finish(settings.logged_write_bytes_max).await;
            }
        }
    }
    bail!(Unavailable, "the write ended before all its rows were sent")
}

struct WriteReceiver {
    write: WriteHeader,
    batch_schema: SchemaRef,
    segments: Arc<SegmentStore>,
    buffer_bytes_max: usize,
    /// The memory that the buffers of all writes use, which `quota` limits.
    all_buffers: Arc<MemoryUsage>,
    quota: usize,
    /// The checksum and the last LSN of each tablet's fragment so far.
    fragments: BTreeMap<TabletId, (FragmentChecksum, i64)>,
    buffered: BufferedRows,
    buffered_bytes: MemoryCharge,
    total_bytes: usize,
    spilling: Option<AbortOnDropHandle<Result<SpilledRuns>>>,
    runs: SpilledRuns,
}

impl WriteReceiver {
    async fn add(&mut self, tablet: TabletId, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        for (piece, bytes) in split_batch(self.admit(tablet, batch)?, self.buffer_bytes_max) {
            let buffered_bytes = self.buffered_bytes.bytes();
            let is_short_of_memory = buffered_bytes > TIGHT_BUFFER_BYTES
                && (self.all_buffers.bytes() > self.quota || memory::is_tight());
            if is_short_of_memory || buffered_bytes + bytes > self.buffer_bytes_max {
                self.spill().await?;
            }
            self.total_bytes += bytes;
            self.buffered_bytes.add(bytes + overhead_bytes(&piece));
            self.buffered.entry(tablet).or_default().push(piece);
        }
        Ok(())
    }

    /// Validates a batch and adds it to the checksum. Anything that apply could not handle must be
    /// refused here, because apply cannot refuse a commit.
    fn admit(&mut self, tablet: TabletId, batch: &RecordBatch) -> Result<RecordBatch> {
        let batch = RecordBatch::try_new(Arc::clone(&self.batch_schema), batch.columns().to_vec())?;
        self.write.check_actions(&batch)?;
        let (checksum, last_lsn) = self.fragments.entry(tablet).or_default();
        let lsns = batch.column(batch.num_columns() - 1);
        let lsns = lsns.as_primitive::<Int64Type>().values();
        if lsns[0] <= *last_lsn || !lsns.is_sorted_by(|earlier, later| earlier < later) {
            bail!(Internal, "rows for tablet {tablet} arrived out of order");
        }
        *last_lsn = lsns[lsns.len() - 1];
        checksum.add(&batch);
        Ok(batch)
    }

    fn verify(&self, mut sent: Vec<(TabletId, FragmentChecksum)>) -> Result<()> {
        sent.retain(|(_, checksum)| checksum.rows > 0);
        sent.sort_by_key(|(tablet, _)| *tablet);
        let received = self
            .fragments
            .iter()
            .map(|(id, (checksum, _))| (*id, *checksum));
        if !received.eq(sent) {
            bail!(Internal, "a write's rows were lost or doubled in transit");
        }
        Ok(())
    }

    async fn finish(mut self, logged_bytes_max: usize) -> Result<ReceivedWrite> {
        let has_files = self.spilling.is_some();
        if has_files || self.total_bytes > logged_bytes_max {
            let last = self.start_spill();
            self.finish_spill().await?;
            self.runs.extend(last.await??);
        } else if self.buffered_bytes.bytes() <= QUICK_SORT_BYTES_MAX {
            return self.into_received();
        }
        spawn_blocking(move || self.into_received()).await?
    }

    fn into_received(self) -> Result<ReceivedWrite> {
        if !self.runs.is_empty() {
            self.segments.sync()?;
        }
        let mut fragments = BTreeMap::<_, Vec<_>>::new();
        for (tablet, run) in self.runs {
            fragments.entry(tablet).or_default().push(run);
        }
        for (tablet, batches) in self.buffered {
            let run = Segment::in_memory(sort(batches, self.write.schema.key_count)?);
            fragments.entry(tablet).or_default().push(run);
        }
        let write = StagedRows {
            id: self.write.id,
            deadline: self.write.deadline,
            kind: self.write.kind,
            fragments,
        };
        Ok(ReceivedWrite {
            record: WalRecord::encode_staged(&write)?,
            write,
            bytes: self.total_bytes,
        })
    }

    async fn spill(&mut self) -> Result<()> {
        self.finish_spill().await?;
        self.spilling = Some(self.start_spill());
        Ok(())
    }

    fn start_spill(&mut self) -> AbortOnDropHandle<Result<SpilledRuns>> {
        let charge = mem::replace(&mut self.buffered_bytes, self.all_buffers.charge(0));
        let (segments, key_count) = (Arc::clone(&self.segments), self.write.schema.key_count);
        let files = stream::iter(mem::take(&mut self.buffered)).map(move |(tablet, batches)| {
            let segments = Arc::clone(&segments);
            async move {
                segments.disk.free_up_space().await?;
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

fn sort(batches: Vec<RecordBatch>, key_count: usize) -> Result<RecordBatch> {
    let batch = concat_batches(batches[0].schema_ref(), &batches)?;
    drop(batches);
    sort_by_key(batch, key_count)
}

//! `@next`: waiting for a stream to have records, and choosing where its batch ends.
//!
//! Binding cannot wait. So a statement that meets `@next` on a stream which is not pinned ends its
//! attempt, and the session runs it again with the batch that [`NextBatch::wait`] returns.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use freshet_cluster::{ClusterManager, StreamBacklog};
use freshet_meta::Stream;
use freshet_syntax::Properties;
use freshet_types::partition::Partition;
use freshet_types::{Result, StreamId, TableId, bail, error};
use tokio::time::{Instant, timeout_at};

use crate::engine::Engine;
use crate::transaction::PinnedBatch;

const WAIT_MS_MAX: u64 = 300_000;

pub struct NextBatch {
    pub stream: StreamId,
    table: TableId,
    partitions: Option<Vec<Arc<Partition>>>,
    records_max: Option<u64>,
    wait_max: Duration,
    /// Whether the statement consumes the stream. If so, a batch that must be redelivered is taken
    /// unchanged, with no wait and no row limit.
    consumes: bool,
}

impl NextBatch {
    pub(super) fn new(
        stream: &Stream,
        partitions: Option<Vec<Arc<Partition>>>,
        parameters: &Properties,
        consumes: bool,
    ) -> Result<Self> {
        let (mut records_max, mut wait_ms) = (None, 0);
        for (key, value) in parameters {
            let number = |range: RangeInclusive<u64>| {
                let number = value.parse().ok().filter(|number| range.contains(number));
                let (least, most) = range.into_inner();
                number.ok_or_else(|| error!(
                    Invalid,
                    "Parameter '{key}' of @next must be a whole number from {least} to {most}, not '{value:.64}'"
                ))
            };
            match key.to_ascii_lowercase().as_str() {
                "max_rows" => records_max = Some(number(1..=i64::MAX as u64)?),
                "wait_ms" => wait_ms = number(0..=WAIT_MS_MAX)?,
                _ => bail!(
                    Invalid,
                    "Unknown parameter '{key:.64}' of @next; it takes max_rows and wait_ms"
                ),
            }
        }
        Ok(Self {
            stream: stream.id,
            table: stream.table,
            partitions,
            records_max,
            wait_max: Duration::from_millis(wait_ms),
            consumes,
        })
    }

    /// Waits for records, up to the time limit, and returns the batch. The statement has passed a
    /// read barrier, so this frontend's own state is fresh enough. No snapshot is held during the
    /// wait, because backends would keep old rows for it.
    pub async fn wait(&self, engine: &Engine, may_wait: bool) -> Result<PinnedBatch> {
        let cluster = &engine.cluster;
        let deadline = Instant::now()
            + if may_wait {
                self.wait_max
            } else {
                Duration::ZERO
            };
        loop {
            let changed = cluster.commit_watcher.next_change(self.table);
            let (pin, is_worth_waiting) = self.choose(cluster).await?;
            if !is_worth_waiting || deadline <= Instant::now() {
                return Ok(pin);
            }
            drop(pin);
            tokio::select! {
                _ = timeout_at(deadline, changed.cancelled()) => {}
                () = engine.closing.cancelled() => {
                    bail!(Unavailable, "This frontend is shutting down, so the wait has ended")
                }
            }
        }
    }

    /// Returns the batch as it stands now, and whether it is empty and so worth waiting on.
    async fn choose(&self, cluster: &ClusterManager) -> Result<(PinnedBatch, bool)> {
        let mut pin = PinnedBatch::whole(cluster.meta.latest_snapshot());
        let stream = pin.snapshot.state.stream(self.stream);
        let is_readable = stream.is_ok_and(|stream| stream.stale.is_none());
        let (true, Ok(mut backlog)) = (is_readable, StreamBacklog::of(&pin.snapshot, self.stream))
        else {
            // Do not wait. The statement's next attempt reports what is wrong with the stream.
            return Ok((pin, false));
        };
        backlog.narrow(self.partitions.as_deref());
        if self.consumes && backlog.has_delivered() {
            return Ok((pin, false));
        }
        let counts = backlog
            .count_records(cluster, self.records_max.unwrap_or(0))
            .await?;
        pin.end = self.records_max.and_then(|most| counts.batch_end(most));
        Ok((pin, counts.records == 0))
    }
}

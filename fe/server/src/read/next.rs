//! `@next`: waiting for a stream to have records, and choosing where its batch ends.
//!
//! Planning cannot wait. So a statement that meets `@next` on a stream which is not pinned gives up
//! its attempt, and is tried again with the batch that [`Next::measure`] finds.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use freshet_meta::{Partition, Stream};
use freshet_syntax::Properties;
use freshet_types::{Result, StreamId, TableId, bail, error};
use tokio::time::{Instant, timeout_at};

use super::pending::Windows;
use crate::node::Node;
use crate::transaction::Pin;

const WAIT_MS_MAX: u64 = 300_000;

pub struct Next {
    pub stream: StreamId,
    table: TableId,
    partitions: Option<Vec<Arc<Partition>>>,
    records_max: Option<u64>,
    wait: Duration,
    /// A consumer takes a batch that must be repeated as it is.
    consumes: bool,
}

impl Next {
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
            wait: Duration::from_millis(wait_ms),
            consumes,
        })
    }

    /// The statement has passed a read barrier, so this frontend's own state is fresh enough. No
    /// snapshot is held during the wait, since backends would keep old rows for it.
    pub async fn measure(&self, node: &Node, may_wait: bool) -> Result<Pin> {
        let deadline = Instant::now() + if may_wait { self.wait } else { Duration::ZERO };
        loop {
            let stir = node.wakers.next_stir(self.table);
            let (pin, is_worth_waiting) = self.look(node).await?;
            if !is_worth_waiting || deadline <= Instant::now() {
                return Ok(pin);
            }
            drop(pin);
            tokio::select! {
                _ = timeout_at(deadline, stir.cancelled()) => {}
                () = node.wakers.closing.cancelled() => {
                    bail!(Unavailable, "This frontend is shutting down, so the wait has ended")
                }
            }
        }
    }

    async fn look(&self, node: &Node) -> Result<(Pin, bool)> {
        let mut pin = Pin::whole(node.meta.latest_snapshot());
        let stream = pin.snapshot.state.stream(self.stream);
        let is_sound = stream.is_ok_and(|stream| stream.stale.is_none());
        let (true, Ok(mut windows)) = (is_sound, Windows::of(&pin.snapshot, self.stream)) else {
            // The next attempt says what is wrong with the stream.
            return Ok((pin, false));
        };
        windows.narrow(self.partitions.as_deref());
        if self.consumes && windows.has_delivered() {
            return Ok((pin, false));
        }
        let census = windows.census(node, self.records_max.unwrap_or(0)).await?;
        pin.end = self.records_max.and_then(|most| census.batch_end(most));
        Ok((pin, census.records == 0))
    }
}

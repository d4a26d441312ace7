//! Has the backends count binlog records and rows, for the backlogs of streams and views.

use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::{Backend, RecordCountRequest, RecordCounts, ScanRequest, ScanSource};
use freshet_client::failover;
use freshet_meta::{MetaState, Table};
use freshet_types::partition::Partition;
use freshet_types::{Result, Tso};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::ClusterManager;

const TABLETS_AT_ONCE: usize = 32;
/// These two limit the counts that are made in the background, for monitoring.
pub const SAMPLES_AT_ONCE: usize = 8;
pub const COUNT_TIMEOUT: Duration = Duration::from_secs(3);

/// Nothing is asked until [`Self::total`].
pub struct RecordCounter<'a> {
    cluster: &'a ClusterManager,
    state: &'a MetaState,
    /// How many of the oldest records to list the commits of.
    listed_max: u64,
    counts: Vec<BoxFuture<'a, Result<RecordCounts>>>,
}

impl<'a> RecordCounter<'a> {
    pub fn new(cluster: &'a ClusterManager, state: &'a MetaState, listed_max: u64) -> Self {
        Self {
            cluster,
            state,
            listed_max,
            counts: Vec::new(),
        }
    }

    /// Adds the partition's records after a TSO.
    pub fn add_records(&mut self, partition: &'a Partition, after: Tso) {
        let (cluster, state) = (self.cluster, self.state);
        for (id, tablet) in state
            .tablets_of(partition)
            .filter(|(_, it)| it.version > after)
        {
            let count = RecordCountRequest {
                tablet: id,
                version: tablet.version,
                // A backend may still have records that have been purged, and they must not count.
                after: after.max(tablet.purged_through),
                listed_max: self.listed_max,
            };
            let ask =
                move |replica: Arc<dyn Backend>| async move { replica.count_records(count).await };
            let counted = async move {
                failover::ask_any(id, cluster.backends.replicas(state, tablet)?, ask).await
            };
            self.counts.push(counted.boxed());
        }
    }

    /// Adds the partition's rows, as if they were the records of one commit at `tso`.
    pub fn add_rows(&mut self, table: &Table, partition: &'a Partition, tso: Tso) {
        let (cluster, state) = (self.cluster, self.state);
        for (id, tablet) in state
            .tablets_of(partition)
            .filter(|(_, it)| it.version != Tso::ZERO)
        {
            let scan = ScanRequest {
                tablet: id,
                version: tablet.version,
                schema: table.schema().clone(),
                source: ScanSource::Rows { staged: Vec::new() },
                columns: Vec::new(),
                filters: Vec::new(),
            };
            let counted = async move {
                let replicas = cluster.backends.replicas(state, tablet)?;
                let (mut batches, mut rows) = (failover::scan(replicas, scan, |_| true).await?, 0);
                while let Some(batch) = batches.try_next().await? {
                    rows += batch.num_rows() as u64;
                }
                Ok(RecordCounts::of_commit(tso, rows))
            };
            self.counts.push(counted.boxed());
        }
    }

    pub async fn total(self) -> Result<RecordCounts> {
        let mut counts = stream::iter(self.counts).buffer_unordered(TABLETS_AT_ONCE);
        let mut total = RecordCounts::default();
        while let Some(count) = counts.try_next().await? {
            total.add(count, self.listed_max);
        }
        Ok(total)
    }
}

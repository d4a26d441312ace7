//! What only the backends know about a materialized view: its backlog, and the bytes that it holds.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use freshet_api::backend::RecordCounts;
use freshet_meta::{MaterializedView, MetaSnapshot, MetaState};
use freshet_types::{Result, TableId, Tso};
use futures::{StreamExt, stream};
use itertools::Itertools;
use tokio::time::timeout;

use crate::ClusterManager;
use crate::record_counter::{COUNT_TIMEOUT, RecordCounter, SAMPLES_AT_ONCE};

/// Each view's lag when it was last sampled, for the console and for metrics.
#[derive(Default)]
pub struct ViewLags(DashMap<TableId, Duration>);

impl ViewLags {
    pub fn latest(&self, view: &MaterializedView) -> Option<Duration> {
        self.0.get(&view.table).map(|lag| *lag)
    }
}

impl ClusterManager {
    pub(crate) async fn sample_view_lags(&self) {
        let snapshot = &self.meta.latest_snapshot();
        let (state, lags) = (&snapshot.state, &self.view_lags.0);
        lags.retain(|id, _| state.materialized_view(*id).is_some());
        let sample = async |view: Arc<MaterializedView>| {
            // If the backends cannot tell, the time since the last refresh keeps an alert firing.
            let lag = match timeout(COUNT_TIMEOUT, self.view_lag(snapshot, &view)).await {
                Ok(Ok(lag)) => lag,
                _ => self.time_since_refresh(state, &view),
            };
            lags.insert(view.table, lag);
        };
        let views = state.materialized_views().cloned().collect_vec();
        stream::iter(views)
            .for_each_concurrent(SAMPLES_AT_ONCE, sample)
            .await;
    }

    fn time_since_refresh(&self, state: &MetaState, view: &MaterializedView) -> Duration {
        let refreshed = state.view_progress(view).refreshed.unwrap_or(view.created);
        RecordCounts::of_commit(refreshed, 1).age(self.meta.now().unix_ms())
    }

    /// Counts the changes to the view's sources since its last refresh. A source with no binlog has
    /// no records to count.
    pub async fn view_backlog(
        &self,
        snapshot: &MetaSnapshot,
        view: &MaterializedView,
    ) -> Result<RecordCounts> {
        let state = &*snapshot.state;
        let mut counter = RecordCounter::new(self, state, 0);
        for source in &view.sources {
            let table = state.table(source.table)?;
            let after = state.view_progress(view).read_through(table.id);
            let after = after.unwrap_or(view.created);
            for partition in state.partitions_written_after(table, after) {
                counter.add_records(partition, after);
            }
            for retired in state
                .retired_partitions(table.id)
                .filter(|it| it.at > after)
            {
                counter.add_rows(table, &retired.partition, retired.at);
            }
        }
        counter.total().await
    }

    /// How long ago the oldest change was made that the view's stored rows lack. Where the binlog
    /// cannot tell, it is the time since the last refresh.
    pub async fn view_lag(
        &self,
        snapshot: &MetaSnapshot,
        view: &MaterializedView,
    ) -> Result<Duration> {
        let (state, now_ms) = (&*snapshot.state, self.meta.now().unix_ms());
        if !state.has_unread_changes(view) {
            return Ok(Duration::ZERO);
        }
        if !view.policy.is_incremental || state.view_progress(view).refreshed.is_none() {
            return Ok(self.time_since_refresh(state, view));
        }
        Ok(self.view_backlog(snapshot, view).await?.age(now_ms))
    }

    /// Counts the rows of all of the view's sources.
    pub async fn view_source_rows(
        &self,
        snapshot: &MetaSnapshot,
        view: &MaterializedView,
    ) -> Result<u64> {
        let mut counter = RecordCounter::new(self, &snapshot.state, 0);
        for source in &view.sources {
            let table = snapshot.state.table(source.table)?;
            for partition in &table.partitions {
                counter.add_rows(table, partition, Tso::ZERO);
            }
        }
        Ok(counter.total().await?.records)
    }

    /// The bytes of one replica of each of these tables, or `None` if some tablet has no replica
    /// that can be reached.
    pub async fn stored_bytes(&self, state: &MetaState, tables: &[TableId]) -> Option<u64> {
        let mut total = 0;
        for id in tables {
            let statuses = self.replica_statuses(state, state.table(*id).ok()?).await;
            let sizes = statuses.iter().map(|it| (it.tablet, it.bytes));
            total += sizes
                .into_grouping_map()
                .max()
                .into_values()
                .sum::<Option<u64>>()?;
        }
        Some(total)
    }
}

//! The backend's Prometheus metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use freshet_api::backend::ReplicaHealth;
use freshet_env::metrics::Metrics;
use freshet_types::Result;
use tokio::task::spawn_blocking;

use super::BackendNode;
use crate::compaction::CompactionMode;
use crate::segment::FileMapping;
use crate::storage::Storage;

#[derive(Default)]
struct ReplicaTotals {
    normal: u64,
    behind: u64,
    damaged: u64,
    data_bytes: u64,
    binlog_bytes: u64,
    tablets_to_compact: u64,
    bytes_to_compact: u64,
}

impl BackendNode {
    pub async fn measure(&self, metrics: &mut Metrics) -> Result<()> {
        let storage = Arc::clone(&self.storage);
        let totals = spawn_blocking(move || ReplicaTotals::of(&storage)).await?;
        let states = [
            ("normal", totals.normal),
            ("behind", totals.behind),
            ("damaged", totals.damaged),
        ];
        let states = states.map(|(state, count)| (vec![("state", state.to_owned())], count));
        metrics.gauges("replicas", "Replicas on this backend", states.into_iter());
        metrics.gauge("data_bytes", "The size of their rows", totals.data_bytes);
        metrics.gauge(
            "binlog_bytes",
            "What their binlogs add to that",
            totals.binlog_bytes,
        );
        let (segments, failures) = (&self.storage.segments, &self.storage.failures);
        metrics.gauge(
            "segment_files",
            "The files that hold them, and staged writes",
            segments.file_count() as u64,
        );
        metrics.gauge(
            "mapped_files",
            "Segment files that are mapped",
            FileMapping::count() as u64,
        );
        let buffers = [
            ("write_buffers", self.storage.write_buffers.bytes()),
            ("undecided_writes", self.storage.staging.undecided_bytes()),
            ("memtables", self.storage.memtables.bytes()),
            ("loaded_segments", segments.loaded_bytes()),
        ];
        let buffers = buffers.map(|(name, bytes)| (vec![("use", name.to_owned())], bytes as u64));
        metrics.gauges(
            "storage_heap_bytes",
            "The heap that the backend's buffers and caches hold",
            buffers.into_iter(),
        );
        let failures = [
            ("apply", &failures.commits),
            ("checkpoint", &failures.checkpoints),
            ("compaction", &failures.compactions),
        ];
        let failures = failures.map(|(work, count)| {
            (
                vec![("work", work.to_owned())],
                count.load(Ordering::Relaxed),
            )
        });
        metrics.counters(
            "storage_failures",
            "Attempts that failed, and will be made again",
            failures.into_iter(),
        );
        metrics.gauge(
            "compaction_backlog_tablets",
            "Replicas with files to merge or to compress",
            totals.tablets_to_compact,
        );
        metrics.gauge(
            "compaction_backlog_bytes",
            "What the next compaction of each of them would read",
            totals.bytes_to_compact,
        );
        metrics.gauge(
            "disk_full",
            "1 if writes are refused for lack of disk_reserve_bytes",
            self.storage.segments.disk.is_full().into(),
        );
        Ok(())
    }
}

impl ReplicaTotals {
    fn of(storage: &Storage) -> Self {
        let mut totals = Self::default();
        for tablet in storage.all_tablets() {
            let (state, tasks) = storage.plan(&tablet, CompactionMode::Background);
            if state.dropped.is_some() {
                continue;
            }
            let report = tablet.report();
            match report.health {
                ReplicaHealth::Healthy => totals.normal += 1,
                ReplicaHealth::Stalled => totals.behind += 1,
                ReplicaHealth::Damaged(_) => totals.damaged += 1,
            }
            totals.data_bytes += report.bytes - report.binlog_bytes;
            totals.binlog_bytes += report.binlog_bytes;
            totals.tablets_to_compact += u64::from(!tasks.is_empty());
            let inputs = tasks.iter().flat_map(|task| task.inputs.segments());
            totals.bytes_to_compact += inputs.map(|file| file.file_bytes()).sum::<u64>();
        }
        totals
    }
}

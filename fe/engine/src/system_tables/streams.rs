//! The system tables that list streams and their progress.

use std::sync::Arc;
use std::time::Duration;

use freshet_cluster::{ClusterManager, StreamBacklog};
use freshet_types::{Result, Tso};
use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::context::StatementContext;
use crate::listing::{Listing, ListingRow, NULL, cells};

const NOT_APPLICABLE: &str = "N/A";
const PARTITIONS_AT_ONCE: usize = 16;
/// A backlog that the backends have not counted within this time is shown as NULL, so that the
/// table can be read during an outage.
const BACKLOG_WAIT: Duration = Duration::from_secs(5);

pub fn streams(context: &StatementContext<'_>, listing: &mut Listing) -> Result<()> {
    let state = &context.state;
    for (database, stream) in context.visible().streams()? {
        let mut row = cells![
            database,
            stream.name,
            stream.id,
            "OLAP_TABLE_STREAM",
            stream.mode.name(),
            stream.comment
        ];
        row.extend(match state.table(stream.table) {
            Ok(table) => {
                let database = state.database_name(table.database)?;
                cells![table.name, database, "internal", "OLAP", true]
            }
            Err(_) => {
                let unknown = NOT_APPLICABLE;
                cells![unknown, unknown, unknown, unknown, false]
            }
        });
        let stale = state.stale_reason(stream);
        row.extend(cells![stale.is_some(), stale.unwrap_or(NOT_APPLICABLE)]);
        listing.push(row);
    }
    Ok(())
}

pub fn consumption(context: &StatementContext<'_>, listing: &mut Listing) -> Result<()> {
    let (state, mut backlogs) = (&context.snapshot.state, Vec::new());
    let text =
        |number: Option<i64>| number.map_or(NOT_APPLICABLE.to_owned(), |number| number.to_string());
    for (database, stream) in context.visible().streams()? {
        let Ok(of_stream) = StreamBacklog::of(&context.snapshot, stream.id) else {
            continue;
        };
        for progress in state.stream_progress(stream) {
            let offset = progress.offset.map(|tso| tso.0);
            let lag = match progress.head {
                Some(head) => offset.map(|offset| head.0 - offset),
                None => Some(0),
            };
            let time = progress.consumed_by.map_or(-1, Tso::unix_ms);
            listing.push(cells![
                database,
                stream.name,
                stream.id,
                progress.name,
                text(offset),
                text(lag),
                time,
                NULL,
                NULL
            ]);
            backlogs.push(of_stream.only(&progress.partitions));
        }
    }
    let (cluster, now_ms) = (
        context.cluster.clone(),
        context.environment.now.timestamp_millis(),
    );
    let backlogs = Arc::<[StreamBacklog]>::from(backlogs);
    listing.defer(2, move || {
        count_backlogs(cluster.clone(), backlogs.clone(), now_ms).boxed()
    });
    Ok(())
}

async fn count_backlogs(
    cluster: Arc<ClusterManager>,
    backlogs: Arc<[StreamBacklog]>,
    now_ms: i64,
) -> Vec<ListingRow> {
    let (cluster, backlogs, deadline) = (&cluster, &backlogs, Instant::now() + BACKLOG_WAIT);
    let backlog = |index: usize| async move {
        match timeout_at(deadline, backlogs[index].count_records(cluster, 0)).await {
            Ok(Ok(counts)) => cells![counts.records, counts.age(now_ms).as_millis()],
            _ => cells![NULL, NULL],
        }
    };
    let count_backlogs = stream::iter(0..backlogs.len()).map(backlog);
    count_backlogs.buffered(PARTITIONS_AT_ONCE).collect().await
}

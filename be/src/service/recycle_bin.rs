//! Has the recycle bin purged, oldest first, while this backend's disk is full.

use std::convert::Infallible;
use std::time::Duration;

use freshet_api::frontend::{Frontend, Heartbeat};
use freshet_types::{ErrorKind, Result, error};
use tokio::time::timeout;

use super::Node;
use super::heartbeat::HEARTBEAT_TIMEOUT;
use crate::storage::Storage;

/// Copies and commits need room too, and only writes ask for it.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Node {
    pub(super) async fn keep_making_room(&self, frontend: &dyn Frontend) -> Infallible {
        let disk = &self.storage.segments.disk;
        loop {
            let _ = timeout(CHECK_INTERVAL, disk.room_wanted.notified()).await;
            while disk.is_full() && self.purge_oldest(frontend).await {
                disk.purges.send_replace(true);
            }
            disk.purges.send_replace(false);
        }
    }

    /// False if nothing was purged.
    async fn purge_oldest(&self, frontend: &dyn Frontend) -> bool {
        let purged = self.try_purge_oldest(frontend).await;
        purged.unwrap_or_else(|cause| {
            tracing::debug!("the recycle bin was not purged: {cause}");
            // Another backend had it purged first, and there may be more.
            cause.kind == ErrorKind::Conflict
        })
    }

    async fn try_purge_oldest(&self, frontend: &dyn Frontend) -> Result<bool> {
        let heartbeat = Heartbeat {
            needs_room: true,
            ..self.heartbeat()
        };
        let reply = timeout(HEARTBEAT_TIMEOUT, frontend.heartbeat(heartbeat)).await;
        let reply = reply.map_err(|_| error!(Unavailable, "the frontend does not answer"))??;
        let Some((tso, tablets)) = reply.purged else {
            return Ok(false);
        };
        self.storage.hear_of(tso).await?;
        // The files cannot wait for older snapshots to end, since the waiting write holds one.
        let erase = move |storage: &Storage| {
            for tablet in tablets.iter().filter_map(|id| storage.tablet(*id)) {
                tablet.abandon(tso);
            }
            storage.checkpoint()?;
            storage.segments.disk.measure();
            Ok(())
        };
        self.storage.attempt(erase).await.map(|()| true)
    }
}

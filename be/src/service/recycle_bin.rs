//! Frees disk space by asking a frontend to purge the recycle bin, oldest item first, while this
//! backend's disk is full.

use std::convert::Infallible;
use std::time::Duration;

use freshet_api::frontend::{BackendHeartbeat, Frontend};
use freshet_types::{ErrorKind, Result, error};
use tokio::time::timeout;

use super::BackendNode;
use super::heartbeat::HEARTBEAT_TIMEOUT;
use crate::storage::Storage;

/// Only writes ask for free space, but copies and commits need it too, so the disk is also checked
/// at this interval.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

enum PurgeOutcome {
    Purged,
    /// Another backend had the same item purged first. The bin may hold more.
    LostRace,
    NothingLeft,
}

impl BackendNode {
    pub(super) async fn keep_freeing_disk_space(&self, frontend: &dyn Frontend) -> Infallible {
        let disk = &self.storage.segments.disk;
        loop {
            let _ = timeout(CHECK_INTERVAL, disk.space_wanted.notified()).await;
            while disk.is_full() {
                match self.purge_oldest(frontend).await {
                    Ok(PurgeOutcome::Purged | PurgeOutcome::LostRace) => {}
                    Ok(PurgeOutcome::NothingLeft) => break,
                    Err(cause) => {
                        tracing::debug!("the recycle bin was not purged: {cause}");
                        break;
                    }
                }
                disk.purges.send_replace(true);
            }
            disk.purges.send_replace(false);
        }
    }

    async fn purge_oldest(&self, frontend: &dyn Frontend) -> Result<PurgeOutcome> {
        let heartbeat = BackendHeartbeat {
            needs_disk_space: true,
            ..self.heartbeat()
        };
        let reply = timeout(HEARTBEAT_TIMEOUT, frontend.heartbeat(heartbeat)).await;
        let reply = reply.map_err(|_| error!(Unavailable, "the frontend does not answer"))?;
        let reply = match reply {
            // The heartbeat's reply has no field for this, so it crosses the wire as an error.
            Err(cause) if cause.kind == ErrorKind::Conflict => return Ok(PurgeOutcome::LostRace),
            reply => reply?,
        };
        let Some((tso, tablets)) = reply.recycle_bin_purge else {
            return Ok(PurgeOutcome::NothingLeft);
        };
        self.storage.wait_for_feed(tso).await?;
        // Erase the tablets now, without waiting for older snapshots to end. The write that is
        // waiting for space holds such a snapshot itself.
        let erase = move |storage: &Storage| {
            for tablet in tablets.iter().filter_map(|id| storage.tablet(*id)) {
                tablet.erase_now(tso);
            }
            storage.checkpoint()?;
            storage.segments.disk.measure();
            Ok(())
        };
        self.storage
            .run_blocking(erase)
            .await
            .map(|()| PurgeOutcome::Purged)
    }
}

//! Verifying segment files again and again, since a file can go bad after its first read or
//! without ever being read.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use freshet_types::Result;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Storage;
use crate::segment::Segment;
use crate::tablet::Tablet;

/// Leaves the disk to queries.
const BYTES_PER_SECOND: f64 = (16 << 20) as f64;

impl Storage {
    /// A damaged file raises the store's alarm, and [`Self::tidy`] has its replica copied again.
    pub async fn keep_scrubbing(&self) -> Infallible {
        loop {
            sleep(self.settings.scrub_interval).await;
            for tablet in self.all_tablets() {
                if let Err(cause) = scrub(&tablet).await {
                    tracing::warn!("tablet {} failed its scrub: {cause}", tablet.id());
                }
            }
        }
    }
}

async fn scrub(tablet: &Tablet) -> Result<()> {
    // Weak, so that a slow pass keeps no file from being deleted.
    let weak = |segment: &Segment| match segment {
        Segment::File(file) => Some(Arc::downgrade(file)),
        Segment::Memory { .. } => None,
    };
    let files: Vec<_> = tablet.state().files().filter_map(weak).collect();
    for file in files {
        if let Some(file) = file.upgrade() {
            let bytes = file.name.bytes as f64;
            spawn_blocking(move || file.verified_bytes().map(drop)).await??;
            sleep(Duration::from_secs_f64(bytes / BYTES_PER_SECOND)).await;
        }
    }
    Ok(())
}

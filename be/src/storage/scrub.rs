//! The scrubber, which verifies every segment file at intervals. A read verifies a file only when
//! it first loads it, so later corruption, or corruption of an unread file, would go unnoticed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use freshet_types::Result;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Storage;
use crate::segment::Segment;
use crate::tablet::Tablet;

/// The scrubber reads slowly, to leave the disk to queries.
const BYTES_PER_SECOND: f64 = (16 << 20) as f64;

impl Storage {
    /// Scrubs for ever. The segment store notes each damaged file, and [`Self::maintain`] then has
    /// its replica copied again.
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
    // The references are weak, so that a slow pass does not keep files from being deleted.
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

//! Creates a replica from a tablet in a backup.

use std::sync::Arc;

use freshet_api::backend::TabletTransfer;
use freshet_types::{Result, TabletId, Tso, error};

use super::transfer::IncomingTransfer;
use crate::storage::Storage;
use crate::tablet::TabletManifest;

impl Storage {
    /// Durably creates a replica from a transfer. The tablet is registered before its files arrive,
    /// so that the feed can drop it if the restore is given up.
    pub async fn restore(
        self: &Arc<Self>,
        id: TabletId,
        since: Tso,
        transfer: TabletTransfer,
    ) -> Result<()> {
        let tablet = self.assign(id, since);
        let tablet = tablet.ok_or_else(|| error!(Unavailable, "tablet {id} was dropped"))?;
        self.segments.disk.check_free_space()?;
        let incoming = IncomingTransfer::<TabletManifest<usize>>::open(transfer).await?;
        let copy = incoming.into_state(&self.segments).await?;
        self.install(tablet, copy).await
    }
}

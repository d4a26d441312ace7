//! Creates a replica from a tablet in a backup.

use std::sync::Arc;

use freshet_api::backend::Parcel;
use freshet_types::{Result, TabletId, Tso, error};

use super::transfer::Delivery;
use crate::storage::Storage;
use crate::tablet::Manifest;

impl Storage {
    /// The tablet exists before its files come, so that a restore which is given up drops it.
    pub async fn restore(self: &Arc<Self>, id: TabletId, since: Tso, parcel: Parcel) -> Result<()> {
        let tablet = self.claim(id, since);
        let tablet = tablet.ok_or_else(|| error!(Unavailable, "tablet {id} was dropped"))?;
        self.segments.disk.check_room()?;
        let delivery = Delivery::<Manifest<usize>>::open(parcel).await?;
        let copy = delivery.into_state(&self.segments).await?;
        self.install(tablet, copy).await
    }
}

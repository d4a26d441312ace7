//! Fragments of prepared writes (two-phase loads) that a replica gets from a peer because it missed
//! them when the writer sent them.

use freshet_api::backend::PreparedFragment;
use freshet_types::Result;

use super::{StagedRows, StagingArea, WalRecord};

impl StagingArea {
    /// Splits the fragments into those that this backend holds durably and those that it is
    /// missing.
    pub async fn partition_held(
        &self,
        fragments: Vec<PreparedFragment>,
    ) -> Result<(Vec<PreparedFragment>, Vec<PreparedFragment>)> {
        let (parted, synced) = {
            let inner = self.inner.lock();
            let is_here = |fragment: &PreparedFragment| {
                let write = inner.undecided(fragment.write);
                write.is_some_and(|write| write.has_fragment(fragment.tablet))
            };
            (fragments.into_iter().partition(is_here), inner.log.sync())
        };
        synced.wait().await.map(|()| parted)
    }

    /// Adds fetched fragments to any that this backend has of the same write. Their files must be
    /// synced. It does nothing if the write has committed, since the tablets then fetch what they
    /// are missing.
    pub fn adopt(&self, mut write: StagedRows) -> Result<()> {
        let (id, mut inner) = (write.id, self.inner.lock());
        match inner.undecided(id) {
            Some(own) => write.fragments.extend(own.fragments.clone()),
            None if inner.writes.contains_key(&id) || inner.awaited.contains_key(&id) => {
                return Ok(());
            }
            None => {}
        }
        let record = WalRecord::encode_staged(&write)?;
        self.log_write(&mut inner, record, write);
        Ok(())
    }
}

//! Shares of prepared writes that reach a replica from a peer, not from their writer.

use freshet_api::backend::PreparedShare;
use freshet_types::Result;

use super::{LogRecord, StagedWrite, Staging};

impl Staging {
    /// Parts the shares into those that are held durably and those that are missing.
    pub async fn carried(
        &self,
        shares: Vec<PreparedShare>,
    ) -> Result<(Vec<PreparedShare>, Vec<PreparedShare>)> {
        let (parted, synced) = {
            let inner = self.inner.lock();
            let is_here = |share: &PreparedShare| {
                let write = inner.undecided(share.write);
                write.is_some_and(|write| write.has_share(share.tablet))
            };
            (shares.into_iter().partition(is_here), inner.log.sync())
        };
        synced.wait().await.map(|()| parted)
    }

    /// Adds shares, whose files are synced, to any that this backend has of the same write. It does
    /// nothing once the write has committed, since the tablets then fetch what they lack.
    pub fn adopt(&self, mut write: StagedWrite) -> Result<()> {
        let (id, mut inner) = (write.id, self.inner.lock());
        match inner.undecided(id) {
            Some(own) => write.shares.extend(own.shares.clone()),
            None if inner.writes.contains_key(&id) || inner.awaited.contains_key(&id) => {
                return Ok(());
            }
            None => {}
        }
        let record = LogRecord::encode_staged(&write)?;
        self.log_write(&mut inner, record, write);
        Ok(())
    }
}

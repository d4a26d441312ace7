//! Taking the snapshot that a statement reads, and finding the oldest one in the cluster.

use freshet_types::{Result, Tso};

use super::MetaGroup;
use crate::coordination::MetaSnapshot;

impl MetaGroup {
    /// Takes a snapshot that includes every commit that was acknowledged before this call.
    pub async fn snapshot(&self) -> Result<MetaSnapshot> {
        self.read_barrier().await?;
        Ok(self.latest_snapshot())
    }

    /// Takes a snapshot of [`Self::latest`], without asking any other frontend.
    pub fn latest_snapshot(&self) -> MetaSnapshot {
        self.leases.snapshot(|| self.latest())
    }

    /// The TSO of the oldest snapshot that any frontend holds or will take. A frontend that has
    /// been down for longer than its lease does not count.
    pub fn oldest_snapshot(&self) -> Tso {
        let own = self.oldest_own_snapshot();
        let members = self.membership();
        let peers = members.nodes().filter(|(id, _)| **id != self.id);
        let theirs = peers.map(|(id, _)| self.peers.oldest_snapshot(*id));
        theirs.fold(own, Tso::min)
    }

    pub(super) fn oldest_own_snapshot(&self) -> Tso {
        self.leases.oldest(|| self.latest())
    }
}

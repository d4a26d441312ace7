//! Taking the snapshot that a statement reads, and finding the oldest one in the cluster.

use freshet_types::{Result, Tso};

use super::Meta;
use crate::coordination::Snapshot;

impl Meta {
    /// A snapshot that holds every commit acknowledged before this call.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.linearize().await?;
        Ok(self.latest_snapshot())
    }

    /// A snapshot of [`Self::latest`], which asks no other frontend.
    pub fn latest_snapshot(&self) -> Snapshot {
        self.leases.snapshot(|| self.latest())
    }

    /// No frontend holds an older snapshot or will take one, unless its lease has run out.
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

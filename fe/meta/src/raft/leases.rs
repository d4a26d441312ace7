//! The snapshots that readers hold. Backends keep every tablet version that one of them names, on
//! whichever frontend it is held.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_types::{Result, Tso};
use parking_lot::Mutex;

use super::Meta;
use crate::State;

/// The metadata at one moment. Its tablets stay readable until its last clone is dropped.
#[derive(Clone)]
pub struct Snapshot {
    pub state: Arc<State>,
    _lease: Arc<Lease>,
}

/// How many snapshots are held at each TSO. The state is read under this lock, so that a snapshot
/// is never older than an answer that [`Meta::oldest_own_snapshot`] has given.
#[derive(Default)]
pub(super) struct Leases(Mutex<BTreeMap<Tso, usize>>);

impl Meta {
    /// A snapshot that holds every commit acknowledged before this call.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.linearize().await?;
        Ok(self.latest_snapshot())
    }

    /// A snapshot of [`Self::latest`], which asks no other frontend.
    pub fn latest_snapshot(&self) -> Snapshot {
        let mut held = self.leases.0.lock();
        let state = self.latest();
        let tso = state.last_tso();
        *held.entry(tso).or_default() += 1;
        Snapshot {
            state,
            _lease: Arc::new(Lease {
                leases: self.leases.clone(),
                tso,
            }),
        }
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
        let held = self.leases.0.lock();
        let oldest = held.keys().next().copied();
        oldest.unwrap_or_else(|| self.latest().last_tso())
    }
}

struct Lease {
    leases: Arc<Leases>,
    tso: Tso,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut held = self.leases.0.lock();
        let count = held.get_mut(&self.tso).expect("a lease is counted");
        *count -= 1;
        if *count == 0 {
            held.remove(&self.tso);
        }
    }
}

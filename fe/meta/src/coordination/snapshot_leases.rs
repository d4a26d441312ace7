//! The snapshots that this frontend's readers hold.
//!
//! Each snapshot has a lease on its TSO. Frontends tell each other, and then the backends, the
//! oldest TSO that is leased. Backends keep every tablet version that such a snapshot can read.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_types::Tso;
use parking_lot::Mutex;

use crate::state::MetaState;

/// The metadata at one moment. Its tablets stay readable until its last clone is dropped.
#[derive(Clone)]
pub struct MetaSnapshot {
    pub state: Arc<MetaState>,
    _lease: Arc<SnapshotLease>,
}

/// How many snapshots are held at each TSO. The latest state is read under this lock, so that a new
/// snapshot is never older than an answer that [`Self::oldest`] has given.
#[derive(Default)]
pub(crate) struct SnapshotLeases(Mutex<BTreeMap<Tso, usize>>);

impl SnapshotLeases {
    /// Takes a snapshot of the state that `latest` returns.
    pub fn snapshot(self: &Arc<Self>, latest: impl FnOnce() -> Arc<MetaState>) -> MetaSnapshot {
        let mut held = self.0.lock();
        let state = latest();
        let tso = state.last_tso();
        *held.entry(tso).or_default() += 1;
        MetaSnapshot {
            state,
            _lease: Arc::new(SnapshotLease {
                leases: self.clone(),
                tso,
            }),
        }
    }

    /// The TSO of the oldest snapshot that is held, or that of the latest state if none is.
    pub fn oldest(&self, latest: impl FnOnce() -> Arc<MetaState>) -> Tso {
        let held = self.0.lock();
        let oldest = held.keys().next().copied();
        oldest.unwrap_or_else(|| latest().last_tso())
    }
}

struct SnapshotLease {
    leases: Arc<SnapshotLeases>,
    tso: Tso,
}

impl Drop for SnapshotLease {
    fn drop(&mut self) {
        let mut held = self.leases.0.lock();
        let count = held.get_mut(&self.tso).expect("a lease is counted");
        *count -= 1;
        if *count == 0 {
            held.remove(&self.tso);
        }
    }
}

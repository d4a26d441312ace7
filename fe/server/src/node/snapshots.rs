//! The snapshots that readers hold. Backends keep every tablet version that one of them names.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_common::Tso;
use freshet_meta::{Meta, State};
use parking_lot::Mutex;

/// The metadata at one moment. Its tablets stay readable until its last clone is dropped.
#[derive(Clone)]
pub struct Snapshot {
    pub state: Arc<State>,
    _lease: Arc<Lease>,
}

/// How many snapshots are held at each TSO. The state is read under this lock, so that a snapshot
/// is never older than an answer that [`Self::oldest`] has given.
#[derive(Default)]
pub struct Snapshots(Mutex<BTreeMap<Tso, usize>>);

impl Snapshots {
    pub fn take(self: &Arc<Self>, meta: &Meta) -> Snapshot {
        let mut held = self.0.lock();
        let state = meta.latest();
        let tso = state.last_tso();
        *held.entry(tso).or_default() += 1;
        Snapshot {
            state,
            _lease: Arc::new(Lease {
                snapshots: self.clone(),
                tso,
            }),
        }
    }

    pub fn oldest(&self, meta: &Meta) -> Tso {
        let held = self.0.lock();
        held.keys()
            .next()
            .copied()
            .unwrap_or_else(|| meta.latest().last_tso())
    }
}

struct Lease {
    snapshots: Arc<Snapshots>,
    tso: Tso,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut held = self.snapshots.0.lock();
        let count = held.get_mut(&self.tso).expect("a lease is counted");
        *count -= 1;
        if *count == 0 {
            held.remove(&self.tso);
        }
    }
}

//! When each backend was last heard from, and which cluster version it supported then.
//!
//! A backend sends its heartbeats to one frontend. Frontends pass on what they hear in their peer
//! heartbeats, so they all have nearly the same view.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use freshet_types::{BackendId, ClusterVersion};
use parking_lot::Mutex;

/// A heartbeat older than this is not passed on, so frontends stop mentioning a backend that has
/// left.
const GOSSIP_AGE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct BackendLiveness(Mutex<HashMap<BackendId, (Instant, ClusterVersion)>>);

impl BackendLiveness {
    pub fn heard_from(&self, id: BackendId, version: ClusterVersion) {
        self.0.lock().insert(id, (Instant::now(), version));
    }

    pub fn last_heard(&self, id: BackendId) -> Option<Instant> {
        self.0.lock().get(&id).map(|(heard, _)| *heard)
    }

    /// The highest cluster version that a backend last said it supports.
    pub fn version(&self, id: BackendId) -> Option<ClusterVersion> {
        self.0.lock().get(&id).map(|(_, version)| *version)
    }

    /// The time since each backend was last heard from, to pass on to a peer.
    pub(crate) fn silences(&self) -> Vec<(BackendId, Duration)> {
        let heard = self.0.lock();
        let silences = heard.iter().map(|(id, (heard, _))| (*id, heard.elapsed()));
        silences.filter(|(_, age)| *age < GOSSIP_AGE_MAX).collect()
    }

    pub(crate) fn versions(&self) -> BTreeMap<BackendId, ClusterVersion> {
        let heard = self.0.lock();
        let recent = heard
            .iter()
            .filter(|(_, it)| it.0.elapsed() < GOSSIP_AGE_MAX);
        recent.map(|(id, (_, version))| (*id, *version)).collect()
    }

    /// Merges what a peer has heard. Its durations are counted back from when it was `asked`, so
    /// that a heartbeat never seems more recent after passing between frontends.
    pub(crate) fn merge(
        &self,
        asked: Instant,
        silences: &[(BackendId, Duration)],
        versions: &BTreeMap<BackendId, ClusterVersion>,
    ) {
        let mut heard = self.0.lock();
        for (id, silence) in silences {
            if let Some(then) = asked.checked_sub(*silence) {
                let version = versions.get(id).copied();
                let gossip = (then, version.unwrap_or_default());
                let known = heard.entry(*id).or_insert(gossip);
                *known = gossip.max(*known);
            }
        }
    }
}

//! When each backend was last heard from, and which cluster version it supported then.
//!
//! A backend sends its heartbeats to one frontend. Frontends pass on what they hear in their peer
//! heartbeats, so they all have nearly the same view.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use freshet_types::{BackendId, ClusterVersion};
use parking_lot::Mutex;

/// Older news is not passed on, so that of a backend which has left dies out.
const GOSSIP_AGE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Liveness(Mutex<HashMap<BackendId, (Instant, ClusterVersion)>>);

impl Liveness {
    pub fn heard_from(&self, id: BackendId, version: ClusterVersion) {
        self.0.lock().insert(id, (Instant::now(), version));
    }

    pub fn last_heard(&self, id: BackendId) -> Option<Instant> {
        self.0.lock().get(&id).map(|(heard, _)| *heard)
    }

    /// The highest that a backend last said it supports.
    pub fn version(&self, id: BackendId) -> Option<ClusterVersion> {
        self.0.lock().get(&id).map(|(_, version)| *version)
    }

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

    /// Counts back from when the peer was `asked`, so that news never grows younger as it circles.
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

//! When each backend was last heard from, and which cluster version it then supported. A backend
//! talks to one frontend, and frontends pass on what they hear, so they all have nearly the same view.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use freshet_types::{BackendId, ClusterVersion};
use parking_lot::Mutex;

use super::calls::Greeting;

/// Older news is not passed on, so that of a backend which has left dies out.
const NEWS_AGE_MAX: Duration = Duration::from_secs(60);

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

    pub(super) fn silences(&self) -> Vec<(BackendId, Duration)> {
        let heard = self.0.lock();
        let silences = heard.iter().map(|(id, (heard, _))| (*id, heard.elapsed()));
        silences.filter(|(_, age)| *age < NEWS_AGE_MAX).collect()
    }

    pub(super) fn versions(&self) -> BTreeMap<BackendId, ClusterVersion> {
        let heard = self.0.lock();
        let recent = heard.iter().filter(|(_, it)| it.0.elapsed() < NEWS_AGE_MAX);
        recent.map(|(id, (_, version))| (*id, *version)).collect()
    }

    /// Counts back from when the peer was `asked`, so that news never grows younger as it circles.
    pub(super) fn merge(&self, asked: Instant, greeting: &Greeting) {
        let mut heard = self.0.lock();
        for (id, silence) in &greeting.backends {
            if let Some(then) = asked.checked_sub(*silence) {
                let version = greeting.backend_versions.get(id).copied();
                let news = (then, version.unwrap_or_default());
                let known = heard.entry(*id).or_insert(news);
                *known = news.max(*known);
            }
        }
    }
}

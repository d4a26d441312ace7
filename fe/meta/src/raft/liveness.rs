//! When each backend was last heard from. A backend talks to one frontend, and frontends pass on
//! what they hear, so they all have nearly the same view.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use freshet_common::BackendId;
use parking_lot::Mutex;

/// Older news is not passed on, so that of a backend which has left dies out.
const NEWS_AGE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Liveness(Mutex<HashMap<BackendId, Instant>>);

impl Liveness {
    pub fn heard_from(&self, id: BackendId) {
        self.0.lock().insert(id, Instant::now());
    }

    pub fn last_heard(&self, id: BackendId) -> Option<Instant> {
        self.0.lock().get(&id).copied()
    }

    pub(super) fn silences(&self) -> Vec<(BackendId, Duration)> {
        let heard = self.0.lock();
        let silences = heard.iter().map(|(id, heard)| (*id, heard.elapsed()));
        silences.filter(|(_, age)| *age < NEWS_AGE_MAX).collect()
    }

    /// Counts back from when the peer was `asked`, so that news never grows younger as it circles.
    pub(super) fn merge(&self, asked: Instant, silences: &[(BackendId, Duration)]) {
        let mut heard = self.0.lock();
        for (id, silence) in silences {
            if let Some(then) = asked.checked_sub(*silence) {
                let known = heard.entry(*id).or_insert(then);
                *known = then.max(*known);
            }
        }
    }
}

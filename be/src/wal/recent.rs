//! Applied writes that are kept for replicas that missed them.
//!
//! They save a peer from copying whole tablets, and no more than that, so they are bounded in size
//! and age, and a restart forgets them.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use freshet_env::settings::Settings;
use freshet_types::{Tso, WriteId};

use super::{Entry, Status};
use crate::resources::Quotas;
use crate::segment::Segment;

/// Files count for this much less than memory. Most of them are the tablets' own anyway.
const FILE_DISCOUNT: u64 = 32;

pub struct Recent {
    writes: HashMap<WriteId, Entry>,
    /// Oldest first.
    order: VecDeque<(Instant, WriteId)>,
    bytes: usize,
    bytes_max: usize,
    quotas: Quotas,
    /// After this the peer's replicas are rebuilt.
    age_max: Duration,
}

impl Recent {
    pub fn new(settings: &Settings) -> Self {
        Self {
            writes: HashMap::new(),
            order: VecDeque::new(),
            bytes: 0,
            bytes_max: settings.catch_up_bytes_max,
            quotas: Quotas::new(settings),
            age_max: settings.backend_dead,
        }
    }

    pub fn get(&self, id: WriteId) -> Option<&Entry> {
        self.writes.get(&id)
    }

    /// Takes those of the applied writes that a peer may lack.
    pub fn take_wanted(&mut self, applied: &mut Vec<(WriteId, Entry)>) {
        let wanted = applied.extract_if(.., |(_, entry)| wanted_since(entry).is_some());
        let mut wanted: Vec<_> = wanted.collect();
        wanted.sort_by_key(|(_, entry)| wanted_since(entry));
        let now = Instant::now();
        for (id, entry) in wanted {
            self.bytes += weight(&entry);
            self.order.push_back((now, id));
            if let Some(twin) = self.writes.insert(id, entry) {
                self.bytes -= weight(&twin);
            }
        }
        self.trim(false);
    }

    pub fn trim(&mut self, all: bool) {
        let bytes_max = self.bytes_max.min(self.quotas.recent_writes());
        while let Some(&(kept_at, id)) = self.order.front()
            && (all || self.bytes > bytes_max || kept_at.elapsed() > self.age_max)
        {
            self.order.pop_front();
            self.bytes -= self.writes.remove(&id).map_or(0, |entry| weight(&entry));
        }
    }
}

fn wanted_since(entry: &Entry) -> Option<Tso> {
    match entry.status {
        Status::Committed { tso, is_wanted, .. } => is_wanted.then_some(tso),
        Status::Undecided(_) => None,
    }
}

fn weight(entry: &Entry) -> usize {
    let file_bytes = match &entry.status {
        Status::Committed { stored, .. } => stored.all_runs().map(Segment::file_bytes).sum(),
        Status::Undecided(_) => 0,
    };
    size_of::<Entry>() + entry.record.len() + (file_bytes / FILE_DISCOUNT) as usize
}

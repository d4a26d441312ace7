//! Writes that have been applied and checkpointed, but are kept for replicas that missed them.
//!
//! They only spare a peer from copying whole tablets, so nothing depends on them. They are bounded
//! in size and in age, and a restart forgets them.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use freshet_env::settings::Settings;
use freshet_types::{Tso, WriteId};

use super::{LoggedWrite, WriteStatus};
use crate::resources::MemoryQuotas;
use crate::segment::Segment;

/// A byte in a file counts for this many times less than one in memory, since the tablets keep most
/// of those files anyway.
const FILE_DISCOUNT: u64 = 32;

pub struct RecentWrites {
    writes: HashMap<WriteId, LoggedWrite>,
    /// When each write was added, oldest first.
    order: VecDeque<(Instant, WriteId)>,
    bytes: usize,
    bytes_max: usize,
    quotas: MemoryQuotas,
    /// A peer that is away for longer than this has its replicas rebuilt, and needs no writes.
    age_max: Duration,
}

impl RecentWrites {
    pub fn new(settings: &Settings) -> Self {
        Self {
            writes: HashMap::new(),
            order: VecDeque::new(),
            bytes: 0,
            bytes_max: settings.catch_up_bytes_max,
            quotas: MemoryQuotas::new(settings),
            age_max: settings.backend_dead,
        }
    }

    pub fn get(&self, id: WriteId) -> Option<&LoggedWrite> {
        self.writes.get(&id)
    }

    /// Takes from `applied` the writes that a peer may be missing.
    pub fn take_wanted(&mut self, applied: &mut Vec<(WriteId, LoggedWrite)>) {
        let wanted = applied.extract_if(.., |(_, entry)| wanted_since(entry).is_some());
        let mut wanted: Vec<_> = wanted.collect();
        wanted.sort_by_key(|(_, entry)| wanted_since(entry));
        let now = Instant::now();
        for (id, entry) in wanted {
            self.bytes += charged_bytes(&entry);
            self.order.push_back((now, id));
            if let Some(duplicate) = self.writes.insert(id, entry) {
                self.bytes -= charged_bytes(&duplicate);
            }
        }
        self.trim(false);
    }

    /// Drops the oldest writes until the limits are met, or drops `all` of them.
    pub fn trim(&mut self, all: bool) {
        let bytes_max = self.bytes_max.min(self.quotas.recent_writes());
        while let Some(&(kept_at, id)) = self.order.front()
            && (all || self.bytes > bytes_max || kept_at.elapsed() > self.age_max)
        {
            self.order.pop_front();
            self.bytes -= self
                .writes
                .remove(&id)
                .map_or(0, |entry| charged_bytes(&entry));
        }
    }
}

fn wanted_since(entry: &LoggedWrite) -> Option<Tso> {
    match entry.status {
        WriteStatus::Committed {
            tso, peer_may_lack, ..
        } => peer_may_lack.then_some(tso),
        WriteStatus::Undecided(_) => None,
    }
}

fn charged_bytes(entry: &LoggedWrite) -> usize {
    let file_bytes = match &entry.status {
        WriteStatus::Committed { stored, .. } => stored.all_runs().map(Segment::file_bytes).sum(),
        WriteStatus::Undecided(_) => 0,
    };
    size_of::<LoggedWrite>() + entry.record.len() + (file_bytes / FILE_DISCOUNT) as usize
}

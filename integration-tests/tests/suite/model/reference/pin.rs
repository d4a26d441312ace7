//! The batch of a stream that a transaction has fixed, and whether it may still be consumed.

use std::collections::BTreeSet;

use super::{Batch, Commit, Fate, Id, Position, Progress, Stream, Table};

const ALREADY_CONSUMED: &str = "target offset already consumed";

pub struct Pin {
    pub batch: Batch,
    pub fixed_after: Commit,
    pub consumed: BTreeSet<Id>,
    /// It was consumed through `@reset()`, with no partition named.
    pub resets_all: bool,
    epoch: u64,
}

impl Pin {
    pub fn new(stream: &Stream, batch: Batch, fixed_after: Commit) -> Self {
        Self {
            fixed_after,
            batch,
            consumed: BTreeSet::new(),
            resets_all: false,
            epoch: stream.epoch,
        }
    }

    /// Whether another consumer has since taken a batch, or been sent one.
    pub fn is_outdated(&self, stream: &Stream) -> bool {
        let mut positions = self.batch.positions.iter();
        positions.any(|(id, at)| is_outdated(at, stream.progress(*id)))
    }

    /// Whether it has been consumed, while a batch of other partitions waited to be repeated.
    pub fn passed_over_delivered(&self) -> bool {
        let mut positions = self.batch.positions.values();
        !self.consumed.is_empty()
            && positions.any(|at| ![None, at.end].contains(&at.progress.delivered))
    }

    pub fn fate(&self, stream: &Stream, table: &Table) -> Fate {
        if self.epoch != stream.epoch {
            return match self.consumed.is_empty() {
                true => Fate::Undefined,
                false => Fate::Fails(vec!["SEEK", "stale"]),
            };
        }
        let mut fate = Fate::Commits;
        for (id, now) in &stream.progress {
            let Some(at) = self.batch.positions.get(id) else {
                if self.resets_all && now.offset > 0 {
                    fate = fate.and(Fate::Fails(vec![ALREADY_CONSUMED]));
                } else if self.resets_all && now.delivered.is_some() {
                    fate = fate.and(Fate::Undefined);
                }
                continue;
            };
            if !self.consumed.contains(id) {
                continue;
            }
            let partition = table.partition(*id);
            let taken = at.progress.offset + 1..=now.offset;
            if at.size(partition) > 0 && partition.has_records(taken) {
                fate = fate.and(Fate::Fails(vec![ALREADY_CONSUMED]));
            } else if is_outdated(at, *now) {
                fate = fate.and(Fate::Undefined);
            }
        }
        fate
    }

    pub fn commit(self, stream: &mut Stream) {
        for partition in self.consumed {
            let progress = stream.progress.entry(partition).or_default();
            if let Some(offset) = self.batch.positions[&partition].end {
                *progress = Progress {
                    offset,
                    ..Progress::default()
                };
            }
            progress.ever_consumed = true;
        }
        stream.is_stale &= !self.resets_all;
    }
}

fn is_outdated(at: &Position, now: Progress) -> bool {
    let then = at.progress;
    (then.offset, then.owes_initial_rows) != (now.offset, now.owes_initial_rows)
        || ![None, then.delivered, at.end].contains(&now.delivered)
}

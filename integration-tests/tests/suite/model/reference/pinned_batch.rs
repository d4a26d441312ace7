//! The batch of a stream that a transaction has pinned, and whether it may still be consumed.

use std::collections::BTreeSet;

use super::{
    CommitExpectation, CommitNumber, ModelBatch, ModelId, ModelPosition, ModelProgress,
    ModelStream, ModelTable,
};

const ALREADY_CONSUMED: &str = "target offset already consumed";

pub struct ModelPinnedBatch {
    pub batch: ModelBatch,
    pub pinned_after: CommitNumber,
    pub consumed: BTreeSet<ModelId>,
    /// Whether the batch was consumed through `@reset()`, with no partition named.
    pub resets_all: bool,
    epoch: u64,
}

impl ModelPinnedBatch {
    pub fn new(stream: &ModelStream, batch: ModelBatch, pinned_after: CommitNumber) -> Self {
        Self {
            pinned_after,
            batch,
            consumed: BTreeSet::new(),
            resets_all: false,
            epoch: stream.epoch,
        }
    }

    /// Whether another consumer has since committed a batch, or been sent one.
    pub fn is_outdated(&self, stream: &ModelStream) -> bool {
        let mut positions = self.batch.positions.iter();
        positions.any(|(id, at)| is_outdated(at, stream.progress(*id)))
    }

    /// Whether this batch was consumed while a batch of other partitions awaited repeating.
    pub fn passed_over_delivered(&self) -> bool {
        let mut positions = self.batch.positions.values();
        !self.consumed.is_empty()
            && positions.any(|at| ![None, at.end].contains(&at.progress.delivered))
    }

    pub fn expectation(&self, stream: &ModelStream, table: &ModelTable) -> CommitExpectation {
        if self.epoch != stream.epoch {
            return match self.consumed.is_empty() {
                true => CommitExpectation::Undefined,
                false => CommitExpectation::Fails(vec!["SEEK", "stale"]),
            };
        }
        let mut expectation = CommitExpectation::Commits;
        for (id, now) in &stream.progress {
            let Some(at) = self.batch.positions.get(id) else {
                if self.resets_all && now.offset > 0 {
                    expectation = expectation.and(CommitExpectation::Fails(vec![ALREADY_CONSUMED]));
                } else if self.resets_all && now.delivered.is_some() {
                    expectation = expectation.and(CommitExpectation::Undefined);
                }
                continue;
            };
            if !self.consumed.contains(id) {
                continue;
            }
            let partition = table.partition(*id);
            let taken = at.progress.offset + 1..=now.offset;
            if at.size(partition) > 0 && partition.has_records(taken) {
                expectation = expectation.and(CommitExpectation::Fails(vec![ALREADY_CONSUMED]));
            } else if is_outdated(at, *now) {
                expectation = expectation.and(CommitExpectation::Undefined);
            }
        }
        expectation
    }

    pub fn commit(self, stream: &mut ModelStream) {
        for partition in self.consumed {
            let progress = stream.progress.entry(partition).or_default();
            if let Some(offset) = self.batch.positions[&partition].end {
                *progress = ModelProgress {
                    offset,
                    ..ModelProgress::default()
                };
            }
            progress.ever_consumed = true;
        }
        stream.is_stale &= !self.resets_all;
    }
}

fn is_outdated(at: &ModelPosition, now: ModelProgress) -> bool {
    let then = at.progress;
    (then.offset, then.initial_rows_pending) != (now.offset, now.initial_rows_pending)
        || ![None, then.delivered, at.end].contains(&now.delivered)
}

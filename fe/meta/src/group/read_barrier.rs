//! The read barrier, which makes a frontend's next snapshot hold every acknowledged commit.
//!
//! The leader confirms with a majority that it still leads, and the frontend waits until it has
//! applied as much of the log as the leader had. One such round serves every reader that arrived
//! before it began, so concurrent readers share rounds.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use freshet_types::Result;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::leader_requests::REQUEST_TIMEOUT;
use super::{MetaGroup, unavailable};
use crate::peers::LeaderRequest;
use crate::raft::Vote;

/// A reader waits this long for the rounds of others before it begins its own. So during an outage
/// readers fail side by side, and not one after another.
const SHARING_WAIT_MAX: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct BarrierRounds {
    begun: AtomicU64,
    /// The number of the last shared round that passed. It is locked during such a round.
    passed: tokio::sync::Mutex<u64>,
    /// The vote under which this frontend has passed a round as the group's only member.
    passed_alone: Mutex<Option<Vote>>,
}

impl MetaGroup {
    /// Waits until [`Self::latest`] holds every commit that was acknowledged before this call.
    pub async fn read_barrier(&self) -> Result<()> {
        self.require_joined()?;
        self.catch_up().await
    }

    /// The read barrier itself, which a frontend also uses while it is joining.
    pub(super) async fn catch_up(&self) -> Result<()> {
        // The only member needs one round for each term, to apply the entries of earlier terms.
        // After that nobody else commits, and it publishes each state before it answers.
        let vote = Some(self.role(|role| role.vote));
        if self.leads_alone() {
            if *self.barrier.passed_alone.lock() == vote {
                return Ok(());
            }
            if Box::pin(self.confirm_leadership()).await.is_ok() {
                *self.barrier.passed_alone.lock() = vote;
                return Ok(());
            }
        }
        Box::pin(self.share_round()).await
    }

    async fn share_round(&self) -> Result<()> {
        let rounds = &self.barrier;
        let begun_before = rounds.begun.load(Ordering::SeqCst);
        let Ok(mut passed) = timeout(SHARING_WAIT_MAX, rounds.passed.lock()).await else {
            return self.run_round().await;
        };
        if *passed <= begun_before {
            let round = rounds.begun.fetch_add(1, Ordering::SeqCst) + 1;
            self.run_round().await?;
            *passed = round;
        }
        Ok(())
    }

    async fn run_round(&self) -> Result<()> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let reply = self.ask_leader(LeaderRequest::ConfirmLeadership).await?;
        match self.has_applied(reply.index, deadline).await {
            true => Ok(()),
            false => Err(unavailable(
                self.explain("this frontend is behind the leader"),
            )),
        }
    }
}

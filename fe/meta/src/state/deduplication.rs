//! Makes a proposal safe to send twice, by remembering its outcome.
//!
//! A frontend that gets no reply from the leader sends its proposal again under the same id, so the
//! log may hold several copies. An outcome is forgotten only once its proposal has expired, and an
//! expired proposal is refused. So however late a copy arrives, at most one takes effect. Refusals
//! are remembered too, or a late copy could succeed after its client was told that it had failed.

use freshet_types::{Result, Tso};
use serde::{Deserialize, Serialize};

use super::MetaState;
use super::command::Proposal;
use super::outcome::CommandOutcome;

/// Beyond this many outcomes, the oldest proposals expire early. This bounds memory while TSOs are
/// ahead of the clock, when TSO time hardly advances and nothing would expire.
const OUTCOMES_MAX: usize = 200_000;

/// Identifies a proposal, and is the same in every copy of it. It is an expiry and a random number,
/// so ids sort by expiry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ProposalId(Tso, u64);

impl ProposalId {
    pub fn random(expires: Tso) -> Self {
        Self(expires, rand::random())
    }

    fn expires(self) -> Tso {
        self.0
    }
}

impl MetaState {
    /// Applies a proposal, or returns the remembered outcome if a copy of it was applied before.
    ///
    /// Returns `None` if the proposal has expired: this copy did nothing, but an earlier one may
    /// have taken effect. A proposal without an id is never sent twice.
    pub(crate) fn apply_once(
        &mut self,
        id: Option<ProposalId>,
        proposal: &Proposal,
    ) -> Option<Result<CommandOutcome>> {
        let outcome = match id {
            None => self.apply(proposal),
            Some(id) if self.outcomes.contains_key(&id) => return self.outcomes.get(&id).cloned(),
            Some(id) if self.has_expired(id, proposal.clock) => return None,
            Some(id) => {
                let outcome = self.apply(proposal);
                self.outcomes.insert(id, outcome.clone());
                outcome
            }
        };
        while let Some(oldest) = self.oldest_outcome()
            && (oldest.expires() < self.last_tso() || self.outcomes.len() > OUTCOMES_MAX)
        {
            self.outcomes.remove(&oldest);
        }
        Some(outcome)
    }

    fn has_expired(&self, id: ProposalId, clock: Tso) -> bool {
        let is_evicted = self.outcomes.len() >= OUTCOMES_MAX && Some(id) < self.oldest_outcome();
        is_evicted || id.expires() < clock.max(self.last_tso())
    }

    fn oldest_outcome(&self) -> Option<ProposalId> {
        self.outcomes.get_min().map(|(id, _)| *id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::{CatalogChange, CommitRequest, MetaCommand};

    fn send(
        state: &mut MetaState,
        id: ProposalId,
        clock: i64,
        command: MetaCommand,
    ) -> Option<Result<CommandOutcome>> {
        let clock = Tso(clock);
        state.apply_once(Some(id), &Proposal { clock, command })
    }

    fn change(change: CatalogChange) -> MetaCommand {
        MetaCommand::Commit(CommitRequest {
            changes: vec![change],
            ..CommitRequest::default()
        })
    }

    #[test]
    fn a_copy_gets_the_first_outcome_until_it_expires_even_if_the_clock_goes_back() {
        let (mut state, id) = (MetaState::default(), ProposalId(Tso(100), 1));
        let reserve = || MetaCommand::ReserveIds { count: 5 };
        let first = send(&mut state, id, 10, reserve());
        assert_eq!(first, Some(Ok(CommandOutcome::Reserved(1..6))));
        assert_eq!(send(&mut state, id, 20, reserve()), first);

        send(&mut state, ProposalId(Tso(500), 2), 101, MetaCommand::Tick);
        assert_eq!(state.outcomes.len(), 1);
        let before = state.clone();
        assert_eq!(send(&mut state, id, 20, reserve()), None);
        assert_eq!(
            send(&mut state, ProposalId(Tso(150), 3), 151, reserve()),
            None
        );
        assert_eq!(state, before);
    }

    #[test]
    fn a_copy_of_a_refused_proposal_is_refused_though_it_would_now_succeed() {
        let (mut state, id) = (MetaState::default(), ProposalId(Tso(100), 1));
        let drop = || change(CatalogChange::DropDatabase { name: "d".into() });
        let refusal = send(&mut state, id, 10, drop());
        assert!(matches!(refusal, Some(Err(_))));
        let create = change(CatalogChange::CreateDatabase {
            id: freshet_types::DatabaseId(1),
            name: "d".into(),
        });
        send(&mut state, ProposalId(Tso(100), 2), 11, create);
        assert_eq!(send(&mut state, id, 12, drop()), refusal);
        assert!(state.database("d").is_ok());
    }

    #[test]
    fn a_proposal_that_was_crowded_out_has_expired() {
        let mut state = MetaState::default();
        let id = |n: usize| ProposalId(Tso(1_000), n as u64);
        let outcomes = (0..OUTCOMES_MAX).map(|n| (id(n), Ok(CommandOutcome::Outdated)));
        state.outcomes = outcomes.collect();
        assert!(send(&mut state, id(OUTCOMES_MAX), 1, MetaCommand::Tick).is_some());
        assert_eq!(state.outcomes.len(), OUTCOMES_MAX);
        assert_eq!(send(&mut state, id(0), 2, MetaCommand::Tick), None);
    }
}

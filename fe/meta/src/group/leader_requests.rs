//! Getting the leader to do something, from any frontend.
//!
//! A request goes to the current leader, and again to the next leader if its reply is lost. It
//! fails after [`REQUEST_TIMEOUT`], or sooner once a majority is known to be down.
//!
//! A lost reply leaves a proposal *in doubt*: it may be in the log already. Every later attempt
//! therefore carries the same proposal id, and the state machine applies at most one copy. If all
//! the attempts fail, the proposal is reported as not applied only if none was ever in doubt.
//! Otherwise the caller is told that the outcome is unknown.

use std::pin::pin;
use std::time::Duration;

use freshet_types::{Error, Result, error};
use itertools::Itertools;
use openraft::async_runtime::WatchReceiver;
use tokio::time::{Instant, sleep, timeout_at};

use super::{MetaGroup, unavailable};
use crate::coordination::LockScope;
use crate::peers::{AttemptFailure, LeaderReply, LeaderRequest, PEER_HEARTBEAT_INTERVAL};
use crate::raft::NodeId;
use crate::state::{CommandOutcome, MetaCommand, ProposalId, RestoreStep};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// How long a proposal id is valid, in TSO time. It exceeds [`REQUEST_TIMEOUT`] by more than two
/// trusted clocks can differ.
const PROPOSAL_LIFETIME: Duration = Duration::from_secs(12);
/// A request does not wait for a majority that has been down this long. Otherwise each step of a
/// statement, and each statement queued behind it, would spend the whole [`REQUEST_TIMEOUT`].
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);

impl MetaGroup {
    /// Proposes a command, and returns its outcome once a majority has synced it. Its effect is
    /// then visible to [`Self::latest`], unless this frontend has just been cut off.
    ///
    /// After an error of kind `OutcomeUnknown`, or if the future is dropped, the command may have
    /// taken effect or may yet. Any other error means that it did not, or that it is a command for
    /// which that does not matter.
    pub async fn propose(&self, command: MetaCommand) -> Result<CommandOutcome> {
        let outcome = self.try_propose(command, LockScope::default()).await?;
        Ok(outcome.expect("it needs no write lock"))
    }

    /// Proposes a command under a shared lock on `to_lock`. Returns `None`, having done nothing, if
    /// the leader would have had to wait for the lock.
    pub(super) async fn try_propose(
        &self,
        command: MetaCommand,
        to_lock: LockScope,
    ) -> Result<Option<CommandOutcome>> {
        if self.leads_alone() {
            return match self.append(None, command, to_lock).await {
                Ok(reply) => reply.outcome.transpose(),
                Err(AttemptFailure::Declined(cause)) => Err(unavailable(cause)),
                Err(AttemptFailure::Lost(cause)) => Err(outcome_unknown("commit", &cause)),
                Err(AttemptFailure::Refused(error)) => Err(error),
            };
        }
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let request = LeaderRequest::Propose {
            id: None,
            command,
            tables_to_lock: to_lock.tables,
            keys_to_lock: to_lock.keys,
        };
        let reply = self.ask_leader(request).await?;
        self.has_applied(reply.index, deadline).await;
        reply.outcome.transpose()
    }

    /// Sends a request to the leader, and tries again until it is answered or time runs out.
    pub(super) async fn ask_leader(&self, mut request: LeaderRequest) -> Result<LeaderReply> {
        let mut attempts = RequestAttempts {
            is_in_doubt: false,
            cause: None,
        };
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        // The future is boxed, or its size would be added to that of every statement's future.
        let asking = Box::pin(self.keep_asking(&mut request, &mut attempts));
        tokio::select! {
            biased;
            reply = timeout_at(deadline, asking) => {
                if let Ok(Some(reply)) = reply {
                    return reply;
                }
            }
            () = self.majority_is_lost() => {}
        }
        let cause = attempts.cause.as_deref();
        let cause = self.explain(cause.unwrap_or("the leader does not answer"));
        Err(match request.subject().filter(|_| attempts.is_in_doubt) {
            Some(subject) => outcome_unknown(subject, &cause),
            None => unavailable(cause),
        })
    }

    /// Calls `ask` with each successive leader until one answers, and returns that leader too.
    /// There is no time limit, so it suits waiting for a lock. It fails only if the group has no
    /// leader.
    pub(super) async fn get_from_leader<T, F>(
        &self,
        ask: impl Fn(NodeId) -> F,
    ) -> Result<(NodeId, T)>
    where
        F: Future<Output = Option<T>>,
    {
        loop {
            if let Some(leader) = self.leader() {
                tokio::select! {
                    biased;
                    answer = ask(leader) => match answer {
                        Some(answer) => return Ok((leader, answer)),
                        None => sleep(RETRY_PAUSE).await,
                    },
                    () = self.leader_changes_from(leader) => {}
                    () = self.majority_is_lost() => {}
                }
            }
            self.read_barrier().await?;
        }
    }

    /// Whether this frontend is the only member and leads. Such a group loses no replies, so it
    /// need not pay for proposal ids, timers and remembered outcomes.
    pub(super) fn leads_alone(&self) -> bool {
        self.is_alone()
            && self.is_leader()
            && self.raft.metrics().borrow_watched().running_state.is_ok()
    }

    /// The retry loop of [`Self::ask_leader`]. Returns `None` if Raft has stopped. It keeps
    /// `attempts` accurate at every await, because the caller may drop this future at any of them.
    async fn keep_asking(
        &self,
        request: &mut LeaderRequest,
        attempts: &mut RequestAttempts,
    ) -> Option<Result<LeaderReply>> {
        loop {
            if let Err(cause) = &self.raft.metrics().borrow_watched().running_state {
                attempts.cause = Some(cause.to_string());
                return None;
            }
            let leader = self.leader().filter(|leader| self.peers.is_up(*leader));
            let Some(leader) = leader.filter(|_| !self.is_in_outage()) else {
                attempts.cause = Some("no leader can be reached".into());
                sleep(RETRY_PAUSE).await;
                continue;
            };
            self.prepare_attempt(request, attempts.is_in_doubt);
            let was_in_doubt = std::mem::replace(&mut attempts.is_in_doubt, true);
            attempts.cause = Some(match self.attempt(leader, request.clone()).await {
                Ok(reply) => return Some(Ok(reply)),
                Err(AttemptFailure::Refused(error)) => return Some(Err(error)),
                Err(AttemptFailure::Lost(cause)) => cause,
                Err(AttemptFailure::Declined(cause)) => {
                    attempts.is_in_doubt = was_in_doubt;
                    cause
                }
            });
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Prepares a proposal for its next attempt. It gets a new id each time, until an attempt is in
    /// doubt. From then on it keeps that id.
    fn prepare_attempt(&self, request: &mut LeaderRequest, is_in_doubt: bool) {
        match request {
            // If a lock turned this attempt away, the caller would conclude that the proposal had
            // no effect, although an earlier attempt may have had one.
            LeaderRequest::Propose { tables_to_lock, .. } if is_in_doubt => tables_to_lock.clear(),
            LeaderRequest::Propose { id, .. } => {
                let now = self.now().max(self.latest().last_tso());
                *id = Some(ProposalId::random(now.plus(PROPOSAL_LIFETIME)));
            }
            _ => {}
        }
    }

    async fn attempt(
        &self,
        leader: NodeId,
        request: LeaderRequest,
    ) -> Result<LeaderReply, AttemptFailure> {
        let run = async {
            if leader == self.id {
                return self.serve_leader_request(request).await;
            }
            let untracked =
                || AttemptFailure::Declined("the leader's address is not known yet".into());
            let link = self.peers.link(leader).ok_or_else(untracked)?;
            Box::pin(link.ask_leader(request)).await
        };
        tokio::select! {
            biased;
            reply = run => reply,
            () = self.leader_changes_from(leader) => {
                Err(AttemptFailure::Lost("the leader changed".into()))
            }
        }
    }

    /// Waits until this frontend has applied the entry at `index`. Returns false if the deadline
    /// passes first, or the majority is lost.
    pub(super) async fn has_applied(&self, index: u64, deadline: Instant) -> bool {
        if *self.applied_index.borrow() >= index {
            return true;
        }
        let mut applied = self.applied_index.clone();
        let reached = pin!(async { applied.wait_for(|at| *at >= index).await.is_ok() });
        tokio::select! {
            reached = timeout_at(deadline, reached) => reached.unwrap_or(false),
            () = self.majority_is_lost() => false,
        }
    }

    pub(super) async fn leader_changes_from(&self, leader: NodeId) {
        let mut role = self.raft.server_metrics();
        while self.leader() == Some(leader) && role.changed().await.is_ok() {}
    }

    /// Resolves once a majority has been down for [`OUTAGE_TIMEOUT`]. It first waits for a few peer
    /// heartbeats, which would show that a peer has just come back.
    async fn majority_is_lost(&self) {
        sleep(PEER_HEARTBEAT_INTERVAL * 3).await;
        while !self.is_in_outage() {
            sleep(PEER_HEARTBEAT_INTERVAL).await;
        }
    }

    fn is_in_outage(&self) -> bool {
        let members = self.membership();
        let is_gone = |id: &&NodeId| self.peers.down_for(**id) > Some(OUTAGE_TIMEOUT);
        let mut electorates = members.membership().get_joint_config().iter();
        electorates.any(|voters| voters.iter().filter(is_gone).count() * 2 >= voters.len())
    }

    /// Adds the frontends that are down to the cause of a failure.
    pub(super) fn explain(&self, cause: &str) -> String {
        let voters = self.members().into_iter().filter(|member| member.is_voter);
        let (up, down): (Vec<_>, Vec<_>) = voters.partition(|member| member.is_alive);
        let addresses = down.iter().map(|member| &member.address).join(", ");
        match (up.len(), down.len()) {
            (_, 0) => cause.to_owned(),
            (up, down) if up > down => format!("{cause} (down: frontend {addresses})"),
            (up, down) => format!(
                "there is no majority, with {up} of {} frontends up (down: {addresses})",
                up + down
            ),
        }
    }
}

/// What is known about the attempts at a request so far.
struct RequestAttempts {
    /// Whether one of the attempts may have taken effect.
    is_in_doubt: bool,
    cause: Option<String>,
}

impl LeaderRequest {
    /// What to call the request in an `OutcomeUnknown` error. It is `None` if no client needs to
    /// know whether the request took effect.
    fn subject(&self) -> Option<&'static str> {
        match self {
            Self::Propose { command, .. } => match command {
                MetaCommand::Tick
                | MetaCommand::PurgeBinlog(_)
                | MetaCommand::ReserveIds { .. } => None,
                MetaCommand::RaiseVersion(_) | MetaCommand::RecordDelivery(_) => None,
                MetaCommand::Restore(_, RestoreStep::Finish) => Some("restore"),
                MetaCommand::BeginRestore { .. } | MetaCommand::Restore(..) => None,
                _ => Some("commit"),
            },
            Self::Remove(_) => Some("removal"),
            Self::ConfirmLeadership | Self::Admit(_) | Self::HandOver(_) => None,
        }
    }
}

fn outcome_unknown(subject: &str, cause: &str) -> Error {
    error!(
        OutcomeUnknown,
        "The outcome of the {subject} is unknown, so check before repeating it: {cause}"
    )
}

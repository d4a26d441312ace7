//! Getting the leader to do something, from any frontend.
//!
//! An errand goes to whoever leads, and again to the next leader if its reply is lost. It fails
//! after [`PATIENCE`], or sooner once a majority is known to be down. A failed proposal is reported
//! as not applied only if every attempt is known to have had no effect.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use freshet_types::{Error, Result, TableId, error};
use itertools::Itertools;
use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use tokio::time::{Instant, sleep, timeout_at};

use super::calls::{Done, Errand, Miss};
use super::peers::GREETING_INTERVAL;
use super::types::{NodeId, Submission, Types};
use super::{Meta, unavailable};
use crate::{Command, Outcome, Proposal, ProposalId, RestoreStep};

pub(super) const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// In TSO time. Longer than the patience by more than two believed clocks can differ.
const PROPOSAL_LIFE: Duration = Duration::from_secs(12);
/// A majority that has been down this long is not waited for, so that the steps of one statement,
/// and the statements queued behind it, do not each spend the whole patience.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(5);

impl Meta {
    /// Returns once a majority has synced the command. It is then visible to [`Self::latest`],
    /// unless this frontend has just been cut off.
    ///
    /// An error of kind `OutcomeUnknown` means that the command may have taken effect, or may yet,
    /// and so does dropping the future. Any other error means that it did not, or that it makes no
    /// difference.
    pub async fn propose(&self, command: Command) -> Result<Outcome> {
        let outcome = self.try_propose(command, BTreeSet::new()).await?;
        Ok(outcome.expect("it yields to no turn"))
    }

    /// Waits until [`Self::latest`] holds every commit that was acknowledged before this call.
    pub async fn linearize(&self) -> Result<()> {
        self.require_entered()?;
        self.catch_up().await
    }

    pub(super) async fn catch_up(&self) -> Result<()> {
        if self.leads_alone() && self.confirm_leadership().await.is_ok() {
            return Ok(());
        }
        let deadline = Instant::now() + PATIENCE;
        let index = self.ask_leader(Errand::ConfirmLeadership).await?.index;
        match self.has_applied(index, deadline).await {
            true => Ok(()),
            false => Err(unavailable(
                self.explain("this frontend is behind the leader"),
            )),
        }
    }

    /// `None` if it was put off by somebody's turn.
    pub(super) async fn try_propose(
        &self,
        command: Command,
        yields_on: BTreeSet<TableId>,
    ) -> Result<Option<Outcome>> {
        if self.leads_alone() {
            return match self.append(None, command, &yields_on).await {
                Ok(done) => done.outcome.transpose(),
                Err(Miss::Declined(cause)) => Err(unavailable(cause)),
                Err(Miss::Lost(cause)) => Err(unknown("commit", &cause)),
                Err(Miss::Refused(error)) => Err(error),
            };
        }
        let deadline = Instant::now() + PATIENCE;
        let errand = Errand::Propose {
            id: None,
            command,
            yields_on,
        };
        let done = self.ask_leader(errand).await?;
        self.has_applied(done.index, deadline).await;
        done.outcome.transpose()
    }

    pub(super) async fn ask_leader(&self, mut errand: Errand) -> Result<Done> {
        let mut attempts = Attempts {
            is_in_doubt: false,
            cause: None,
        };
        let deadline = Instant::now() + PATIENCE;
        tokio::select! {
            biased;
            // Boxed, or it would be part of every statement's future.
            done = timeout_at(deadline, Box::pin(self.keep_asking(&mut errand, &mut attempts))) => {
                if let Ok(Some(done)) = done {
                    return done;
                }
            }
            () = self.majority_is_lost() => {}
        }
        let cause = attempts.cause.as_deref();
        let cause = self.explain(cause.unwrap_or("the leader does not answer"));
        Err(match errand.subject().filter(|_| attempts.is_in_doubt) {
            Some(subject) => unknown(subject, &cause),
            None => unavailable(cause),
        })
    }

    /// A group of one loses no replies, so it need not pay for ids, timers and remembered outcomes.
    fn leads_alone(&self) -> bool {
        self.is_alone()
            && self.is_leader()
            && self.raft.metrics().borrow_watched().running_state.is_ok()
    }

    /// `None` if Raft has stopped. `attempts` is true wherever this is dropped.
    async fn keep_asking(
        &self,
        errand: &mut Errand,
        attempts: &mut Attempts,
    ) -> Option<Result<Done>> {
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
            self.prepare(errand, attempts.is_in_doubt);
            let was_in_doubt = std::mem::replace(&mut attempts.is_in_doubt, true);
            attempts.cause = Some(match self.attempt(leader, errand.clone()).await {
                Ok(done) => return Some(Ok(done)),
                Err(Miss::Refused(error)) => return Some(Err(error)),
                Err(Miss::Lost(cause)) => cause,
                Err(Miss::Declined(cause)) => {
                    attempts.is_in_doubt = was_in_doubt;
                    cause
                }
            });
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Readies a proposal for its next attempt. It keeps its id once an attempt is in doubt.
    fn prepare(&self, errand: &mut Errand, is_in_doubt: bool) {
        match errand {
            // To be put off would read as having had no effect.
            Errand::Propose { yields_on, .. } if is_in_doubt => yields_on.clear(),
            Errand::Propose { id, .. } => {
                let now = self.now().max(self.latest().last_tso());
                *id = Some(ProposalId::random(now.plus(PROPOSAL_LIFE)));
            }
            _ => {}
        }
    }

    async fn attempt(&self, leader: NodeId, errand: Errand) -> Result<Done, Miss> {
        let run = async {
            if leader == self.id {
                return self.run_errand(errand).await;
            }
            let untracked = || Miss::Declined("the leader's address is not known yet".into());
            let link = self.peers.link(leader).ok_or_else(untracked)?;
            Box::pin(link.run_errand(errand)).await
        };
        tokio::select! {
            biased;
            done = run => done,
            () = self.leader_changes_from(leader) => Err(Miss::Lost("the leader changed".into())),
        }
    }

    /// The leader's side.
    pub(super) async fn run_errand(&self, errand: Errand) -> Result<Done, Miss> {
        if !self.is_leader() {
            return Err(Miss::Declined("the leader has stepped down".into()));
        }
        let index = match errand {
            Errand::Propose {
                id,
                command,
                yields_on,
            } => return self.append(id, command, &yields_on).await,
            Errand::ConfirmLeadership => self.confirm_leadership().await?,
            Errand::Admit(applicant) => Box::pin(self.admit(applicant)).await?,
            Errand::Remove(ids) => Box::pin(self.dismiss(ids)).await?,
            Errand::HandOver(successor) => Box::pin(self.yield_to(successor)).await?,
        };
        let outcome = None;
        Ok(Done { index, outcome })
    }

    /// Returns an index that covers every acknowledged commit, and that this leader has applied.
    pub(super) async fn confirm_leadership(&self) -> Result<u64, Miss> {
        match self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await {
            Ok(read) => Ok(read.index()),
            Err(_) => Err(no_backing()),
        }
    }

    async fn append(
        &self,
        id: Option<ProposalId>,
        command: Command,
        yields_on: &BTreeSet<TableId>,
    ) -> Result<Done, Miss> {
        let Some(_passage) = self.turns.try_pass(yields_on) else {
            let (index, outcome) = (0, None);
            return Ok(Done { index, outcome });
        };
        let wrong_clock = "the leader's clock is not known to be within a second of a majority's";
        let clock = self
            .stamp()
            .ok_or_else(|| Miss::Declined(wrong_clock.into()))?;
        let proposal = Proposal { clock, command };
        let written = self.raft.client_write(Submission { id, proposal }).await?;
        let expired = || Miss::Declined("the proposal expired".into());
        Ok(Done {
            index: written.log_id.index,
            outcome: Some(written.data.ok_or_else(expired)?),
        })
    }

    /// False if the deadline passes first, or the majority is lost.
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

    /// It first allows time for greetings, which would show that a peer has just come back.
    pub(super) async fn majority_is_lost(&self) {
        sleep(GREETING_INTERVAL * 3).await;
        while !self.is_in_outage() {
            sleep(GREETING_INTERVAL).await;
        }
    }

    fn is_in_outage(&self) -> bool {
        let members = self.membership();
        let is_gone = |id: &&NodeId| self.peers.down_for(**id) > Some(OUTAGE_PATIENCE);
        let mut electorates = members.membership().get_joint_config().iter();
        electorates.any(|voters| voters.iter().filter(is_gone).count() * 2 >= voters.len())
    }

    /// Adds what is down to the cause of a failure.
    fn explain(&self, cause: &str) -> String {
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

/// What has come of an errand so far.
struct Attempts {
    /// One of them may have had its effect.
    is_in_doubt: bool,
    cause: Option<String>,
}

impl Errand {
    /// What to call it, if a client needs to know whether it happened.
    fn subject(&self) -> Option<&'static str> {
        match self {
            Self::Propose { command, .. } => match command {
                Command::Tick | Command::Clean(_) | Command::ReserveIds { .. } => None,
                Command::RaiseVersion(_) | Command::RecordDelivery(_) => None,
                Command::Restore(_, RestoreStep::Finish) => Some("restore"),
                Command::BeginRestore { .. } | Command::Restore(..) => None,
                _ => Some("commit"),
            },
            Self::Remove(_) => Some("removal"),
            Self::ConfirmLeadership | Self::Admit(_) | Self::HandOver(_) => None,
        }
    }
}

impl From<RaftError<Types, ClientWriteError<Types>>> for Miss {
    fn from(error: RaftError<Types, ClientWriteError<Types>>) -> Self {
        match error {
            // Raft says this only of an entry that it has not appended.
            RaftError::APIError(ClientWriteError::ForwardToLeader(_)) => no_backing(),
            error => Self::Lost(error.to_string()),
        }
    }
}

fn unknown(subject: &str, cause: &str) -> Error {
    error!(
        OutcomeUnknown,
        "The outcome of the {subject} is unknown, so check before repeating it: {cause}"
    )
}

fn no_backing() -> Miss {
    Miss::Declined("the leader is not backed by a majority".into())
}

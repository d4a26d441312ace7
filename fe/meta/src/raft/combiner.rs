//! Combines concurrent commits into one Raft entry.
//!
//! A commit that only writes rows is appended at once if no other such entry is in flight. Those
//! that arrive meanwhile wait, and are appended together when it has been applied. So a lone client
//! waits for nobody, and many clients share the fixed costs of an entry. Each commit keeps its own
//! proposal id, TSO and outcome.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::Raft;
use openraft::errors::{ClientWriteError, Fatal, RaftError};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::state_machine::MetaStateMachine;
use super::types::{LoggedProposal, MetaRaftTypes, ProposalOutcome};
use crate::state::{MetaCommand, Proposal, ProposalId};

/// The size that combining lets an entry reach.
const ENTRY_BYTES_MAX: usize = 256 << 10;
/// Commits do not wait behind an entry that has been in flight for this long, as one is when the
/// leader has lost its majority. That also bounds the queue.
const WAIT_MAX: Duration = Duration::from_secs(1);

/// The index of a proposal's entry, and the proposal's outcome.
type AppendResult = Result<(u64, ProposalOutcome), AppendError>;
type AppendError = RaftError<MetaRaftTypes, ClientWriteError<MetaRaftTypes>>;

pub(crate) struct CommitCombiner {
    raft: Raft<MetaRaftTypes, MetaStateMachine>,
    queue: Mutex<CombinerQueue>,
}

#[derive(Default)]
struct CombinerQueue {
    /// When the entry that is in flight was appended. Commits wait only while there is one.
    in_flight_since: Option<Instant>,
    waiting: VecDeque<WaitingCommit>,
}

struct WaitingCommit {
    id: Option<ProposalId>,
    proposal: Proposal,
    bytes: usize,
    reply: oneshot::Sender<AppendResult>,
}

/// Stands for an entry that its own proposer has appended. Dropping it starts a task for the
/// commits that wait, so they go on even if that proposer gives up.
struct EntryInFlight<'a>(&'a Arc<CommitCombiner>);

impl Drop for EntryInFlight<'_> {
    fn drop(&mut self) {
        let next = self.0.take_waiting();
        if let (false, Ok(runtime)) = (next.is_empty(), Handle::try_current()) {
            runtime.spawn(Arc::clone(self.0).append_waiting(next));
        }
    }
}

impl CommitCombiner {
    pub fn new(raft: Raft<MetaRaftTypes, MetaStateMachine>) -> Self {
        let queue = Mutex::default();
        Self { raft, queue }
    }

    /// Appends a proposal to the log, and waits until it is applied. It may share its entry if
    /// `may_combine` is set, which needs cluster version 2.
    pub async fn append(
        self: &Arc<Self>,
        id: Option<ProposalId>,
        proposal: Proposal,
        may_combine: bool,
    ) -> AppendResult {
        let bytes = match &proposal.command {
            MetaCommand::Commit(commit) if may_combine && commit.only_writes_rows() => {
                commit.write_bytes()
            }
            _ => usize::MAX,
        };
        let (mut entry, mut _in_flight) = (None, None);
        let (reply, answer) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            match queue.in_flight_since {
                _ if bytes > ENTRY_BYTES_MAX => entry = Some(proposal),
                Some(since) if since.elapsed() > WAIT_MAX => entry = Some(proposal),
                Some(_) => queue.waiting.push_back(WaitingCommit {
                    id,
                    proposal,
                    bytes,
                    reply,
                }),
                None => {
                    queue.in_flight_since = Some(Instant::now());
                    (entry, _in_flight) = (Some(proposal), Some(EntryInFlight(self)));
                }
            }
        }
        let Some(proposal) = entry else {
            return answer
                .await
                .unwrap_or(Err(RaftError::Fatal(Fatal::Stopped)));
        };
        let combined = Vec::new();
        let entry = LoggedProposal {
            id,
            proposal,
            combined,
        };
        let mut written = self.raft.client_write(entry).await?;
        Ok((written.log_id.index, written.data.pop().flatten()))
    }

    async fn append_waiting(self: Arc<Self>, mut commits: Vec<WaitingCommit>) {
        while !commits.is_empty() {
            let split = |it: WaitingCommit| ((it.id, it.proposal), it.reply);
            let (mut combined, replies): (Vec<_>, Vec<_>) = commits.into_iter().map(split).unzip();
            let (id, proposal) = combined.remove(0);
            let entry = LoggedProposal {
                id,
                proposal,
                combined,
            };
            // A proposer that has given up no longer listens.
            match self.raft.client_write(entry).await {
                Ok(written) => {
                    for (reply, outcome) in replies.into_iter().zip(written.data) {
                        let _ = reply.send(Ok((written.log_id.index, outcome)));
                    }
                }
                Err(cause) => {
                    for reply in replies {
                        let _ = reply.send(Err(cause.clone()));
                    }
                }
            }
            commits = self.take_waiting();
        }
    }

    /// Takes the commits of the next entry. If there are none, no entry is in flight any more.
    fn take_waiting(&self) -> Vec<WaitingCommit> {
        let mut queue = self.queue.lock();
        let mut bytes = 0;
        let fitting = queue.waiting.iter().take_while(|commit| {
            bytes += commit.bytes;
            bytes <= ENTRY_BYTES_MAX
        });
        let count = fitting.count();
        queue.in_flight_since = (count > 0).then(Instant::now);
        queue.waiting.drain(..count).collect()
    }
}

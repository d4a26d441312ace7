//! Applies the entries that openraft has committed to the [`MetaState`] in memory, and recovers
//! that state at start-up.
//!
//! The state after a batch of entries is published before any of their proposers is answered, so a
//! proposer on the leader always finds its own commit in the latest state.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use freshet_types::{Result, bail};
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{EntryPayload, LogState, StoredMembership};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::checkpoint::{CheckpointFlusher, CheckpointWriter, SledCheckpoint};
use super::snapshot::{RaftSnapshot, SnapshotBuilder, SnapshotBytes, SnapshotFile};
use super::types::{
    AppliedPosition, AppliedState, LogId, LoggedProposal, MetaRaftTypes, NodeId, ProposalOutcome,
    RaftEntry,
};
use crate::state::MetaState;

/// The state machine as openraft sees it.
pub(crate) struct MetaStateMachine {
    applied: Arc<Mutex<AppliedState>>,
    states: watch::Sender<Arc<MetaState>>,
    index: watch::Sender<u64>,
    snapshot: Arc<SnapshotFile>,
    checkpoint: CheckpointWriter,
}

impl MetaStateMachine {
    /// Recovers the state from the checkpoint or the snapshot, blocking the thread. Raft then
    /// applies the rest of the log.
    pub fn open(
        directory: &Path,
        id: NodeId,
        log: &LogState<MetaRaftTypes>,
        storage: &TaskTracker,
    ) -> Result<Self> {
        let (snapshot, in_snapshot) = SnapshotFile::open(&directory.join("snapshot"), storage)?;
        let checkpoint = SledCheckpoint::open(&directory.join("applied"))?;
        let applied =
            starting_point(directory, id, &in_snapshot, checkpoint.applied(), log)?.clone();
        let states = watch::Sender::new(applied.state.clone());
        let index = watch::Sender::new(applied.index());
        let applied = Arc::new(Mutex::new(applied));
        let checkpoint = checkpoint.write_behind(applied.clone(), storage)?;
        Ok(Self {
            applied,
            states,
            index,
            snapshot,
            checkpoint,
        })
    }

    /// Subscribes to the applied state and the applied index. The state is published first, so it
    /// always includes the entry at that index.
    pub fn watch(&self) -> (watch::Receiver<Arc<MetaState>>, watch::Receiver<u64>) {
        (self.states.subscribe(), self.index.subscribe())
    }

    pub fn checkpoint_flusher(&self) -> CheckpointFlusher {
        self.checkpoint.flusher()
    }

    pub fn snapshot_bytes(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.snapshot.bytes)
    }

    fn applied(&self) -> AppliedState {
        self.applied.lock().clone()
    }

    fn publish(&self, applied: AppliedState) {
        let (state, index) = (applied.state.clone(), applied.index());
        *self.applied.lock() = applied;
        self.states.send_replace(state);
        self.index.send_replace(index);
    }
}

/// Chooses whether to start from the snapshot or from the checkpoint. Fails if the log does not
/// continue from there.
fn starting_point<'a>(
    directory: &Path,
    id: NodeId,
    snapshot: &'a AppliedState,
    checkpoint: &'a AppliedState,
    log: &LogState<MetaRaftTypes>,
) -> Result<&'a AppliedState> {
    let directory = directory.display();
    let newest = if checkpoint.last() >= snapshot.last() {
        checkpoint
    } else {
        snapshot
    };
    let start = if newest.last() <= log.last_log_id {
        newest
    } else if newest.position.last_membership.voter_ids().eq([id]) {
        // The only voter applies only entries that it has synced, so the log must have lost some.
        // There is no peer to get them back from.
        bail!(
            Damaged,
            "{directory}: the metadata log has lost entries that were committed"
        );
    } else {
        // A follower may apply entries before it syncs them, so its checkpoint can be ahead of its
        // log. Starting from that checkpoint would make Raft purge the log up to it, and leave sled
        // with the only copy.
        snapshot
    };
    if start.last() < log.last_purged_log_id {
        bail!(
            Damaged,
            "{directory}: the metadata snapshot is missing or older than the log"
        );
    }
    Ok(start)
}

fn apply_entry(applied: &mut AppliedState, entry: RaftEntry) -> Vec<ProposalOutcome> {
    applied.position.last_log_id = Some(entry.log_id);
    match entry.payload {
        EntryPayload::Normal(LoggedProposal {
            id,
            proposal,
            combined,
        }) => {
            let state = Arc::make_mut(&mut applied.state);
            let proposals = std::iter::once((id, proposal)).chain(combined);
            proposals
                .map(|(id, proposal)| state.apply_once(id, &proposal))
                .collect()
        }
        EntryPayload::Membership(members) => {
            applied.position.last_membership = StoredMembership::new(Some(entry.log_id), members);
            Vec::new()
        }
        EntryPayload::Blank => Vec::new(),
    }
}

impl RaftStateMachine<MetaRaftTypes> for MetaStateMachine {
    type SnapshotData = SnapshotBytes;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogId>, StoredMembershipOf<MetaRaftTypes>)> {
        let position = self.applied().position;
        Ok((position.last_log_id, position.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<MetaRaftTypes>>> + Unpin + Send,
    {
        let mut applied = self.applied();
        let mut replies = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            let id = entry.log_id;
            // A panic is turned into an error, because Raft stops on an error but would not notice
            // that this task had died.
            let apply = AssertUnwindSafe(|| apply_entry(&mut applied, entry));
            let outcome = panic::catch_unwind(apply)
                .map_err(|_| io::Error::other(format!("applying entry {id} panicked")))?;
            replies.extend(responder.map(|responder| (responder, outcome)));
        }
        self.publish(applied);
        for (responder, outcome) in replies {
            responder.send(outcome);
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder {
            file: self.snapshot.clone(),
            applied: self.applied(),
        }
    }

    async fn install_snapshot(
        &mut self,
        _: &AppliedPosition,
        bytes: SnapshotBytes,
    ) -> io::Result<()> {
        self.publish(self.snapshot.install(bytes).await?);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<RaftSnapshot>> {
        self.snapshot.read().await
    }
}

//! Helpers for the tests that run a member of the group.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use freshet_types::{Result, Tso};
use openraft::{Config, Raft};

use super::MetaGroup;
use super::joining::MemberConfig;
use crate::raft::{MetaRaftTypes, MetaStateMachine, raft_config};
use crate::state::{CommandOutcome, CommitRequest, MetaCommand};

pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

/// Opens a member that takes a snapshot only on demand, and then purges its whole log.
pub(crate) async fn open_purging(
    directory: &Path,
    member_config: MemberConfig,
) -> Result<Arc<MetaGroup>> {
    let config = Config {
        max_in_snapshot_log_to_keep: 0,
        ..raft_config()
    };
    MetaGroup::open_with(directory, member_config, config, &Default::default()).await
}

pub(crate) fn raft_of(meta: &MetaGroup) -> &Raft<MetaRaftTypes, MetaStateMachine> {
    &meta.raft
}

pub(crate) async fn commit(meta: &MetaGroup, commit: CommitRequest) -> Tso {
    match meta.propose(MetaCommand::Commit(commit)).await {
        Ok(CommandOutcome::Applied(tso)) => tso,
        other => panic!("{other:?}"),
    }
}

pub(crate) async fn snapshot_and_purge(meta: &MetaGroup) {
    meta.read_barrier().await.unwrap();
    let applied = Some(*meta.applied_index.borrow());
    let wait = meta.raft.wait(Some(DEADLINE));
    wait.applied_index_at_least(applied, "apply").await.unwrap();
    meta.raft.trigger().snapshot().await.unwrap();
    let purged = wait.metrics(|raft| raft.purged.map(|id| id.index) >= applied, "purge");
    purged.await.unwrap();
}

mod group;
mod storage;

use std::time::Duration;

use freshet_types::Tso;
use openraft::Config;

use super::{Meta, config};
use crate::{Command, Commit, Outcome};

const DEADLINE: Duration = Duration::from_secs(60);

/// Snapshots only on demand, and then purges the whole log.
fn purging_config() -> Config {
    Config {
        max_in_snapshot_log_to_keep: 0,
        ..config(&Default::default())
    }
}

async fn commit(meta: &Meta, commit: Commit) -> Tso {
    match meta.propose(Command::Commit(commit)).await {
        Ok(Outcome::Applied(tso)) => tso,
        other => panic!("{other:?}"),
    }
}

async fn snapshot_and_purge(meta: &Meta) {
    meta.linearize().await.unwrap();
    let applied = Some(*meta.applied_index.borrow());
    let wait = meta.raft.wait(Some(DEADLINE));
    wait.applied_index_at_least(applied, "apply").await.unwrap();
    meta.raft.trigger().snapshot().await.unwrap();
    let purged = wait.metrics(|raft| raft.purged.map(|id| id.index) >= applied, "purge");
    purged.await.unwrap();
}

//! Labels, with which a client makes an INSERT or a load safe to repeat.

use freshet_cluster::ClusterManager;
use freshet_load::{LabelStatus, LoadFailure};
use freshet_meta::{LabelHold, LoadStatus, MetaState, label_used_error};
use freshet_types::{DatabaseId, Result, WriteId};

/// Holds a label, unless a running, prepared or committed write has it.
pub async fn claim_label(
    cluster: &ClusterManager,
    database: DatabaseId,
    label: &str,
    write: WriteId,
) -> Result<LabelHold, LoadFailure> {
    // Take the hold before the snapshot. A load releases its hold only after its commit, so one of
    // the two is sure to show that load.
    let hold = cluster.meta.hold_label(database, label, write).await?;
    let mut state = cluster.snapshot().await?.state;
    if let Some((_, expires)) = state.label_use(database, label)
        && (state.last_tso()..cluster.meta.now()).contains(&expires)
    {
        cluster.wait_for_tso(expires.next()).await?;
        state = cluster.meta.latest();
    }
    check_label_unused(&state, database, label)?;
    hold.map_err(|user| LoadFailure {
        error: label_used_error(label, user),
        label: Some(LabelStatus::Running),
    })
}

pub fn check_label_unused(
    state: &MetaState,
    database: DatabaseId,
    label: &str,
) -> Result<(), LoadFailure> {
    state.check_label(database, label).map_err(|error| {
        let user = state.label_use(database, label);
        let label = Some(match user.and_then(|(user, _)| state.load_status(user)) {
            Some(LoadStatus::Prepared(_)) => LabelStatus::Precommitted,
            _ => LabelStatus::Finished,
        });
        LoadFailure { error, label }
    })
}

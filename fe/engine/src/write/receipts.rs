//! Collects the writes that the tasks of a distributed query have staged on the backends.

use freshet_api::backend::BatchStream;
use freshet_exec::distributed::TaskReceipt;
use freshet_meta::MetaSnapshot;
use freshet_types::{Result, bail};
use futures::TryStreamExt;

use super::writer::CatalogPlacement;
use crate::transaction::Transaction;

/// Adds each task's writes to `work`, and returns the number of rows that the statement affected.
/// It fails unless every task has sent its receipt. With `based_on`, the writes commit only if no
/// one else has changed their rows since that snapshot.
pub async fn adopt_all(
    placement: &CatalogPlacement,
    mut receipts: BatchStream,
    work: &mut Transaction,
    based_on: Option<MetaSnapshot>,
) -> Result<u64> {
    let mut done = Vec::new();
    while let Some(batch) = receipts.try_next().await? {
        for task in TaskReceipt::all_in(&batch)? {
            done.push((task.task, task.tasks, task.rows));
            placement
                .adopt(task.receipt, work, based_on.clone())
                .await?;
            if let Some(appends) = task.appends {
                placement.adopt(appends, work, None).await?;
            }
        }
    }
    done.sort_unstable();
    let mut numbered = done.iter().enumerate();
    if done.is_empty() || !numbered.all(|(n, (task, of, _))| (n, done.len()) == (*task, *of)) {
        bail!(StageLost, "A backend did not account for its rows");
    }
    // LSNs must rise from write to write.
    work.writes.sort_by_lsn();
    Ok(done.iter().map(|(.., rows)| rows).sum())
}

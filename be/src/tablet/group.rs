//! Applies a series of small commits in one merge, so that they share its fixed costs.
//!
//! The commits of a *group* have inline rows of one layout, and no two of them write the same key.
//! What happens to a key then depends on one commit alone, and each row keeps that commit's TSO. So
//! replicas agree however they happen to group their queues.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use freshet_api::backend::{InlineRows, WriteFragment, WriteKind};
use freshet_api::frontend::TabletCommit;
use freshet_types::{Result, Tso};

use super::{ApplyContext, TabletOp, TabletState};
use crate::wal::StagedRows;

/// A group takes no more commits once its rows are this large.
const GROUP_BYTES_MAX: usize = 1 << 20;

/// Applies the group that begins at `start` in the queue. Returns how many ops that was, which is
/// zero if there is no group of at least two.
pub fn apply_group(
    ops: &VecDeque<TabletOp>,
    start: usize,
    state: &mut TabletState,
    context: ApplyContext,
) -> Result<usize> {
    let (mut commits, mut rows) = (
        Vec::<(Tso, &TabletCommit)>::new(),
        Vec::<(Tso, &InlineRows)>::new(),
    );
    let (mut keys, mut bytes) = (HashSet::<u64>::new(), 0);
    for op in ops.range(start..) {
        let Some((commit, own)) = sole_inline_write(op) else {
            break;
        };
        let fits = match commits.last().zip(rows.last()) {
            None => commit.previous == state.version && state.dropped.is_none(),
            Some(((last_tso, last), (_, last_rows))) => {
                commit.previous == *last_tso
                    && commit.schema.is_none()
                    && commit.keeps_before_images == last.keeps_before_images
                    && own.has_layout_of(last_rows)
                    && !own.key_hashes().iter().any(|hash| keys.contains(hash))
            }
        };
        if !fits || bytes >= GROUP_BYTES_MAX {
            break;
        }
        keys.extend(own.key_hashes());
        bytes += own.bytes();
        commits.push((op.tso, commit));
        rows.push((op.tso, own));
    }
    let [(_, first), .., (last_tso, _)] = commits[..] else {
        return Ok(0);
    };
    state.assign(last_tso);
    let write = StagedRows::from_commits(first.tablet, &rows)?;
    state.apply(&commits, &[Arc::new(write)], context)?;
    Ok(commits.len())
}

fn sole_inline_write(op: &TabletOp) -> Option<(&TabletCommit, &InlineRows)> {
    let commit = op.as_inline_commit()?;
    match &commit.writes[..] {
        // A removal may name a row that an earlier commit of the group inserts.
        [WriteFragment::Inline(rows)] if *rows.kind() != WriteKind::Removal => Some((commit, rows)),
        _ => None,
    }
}

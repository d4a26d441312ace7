//! Tests of TSOs, commits and the feed, in the cases that SQL cannot easily reach.

use freshet_types::{BackendId, ErrorKind, PartitionId, Result, TabletId, Tso};

use super::MetaState;
use super::command::{MetaCommand, Proposal};
use super::commit::CommitRequest;
use super::ddl::CatalogChange;
use super::fixtures::{TABLE, TABLET, accepted, consume, new_state, partition, write};
use super::outcome::CommandOutcome;

fn refused(state: &MetaState, commit: CommitRequest) -> Result<CommandOutcome, ErrorKind> {
    let mut after = state.clone();
    let outcome = after.apply(&Proposal {
        clock: Tso::ZERO,
        command: MetaCommand::Commit(commit),
    });
    assert_eq!(after, *state);
    outcome.map_err(|error| error.kind)
}

#[test]
fn tsos_rise_when_the_clock_goes_back() {
    let mut state = new_state();
    let before = state.last_tso();
    assert_eq!(accepted(&mut state, write(&[1, 2])), before.next());
}

#[test]
fn a_write_needs_a_majority_its_deadline_and_its_versions() {
    let mut state = new_state();
    assert_eq!(
        refused(&state, write(&[1, 9])),
        Ok(CommandOutcome::ReplicasMoved)
    );

    let mut late = write(&[1, 2]);
    late.writes[0].deadline = state.last_tso();
    assert_eq!(refused(&state, late), Err(ErrorKind::LimitExceeded));

    let conditional = CommitRequest {
        required_versions: vec![(TABLET, Tso::ZERO)],
        ..write(&[1, 2])
    };
    accepted(&mut state, conditional.clone());
    assert_eq!(refused(&state, conditional), Ok(CommandOutcome::Outdated));
}

#[test]
fn a_batch_is_consumed_once_even_if_its_partition_is_then_truncated() {
    let mut state = new_state();
    let head = accepted(&mut state, write(&[1, 2]));
    accepted(&mut state, consume(head));
    assert_eq!(refused(&state, consume(head)), Err(ErrorKind::Conflict));

    let partitions = partition(PartitionId(8), TabletId(9));
    let changes = vec![CatalogChange::ReplacePartitions {
        table: TABLE,
        partitions,
        after_lsn: None,
    }];
    accepted(
        &mut state,
        CommitRequest {
            changes,
            ..CommitRequest::default()
        },
    );
    assert_eq!(
        refused(&state, consume(head)),
        Ok(CommandOutcome::PartitionDropped)
    );
    assert_eq!(
        refused(&state, write(&[1, 2])),
        Ok(CommandOutcome::PartitionDropped)
    );
}

#[test]
fn the_feed_chains_versions_and_refuses_a_backend_that_lost_durable_commits() {
    let mut state = new_state();
    let first = accepted(&mut state, write(&[1, 2]));
    let second = accepted(&mut state, write(&[1, 2]));
    let backend = BackendId(3);
    let entries = state.feed_after(backend, Tso::ZERO).unwrap().entries;
    let chain = entries.iter().cloned().map(|mut entry| {
        let commit = &entry.take_commits()[0];
        (commit.previous, entry.tso, commit.schema.is_some())
    });
    assert_eq!(
        Vec::from_iter(chain),
        [(Tso::ZERO, first, true), (first, second, false)]
    );

    let command = MetaCommand::ForgetFeed {
        backend,
        through: first,
    };
    state
        .apply(&Proposal {
            clock: Tso::ZERO,
            command,
        })
        .unwrap();
    assert_eq!(
        state.feed_after(backend, first).unwrap().entries,
        entries[1..]
    );
    let lost = state.feed_after(backend, Tso::ZERO).unwrap_err();
    assert_eq!(lost.kind, ErrorKind::Damaged);
}

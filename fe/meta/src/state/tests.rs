//! Tests of TSOs, commits and the feed, in the cases that SQL cannot easily reach.

use freshet_types::schema::ColumnType;
use freshet_types::{BackendId, ErrorKind, PartitionId, Result, TabletId, Tso};

use super::MetaState;
use super::command::{MetaCommand, Proposal};
use super::commit::CommitRequest;
use super::conflict::RequiredKeys;
use super::ddl::CatalogChange;
use super::fixtures::{TABLE, TABLET, accepted, consume, new_state, partition, put, write};
use super::outcome::CommandOutcome;
use super::replicas::RepairStep;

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

/// A commit that puts each key, on the condition that it is unchanged since its version.
fn update(reads: &[(i32, Tso)]) -> CommitRequest {
    let keys = Vec::from_iter(reads.iter().map(|(key, _)| *key));
    let mut commit = put(&keys, ColumnType::Int);
    let hashes = commit.writes[0].inline[0].key_hashes().iter().zip(reads);
    let mut keys = Vec::from_iter(hashes.map(|(hash, (_, read))| (*hash, *read)));
    keys.sort();
    commit.required_keys = vec![RequiredKeys {
        tablet: TABLET,
        types: vec![ColumnType::Int],
        keys,
    }];
    commit
}

fn run(state: &mut MetaState, command: MetaCommand) {
    let clock = Tso::ZERO;
    state.apply(&Proposal { clock, command }).unwrap();
}

#[test]
fn a_key_conflicts_only_with_a_commit_that_wrote_it_after_it_was_read() {
    let mut state = new_state();
    let first = accepted(&mut state, put(&[1, 2], ColumnType::Int));
    let second = accepted(&mut state, put(&[2, 3], ColumnType::Int));
    accepted(&mut state, put(&[4], ColumnType::Int));
    for reads in [
        &[(1, Tso::ZERO)][..],
        &[(2, first)],
        &[(1, first), (4, second)],
    ] {
        assert_eq!(refused(&state, update(reads)), Ok(CommandOutcome::Outdated));
    }
    let reads = [(1, first), (2, second), (5, Tso::ZERO)];
    accepted(&mut state, update(&reads));
    assert_eq!(
        refused(&state, update(&reads)),
        Ok(CommandOutcome::Outdated)
    );
}

#[test]
fn keys_that_cannot_be_compared_count_as_changed() {
    let many = Vec::from_iter(2..70_000);
    for between in [
        write(&[1, 2]),
        put(&[2], ColumnType::BigInt),
        put(&many, ColumnType::Int),
    ] {
        let mut state = new_state();
        let version = accepted(&mut state, between);
        assert_eq!(
            refused(&state, update(&[(1, Tso::ZERO)])),
            Ok(CommandOutcome::Outdated)
        );
        accepted(&mut state, update(&[(1, version)]));
    }
}

#[test]
fn keys_are_compared_while_any_feed_has_the_commits() {
    let mut state = new_state();
    let through = accepted(&mut state, put(&[2], ColumnType::Int));
    for backend in [1, 2, 3].map(BackendId) {
        accepted(&mut state.clone(), update(&[(1, Tso::ZERO)]));
        run(&mut state, MetaCommand::ForgetFeed { backend, through });
    }
    assert_eq!(
        refused(&state, update(&[(1, Tso::ZERO)])),
        Ok(CommandOutcome::Outdated)
    );
}

#[test]
fn inline_rows_reach_every_feed_and_are_condensed_only_where_they_were_missed() {
    let mut state = new_state();
    let through = accepted(&mut state, put(&Vec::from_iter(0..1000), ColumnType::Int));
    let inline_bytes = |state: &MetaState, backend| {
        let entries = state.feed_after(backend, Tso::ZERO).unwrap().entries;
        let commits = entries.iter().flat_map(|entry| &entry.commits);
        commits.map(|commit| commit.inline_bytes()).sum::<usize>()
    };
    for (backend, was_ready) in [(BackendId(1), true), (BackendId(3), false)] {
        assert!(inline_bytes(&state, backend) > 20_000);
        assert_eq!(state.missed_in_feed(backend, through, 20) < 20, was_ready);
        run(
            &mut state,
            MetaCommand::Repair(vec![RepairStep::CondenseFeed { backend, through }]),
        );
        assert_eq!(inline_bytes(&state, backend) > 0, was_ready);
    }
}

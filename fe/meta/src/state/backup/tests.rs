//! Tests of a restore's races, which are hard to bring about with real processes.

use freshet_types::{BackendId, ClusterVersion, ErrorKind, Result, TabletId, Tso};

use super::items::BackupItem;
use super::restore::RestoreStep;
use crate::state::MetaState;
use crate::state::command::{MetaCommand, Proposal};
use crate::state::commit::CommitRequest;
use crate::state::ddl::CatalogChange;
use crate::state::fixtures::{TABLET, accepted, consume, new_state, write};
use crate::state::outcome::CommandOutcome;
use crate::state::replicas::RepairStep;

fn apply(state: &mut MetaState, command: MetaCommand) -> Result<CommandOutcome, ErrorKind> {
    let clock = Tso::ZERO;
    let outcome = state.apply(&Proposal { clock, command });
    outcome.map_err(|error| error.kind)
}

/// Begins a restore, which is partial if the cluster has a database.
fn begin(state: &mut MetaState, after: Tso) -> Tso {
    let is_partial = state.databases().next().is_some();
    match apply(state, MetaCommand::BeginRestore { after, is_partial }) {
        Ok(CommandOutcome::Applied(since)) => since,
        other => panic!("{other:?}"),
    }
}

fn emptied(mut state: MetaState) -> MetaState {
    let drop = CommitRequest {
        changes: vec![CatalogChange::DropDatabase { name: "d".into() }],
        ..CommitRequest::default()
    };
    accepted(&mut state, drop);
    state
}

/// Stages a backup of `source` with its ids shifted. Its one tablet goes to the same backends.
fn stage(source: &MetaState, shift: u64) -> RestoreStep {
    let items = source.backup_items().map(|mut item| {
        item.visit_ids(&mut |id| *id += shift);
        if let BackupItem::Tablet(_, tablet) = &mut item {
            tablet.replicas = source.tablets[&TABLET].replicas.clone();
        }
        item
    });
    RestoreStep::Stage(items.collect())
}

fn kept(state: &MetaState) -> Option<Vec<TabletId>> {
    state.feed[&(BackendId(1), state.last_tso())].kept.clone()
}

#[test]
fn a_later_restore_takes_the_place_of_an_earlier_one() {
    let source = new_state();
    let mut state = emptied(source.clone());
    let first = begin(&mut state, Tso(5_000));
    assert_eq!(first, Tso(5_001));
    apply(&mut state, MetaCommand::Restore(first, stage(&source, 100))).unwrap();

    let second = begin(&mut state, Tso(10));
    assert_eq!(kept(&state), Some(Vec::new()));
    apply(
        &mut state,
        MetaCommand::Restore(second, stage(&source, 200)),
    )
    .unwrap();
    let late = apply(&mut state, MetaCommand::Restore(first, RestoreStep::Finish));
    assert_eq!(late, Err(ErrorKind::Conflict));
    apply(&mut state, MetaCommand::Restore(first, RestoreStep::GiveUp)).unwrap();
    assert_eq!(state.databases().count(), 0);

    apply(
        &mut state,
        MetaCommand::Restore(second, RestoreStep::Finish),
    )
    .unwrap();
    assert_eq!(kept(&state), Some(vec![TabletId(TABLET.0 + 200)]));
    apply(
        &mut state,
        MetaCommand::Restore(second, RestoreStep::GiveUp),
    )
    .unwrap();
    assert_eq!(state.tablets().count(), 1);
}

#[test]
fn a_transaction_from_before_a_restore_cannot_touch_what_was_restored() {
    let mut source = new_state();
    let head = accepted(&mut source, write(&[1, 2]));
    let mut state = emptied(source.clone());
    let since = begin(&mut state, source.last_tso());
    apply(&mut state, MetaCommand::Restore(since, stage(&source, 100))).unwrap();
    apply(&mut state, MetaCommand::Restore(since, RestoreStep::Finish)).unwrap();
    assert_eq!(
        apply(&mut state, MetaCommand::Commit(consume(head))),
        Err(ErrorKind::UnknownTable)
    );
    assert_eq!(
        apply(&mut state, MetaCommand::Commit(write(&[1, 2]))),
        Ok(CommandOutcome::PartitionDropped)
    );
}

#[test]
fn repair_takes_no_tablet_from_under_a_restore() {
    let source = new_state();
    let mut state = emptied(source.clone());
    let since = begin(&mut state, source.last_tso());
    apply(&mut state, MetaCommand::Restore(since, stage(&source, 100))).unwrap();
    let (backend, through, feed) = (BackendId(1), since, state.feed.clone());
    let condense = RepairStep::CondenseFeed { backend, through };
    apply(&mut state, MetaCommand::Repair(vec![condense])).unwrap();
    assert_eq!(state.feed, feed);

    apply(
        &mut state,
        MetaCommand::Repair(vec![RepairStep::Remove(backend)]),
    )
    .unwrap();
    let finish = apply(&mut state, MetaCommand::Restore(since, RestoreStep::Finish));
    assert_eq!(finish, Err(ErrorKind::Unavailable));
    assert_eq!(state.databases().count(), 0);
}

#[test]
fn a_partial_restore_that_loses_its_name_drops_only_its_own_tablets() {
    let mut state = new_state();
    accepted(&mut state, write(&[1, 2]));
    apply(&mut state, MetaCommand::RaiseVersion(ClusterVersion::V2)).unwrap();
    let staged = stage(&state, 100);
    let since = begin(&mut state, Tso::ZERO);
    apply(&mut state, MetaCommand::Restore(since, staged)).unwrap();
    let finish = apply(&mut state, MetaCommand::Restore(since, RestoreStep::Finish));
    assert_eq!(finish, Err(ErrorKind::DatabaseExists));

    apply(&mut state, MetaCommand::Restore(since, RestoreStep::GiveUp)).unwrap();
    let feed = state.feed_after(BackendId(1), Tso::ZERO).unwrap().entries;
    assert!(feed.iter().all(|entry| entry.kept.is_none()));
    let dropped: Vec<_> = feed.into_iter().flat_map(|entry| entry.dropped).collect();
    assert_eq!(dropped, [TabletId(TABLET.0 + 100)]);
}

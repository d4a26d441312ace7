//! Tests of a restore's races, which are hard to bring about with real processes.

use freshet_types::{BackendId, ClusterVersion, ErrorKind, Result, TabletId, Tso};

use super::items::Item;
use super::restore::RestoreStep;
use crate::state::State;
use crate::state::command::{Command, Proposal};
use crate::state::commit::Commit;
use crate::state::ddl::Change;
use crate::state::fixtures::{TABLET, accepted, consume, new_state, write};
use crate::state::outcome::Outcome;
use crate::state::replicas::Step;

fn apply(state: &mut State, command: Command) -> Result<Outcome, ErrorKind> {
    let clock = Tso::ZERO;
    let outcome = state.apply(&Proposal { clock, command });
    outcome.map_err(|error| error.kind)
}

/// Begins a restore, which is partial if the cluster has a database.
fn begin(state: &mut State, after: Tso) -> Tso {
    let is_partial = state.databases().next().is_some();
    match apply(state, Command::BeginRestore { after, is_partial }) {
        Ok(Outcome::Applied(since)) => since,
        other => panic!("{other:?}"),
    }
}

fn emptied(mut state: State) -> State {
    let drop = Commit {
        changes: vec![Change::DropDatabase { name: "d".into() }],
        ..Commit::default()
    };
    accepted(&mut state, drop);
    state
}

/// Stages a backup of `source` with its ids shifted. Its one tablet goes to the same backends.
fn stage(source: &State, shift: u64) -> RestoreStep {
    let items = source.items().map(|mut item| {
        item.visit_ids(&mut |id| *id += shift);
        if let Item::Tablet(_, tablet) = &mut item {
            tablet.replicas = source.tablets[&TABLET].replicas.clone();
        }
        item
    });
    RestoreStep::Stage(items.collect())
}

fn kept(state: &State) -> Option<Vec<TabletId>> {
    state.feed[&(BackendId(1), state.last_tso())].kept.clone()
}

#[test]
fn a_later_restore_takes_the_place_of_an_earlier_one() {
    let source = new_state();
    let mut state = emptied(source.clone());
    let first = begin(&mut state, Tso(5_000));
    assert_eq!(first, Tso(5_001));
    apply(&mut state, Command::Restore(first, stage(&source, 100))).unwrap();

    let second = begin(&mut state, Tso(10));
    assert_eq!(kept(&state), Some(Vec::new()));
    apply(&mut state, Command::Restore(second, stage(&source, 200))).unwrap();
    let late = apply(&mut state, Command::Restore(first, RestoreStep::Finish));
    assert_eq!(late, Err(ErrorKind::Conflict));
    apply(&mut state, Command::Restore(first, RestoreStep::GiveUp)).unwrap();
    assert_eq!(state.databases().count(), 0);

    apply(&mut state, Command::Restore(second, RestoreStep::Finish)).unwrap();
    assert_eq!(kept(&state), Some(vec![TabletId(TABLET.0 + 200)]));
    apply(&mut state, Command::Restore(second, RestoreStep::GiveUp)).unwrap();
    assert_eq!(state.tablets().count(), 1);
}

#[test]
fn a_transaction_from_before_a_restore_cannot_touch_what_was_restored() {
    let mut source = new_state();
    let head = accepted(&mut source, write(&[1, 2]));
    let mut state = emptied(source.clone());
    let since = begin(&mut state, source.last_tso());
    apply(&mut state, Command::Restore(since, stage(&source, 100))).unwrap();
    apply(&mut state, Command::Restore(since, RestoreStep::Finish)).unwrap();
    assert_eq!(
        apply(&mut state, Command::Commit(consume(head))),
        Err(ErrorKind::UnknownTable)
    );
    assert_eq!(
        apply(&mut state, Command::Commit(write(&[1, 2]))),
        Ok(Outcome::PartitionDropped)
    );
}

#[test]
fn repair_takes_no_tablet_from_under_a_restore() {
    let source = new_state();
    let mut state = emptied(source.clone());
    let since = begin(&mut state, source.last_tso());
    apply(&mut state, Command::Restore(since, stage(&source, 100))).unwrap();
    let (backend, through, feed) = (BackendId(1), since, state.feed.clone());
    let condense = Step::CondenseFeed { backend, through };
    apply(&mut state, Command::Repair(vec![condense])).unwrap();
    assert_eq!(state.feed, feed);

    apply(&mut state, Command::Repair(vec![Step::Remove(backend)])).unwrap();
    let finish = apply(&mut state, Command::Restore(since, RestoreStep::Finish));
    assert_eq!(finish, Err(ErrorKind::Unavailable));
    assert_eq!(state.databases().count(), 0);
}

#[test]
fn a_partial_restore_that_loses_its_name_drops_only_its_own_tablets() {
    let mut state = new_state();
    accepted(&mut state, write(&[1, 2]));
    apply(&mut state, Command::RaiseVersion(ClusterVersion::V2)).unwrap();
    let staged = stage(&state, 100);
    let since = begin(&mut state, Tso::ZERO);
    apply(&mut state, Command::Restore(since, staged)).unwrap();
    let finish = apply(&mut state, Command::Restore(since, RestoreStep::Finish));
    assert_eq!(finish, Err(ErrorKind::DatabaseExists));

    apply(&mut state, Command::Restore(since, RestoreStep::GiveUp)).unwrap();
    let feed = state.feed_after(BackendId(1), Tso::ZERO).unwrap().entries;
    assert!(feed.iter().all(|entry| entry.kept.is_none()));
    let dropped: Vec<_> = feed.into_iter().flat_map(|entry| entry.dropped).collect();
    assert_eq!(dropped, [TabletId(TABLET.0 + 100)]);
}

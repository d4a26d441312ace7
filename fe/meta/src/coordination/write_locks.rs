//! Write locks, which the leader hands out so that a commit that met a conflict can finish.
//!
//! A lock covers keys, or whole tables. A commit normally holds a shared lock on what it writes, so
//! commits do not wait for each other. After a conflict, a transaction takes an exclusive lock, so
//! that its rows do not change while it checks them or runs again.
//!
//! All requests stand in one queue, and each is granted once no earlier one conflicts with it. A
//! transaction has one request at a time, so there is no starvation and no deadlock.
//!
//! A lock lapses without notice if the leader changes or cannot reach the holder. That is safe,
//! because locks only ensure progress. The state machine still checks what each commit requires.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use freshet_types::TableId;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::LockGuards;

/// What a write lock covers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LockScope {
    pub(crate) tables: BTreeSet<TableId>,
    /// The hashes of the keys that are covered, for each table that is not covered whole.
    pub(crate) keys: BTreeMap<TableId, BTreeSet<u64>>,
}

impl LockScope {
    pub fn of_table(table: TableId) -> Self {
        let mut scope = Self::default();
        scope.add_table(table);
        scope
    }

    /// A scope that overlaps only those of refreshes of the same views. It covers none of their
    /// rows, because a refresh commits like any transaction while it holds this lock.
    pub fn of_refreshes(views: impl Iterator<Item = TableId>) -> Self {
        let mut scope = Self::default();
        // No table has this id.
        scope.add_keys(TableId(0), &Vec::from_iter(views.map(|view| view.0)));
        scope
    }

    pub fn add_table(&mut self, table: TableId) {
        self.tables.insert(table);
        self.keys.remove(&table);
    }

    /// Adds some keys of a table. Even with none, the scope overlaps one that has the whole table.
    pub fn add_keys<'a>(&mut self, table: TableId, hashes: impl IntoIterator<Item = &'a u64>) {
        if self.tables.insert(table) {
            self.keys.insert(table, BTreeSet::new());
        }
        if let Some(keys) = self.keys.get_mut(&table) {
            keys.extend(hashes);
        }
    }

    pub fn add(&mut self, other: &Self) {
        for table in &other.tables {
            match other.keys.get(table) {
                Some(hashes) => self.add_keys(*table, hashes),
                None => self.add_table(*table),
            }
        }
    }

    pub fn widen_to_tables(&mut self) {
        self.keys.clear();
    }

    pub fn covers(&self, other: &Self) -> bool {
        let covers_keys = |(table, keys): (_, &BTreeSet<u64>)| {
            !other.tables.contains(table)
                || other.keys.get(table).is_some_and(|it| it.is_subset(keys))
        };
        other.tables.is_subset(&self.tables) && self.keys.iter().all(covers_keys)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let mut common = self.tables.intersection(&other.tables);
        common.any(
            |table| match (self.keys.get(table), other.keys.get(table)) {
                (Some(own), Some(others)) => !own.is_disjoint(others),
                _ => true,
            },
        )
    }
}

/// An exclusive lock. Until it is dropped or lapses, no other commit writes the rows in its scope.
/// It does not block DDL.
pub struct WriteLock {
    _guards: LockGuards,
}

impl WriteLock {
    pub(crate) fn new(_guards: LockGuards) -> Self {
        Self { _guards }
    }
}

/// The leader's locks.
#[derive(Default)]
pub(crate) struct WriteLocks(Arc<Mutex<LockQueue>>);

/// The requests that wait or have been granted, by their order of arrival. The two kinds are kept
/// apart, so that a shared request is compared with nothing while there is no exclusive one.
#[derive(Default)]
struct LockQueue {
    shared: BTreeMap<u64, QueuedLock>,
    exclusive: BTreeMap<u64, QueuedLock>,
    arrivals: u64,
}

struct QueuedLock {
    scope: Arc<LockScope>,
    /// Cancelled when the request leaves the queue. The first request that waits for it creates it.
    released: Option<CancellationToken>,
}

/// Keeps a request in the queue until it is dropped.
struct QueuePosition {
    queue: Arc<Mutex<LockQueue>>,
    arrival: u64,
}

impl WriteLocks {
    pub async fn lock(&self, scope: &Arc<LockScope>, exclusive: bool) -> LockGuards {
        let position = self.enqueue(scope, exclusive);
        while let Some(released) = position.blocker(scope, exclusive) {
            released.cancelled().await;
        }
        vec![Box::new(position)]
    }

    /// Takes a shared lock without waiting. Returns `None` if somebody holds an exclusive lock that
    /// overlaps it, or is waiting for one.
    pub fn try_lock_shared(&self, scope: &Arc<LockScope>) -> Option<LockGuards> {
        let position = self.enqueue(scope, false);
        let is_granted = position.blocker(scope, false).is_none();
        is_granted.then(|| vec![Box::new(position) as _])
    }

    fn enqueue(&self, scope: &Arc<LockScope>, exclusive: bool) -> QueuePosition {
        let queue = &mut *self.0.lock();
        queue.arrivals += 1;
        let request = QueuedLock {
            scope: Arc::clone(scope),
            released: None,
        };
        match exclusive {
            true => queue.exclusive.insert(queue.arrivals, request),
            false => queue.shared.insert(queue.arrivals, request),
        };
        QueuePosition {
            queue: Arc::clone(&self.0),
            arrival: queue.arrivals,
        }
    }
}

impl QueuePosition {
    /// Finds an earlier request that conflicts with this one. It prefers the latest, so that the
    /// requests for a hot key form a chain, and a release wakes only the next of them.
    fn blocker(&self, scope: &LockScope, exclusive: bool) -> Option<CancellationToken> {
        let queue = &mut *self.queue.lock();
        let shared = queue
            .shared
            .range_mut(..if exclusive { self.arrival } else { 0 });
        let mut earlier = shared.chain(queue.exclusive.range_mut(..self.arrival));
        let (_, blocker) = earlier.rfind(|(_, request)| request.scope.overlaps(scope))?;
        Some(blocker.released.get_or_insert_default().clone())
    }
}

impl Drop for QueuePosition {
    fn drop(&mut self) {
        let mut queue = self.queue.lock();
        let request = queue.shared.remove(&self.arrival);
        let request = request.or_else(|| queue.exclusive.remove(&self.arrival));
        drop(queue);
        if let Some(released) = request.and_then(|request| request.released) {
            released.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const TABLE: TableId = TableId(1);

    fn keys(hashes: &[u64]) -> Arc<LockScope> {
        let mut scope = LockScope::default();
        scope.add_keys(TABLE, hashes);
        Arc::new(scope)
    }

    #[test]
    fn a_locked_key_holds_up_only_that_key_and_the_whole_table() {
        let locks = WriteLocks::default();
        let _held = locks.lock(&keys(&[1]), true).now_or_never().unwrap();
        let is_free = |scope| locks.try_lock_shared(&scope).is_some();
        assert!(is_free(keys(&[2])) && is_free(keys(&[])));
        assert!(is_free(LockScope::of_table(TableId(2)).into()));
        assert!(!is_free(keys(&[1, 2])) && !is_free(LockScope::of_table(TABLE).into()));
    }

    #[test]
    fn requests_are_granted_in_order_and_one_that_gives_up_leaves_the_queue() {
        let (locks, one, both) = (WriteLocks::default(), keys(&[1]), keys(&[1, 2]));
        let commit = locks.try_lock_shared(&one).unwrap();
        let mut waiting = [&one, &both, &one].map(|scope| Box::pin(locks.lock(scope, true)));
        assert!(waiting.iter_mut().all(|it| it.now_or_never().is_none()));
        assert!(locks.try_lock_shared(&keys(&[2])).is_none());
        let [mut first, second, mut third] = waiting;
        drop((commit, second));
        assert!(locks.try_lock_shared(&keys(&[2])).is_some());
        assert!(third.as_mut().now_or_never().is_none());
        drop(first.as_mut().now_or_never().unwrap());
        assert!(third.now_or_never().is_some());
    }

    #[test]
    fn a_scope_covers_what_was_added_to_it() {
        let (mut scope, table) = (LockScope::clone(&keys(&[1])), LockScope::of_table(TABLE));
        assert!(!scope.covers(&keys(&[1, 2])));
        scope.add(&keys(&[2]));
        assert!(scope.covers(&keys(&[1, 2])) && !scope.covers(&table));
        scope.add(&table);
        scope.add(&keys(&[3]));
        assert!(scope.covers(&table) && scope.covers(&keys(&[4])));
        assert!(!scope.covers(&LockScope::of_table(TableId(2))));
    }
}

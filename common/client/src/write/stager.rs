//! Sends one write's rows to every replica of its tablets, at the pace of a majority.
//!
//! A backend that fails or falls far behind is left out of the write. The write fails only when a
//! tablet has no majority left. If a tablet needs a silent backend for its majority, the stager
//! waits until that backend answers or its connection times out.
//!
//! While a tablet's replica moves, rows go to both the current replica set and the next. Only the
//! current set's majority is required.

use std::collections::BTreeSet;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_api::backend::{Backend, WriteHeader};
use freshet_api::frontend::ReplicaSet;
use freshet_env::memory::{batch_bytes, overhead_bytes};
use freshet_types::partition::Replica;
use freshet_types::{BackendId, Result, TabletId, Tso, WriteId, bail};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::replica_stream::{ReplicaStream, StageCall};
use crate::failover;

/// How long a write that is durable on the current replica sets waits to be durable on the next
/// sets too, when replicas are moving.
const MOVE_WAIT_MAX: Duration = Duration::from_secs(5);

/// A write that is being staged. Dropping it ends each backend's stream without the final seal
/// message, so the backends discard the rows.
pub struct Stager {
    write: WriteHeader,
    streams: BTreeMap<BackendId, ReplicaStream>,
    /// Each distinct replica set that was written, with one of its tablets for error messages.
    replica_sets: BTreeMap<ReplicaSet, TabletId>,
    progress: Arc<Notify>,
}

impl Stager {
    pub fn new(write: WriteHeader) -> Self {
        Self {
            write,
            streams: BTreeMap::new(),
            replica_sets: BTreeMap::new(),
            progress: Arc::default(),
        }
    }

    pub fn write(&self) -> &WriteHeader {
        &self.write
    }

    /// Queues rows for each of a tablet's replicas, and waits until a majority is keeping up and no
    /// queue is over its limit.
    ///
    /// A tablet's replica set must be the same in every call. `connect` is called the first time
    /// that a backend is needed. After an error, the stager can only be dropped.
    pub async fn send(
        &mut self,
        tablet: TabletId,
        replica_set: &ReplicaSet,
        connect: impl Fn(BackendId) -> Result<Arc<dyn Backend>>,
        batch: RecordBatch,
    ) -> Result<()> {
        if !self.replica_sets.contains_key(replica_set) {
            self.replica_sets.insert(replica_set.clone(), tablet);
        }
        let bytes = batch_bytes(&batch) + overhead_bytes(&batch);
        for backend in replica_set.all() {
            let stream = match self.streams.entry(backend) {
                Entry::Occupied(stream) => stream.into_mut(),
                Entry::Vacant(slot) => {
                    let (write, progress) = (self.write.clone(), Arc::clone(&self.progress));
                    slot.insert(ReplicaStream::open(connect(backend)?, write, progress))
                }
            };
            stream.send(tablet, &batch, bytes);
        }
        let call = |backend: &BackendId| &*self.streams[backend].call;
        loop {
            for backend in replica_set.all() {
                if call(&backend).is_overflowing() && self.can_spare(backend) {
                    call(&backend).abandon();
                }
            }
            let is_keeping_up = |backend: &BackendId| call(backend).is_keeping_up();
            let is_overflowing = |backend| call(&backend).is_overflowing();
            if is_majority(&replica_set.present, is_keeping_up)
                && !replica_set.all().any(is_overflowing)
            {
                return Ok(());
            }
            check_majority_is_left(tablet, replica_set.present.iter().map(call))?;
            self.progress.notified().await;
        }
    }

    /// Ends the streams, and returns once each tablet's fragment is durable on a majority of its
    /// replicas. Slower backends finish in the background.
    pub async fn seal(self) -> Result<StagedWriteGuard> {
        let streams = self.streams.into_iter();
        let staged = StagedWriteGuard {
            id: self.write.id,
            calls: streams.map(|(id, stream)| (id, stream.seal())).collect(),
            may_be_committed: false,
        };
        let call = |backend: &BackendId| &*staged.calls[backend];
        let is_durable =
            |backends: &[_]| is_majority(backends, |backend| call(backend).is_durable());
        for (replica_set, tablet) in &self.replica_sets {
            while !is_durable(&replica_set.present) {
                check_majority_is_left(*tablet, replica_set.present.iter().map(call))?;
                self.progress.notified().await;
            }
        }
        let next_sets: BTreeSet<_> = self.replica_sets.keys().map(|set| &set.next).collect();
        let wait_for_next_sets = async {
            for next in next_sets {
                let is_possible = || is_majority(next, |id| call(id).failure().is_none());
                while is_possible() && !is_durable(next) {
                    self.progress.notified().await;
                }
            }
        };
        // A slow joining replica must not stop writes. At worst, the move finishes first and this
        // write's commit is refused.
        let _ = timeout(MOVE_WAIT_MAX, wait_for_next_sets).await;
        staged.calls.values().for_each(StageCall::finish_late);
        Ok(staged)
    }

    /// Whether every tablet so far has a majority without this backend, now and after its move.
    fn can_spare(&self, spared: BackendId) -> bool {
        let is_left = |id: &BackendId| *id != spared && self.streams[id].call.failure().is_none();
        let mut sets = self.replica_sets.keys();
        sets.all(|replica_set| {
            is_majority(&replica_set.present, is_left)
                && (!replica_set.next.contains(&spared) || is_majority(&replica_set.next, is_left))
        })
    }
}

fn is_majority(backends: &[BackendId], test: impl Fn(&BackendId) -> bool) -> bool {
    backends.iter().filter(|backend| test(backend)).count() * 2 > backends.len()
}

fn check_majority_is_left<'a>(
    tablet: TabletId,
    calls: impl ExactSizeIterator<Item = &'a StageCall>,
) -> Result<()> {
    let replicas = calls.len();
    let failures = calls.filter_map(|call| Some((call.link(), call.failure()?)));
    let failures: Vec<_> = failures.collect();
    match &failures[..] {
        _ if failures.len() * 2 < replicas => Ok(()),
        [(_, only)] if replicas == 1 => Err((*only).clone()),
        _ => bail!(
            Unavailable,
            "Nothing was written, because tablet {tablet} needs {} of its {replicas} replicas: {}",
            replicas / 2 + 1,
            failover::describe_failures(failures.into_iter())
        ),
    }
}

/// A write that is durable on a majority of each of its tablets' replicas, and so can be committed.
pub struct DurableWrite {
    pub staged: StagedWriteGuard,
    pub deadline: Tso,
    /// Each tablet that was written, with the replicas that were sent its fragment.
    pub fragments: BTreeMap<TabletId, Vec<Replica>>,
    pub last_lsn: i64,
}

/// Owns a write that is staged on backends. Dropping it aborts the write, unless the write may have
/// been committed.
pub struct StagedWriteGuard {
    id: WriteId,
    calls: BTreeMap<BackendId, Arc<StageCall>>,
    may_be_committed: bool,
}

impl StagedWriteGuard {
    /// Takes over a write that another node has staged on these backends.
    pub fn adopt(id: WriteId, backends: Vec<Arc<dyn Backend>>) -> Self {
        let call = |backend: Arc<dyn Backend>| (backend.link().id(), StageCall::finished(backend));
        Self {
            id,
            calls: backends.into_iter().map(call).collect(),
            may_be_committed: false,
        }
    }

    pub fn id(&self) -> WriteId {
        self.id
    }

    /// Whether a backend has made durable all that it was sent. A slow backend may still do so
    /// later.
    pub fn is_durable_on(&self, backend: BackendId) -> bool {
        self.calls
            .get(&backend)
            .is_some_and(|call| call.is_durable())
    }

    /// Must be set before a commit is proposed, and stay set until that commit is known to have
    /// failed. Aborting a committed write would lose its rows.
    pub fn set_may_be_committed(&mut self, may_be_committed: bool) {
        self.may_be_committed = may_be_committed;
    }
}

impl Drop for StagedWriteGuard {
    fn drop(&mut self) {
        // Aborts are best effort: a backend that gets none drops the write at its deadline.
        let (false, Ok(runtime)) = (self.may_be_committed, tokio::runtime::Handle::try_current())
        else {
            return;
        };
        for call in std::mem::take(&mut self.calls).into_values() {
            runtime.spawn(call.abort(self.id));
        }
    }
}

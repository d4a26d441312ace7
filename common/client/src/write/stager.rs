//! Sending one write's rows to every replica of its tablets, at the pace of a majority.
//!
//! A backend that fails or falls far behind is left out of the write. The write fails only when a
//! tablet has no majority left; a backend that is merely silent is then waited for until the
//! transport gives it up.

use std::collections::BTreeSet;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_api::backend::{Backend, Write};
use freshet_api::frontend::Homes;
use freshet_env::memory::{batch_bytes, overhead_bytes};
use freshet_types::{BackendId, Result, TabletId, WriteId, bail};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::replica_stream::{Call, Lane};
use crate::failover;

/// How long a write that is safe waits to be safe after a move too.
const MOVE_PATIENCE: Duration = Duration::from_secs(5);

/// A write that is being staged. Dropping it ends each backend's stream without a seal, so that
/// nothing is kept.
pub struct Stager {
    write: Write,
    lanes: BTreeMap<BackendId, Lane>,
    /// Each set of homes written, with one of its tablets.
    homes: BTreeMap<Homes, TabletId>,
    progress: Arc<Notify>,
}

impl Stager {
    pub fn new(write: Write) -> Self {
        Self {
            write,
            lanes: BTreeMap::new(),
            homes: BTreeMap::new(),
            progress: Arc::default(),
        }
    }

    pub fn write(&self) -> &Write {
        &self.write
    }

    /// Sends rows to a tablet's homes, which must be the same each time. `connect` is called the
    /// first time that a backend is named. After an error the stager can only be dropped.
    pub async fn send(
        &mut self,
        tablet: TabletId,
        homes: &Homes,
        connect: impl Fn(BackendId) -> Result<Arc<dyn Backend>>,
        batch: RecordBatch,
    ) -> Result<()> {
        if !self.homes.contains_key(homes) {
            self.homes.insert(homes.clone(), tablet);
        }
        let bytes = batch_bytes(&batch) + overhead_bytes(&batch);
        for backend in homes.all() {
            let lane = match self.lanes.entry(backend) {
                Entry::Occupied(lane) => lane.into_mut(),
                Entry::Vacant(slot) => {
                    let (write, progress) = (self.write.clone(), Arc::clone(&self.progress));
                    slot.insert(Lane::open(connect(backend)?, write, progress))
                }
            };
            lane.send(tablet, &batch, bytes);
        }
        let call = |backend: &BackendId| &*self.lanes[backend].call;
        loop {
            for backend in homes.all() {
                if call(&backend).is_overflowing() && self.can_spare(backend) {
                    call(&backend).abandon();
                }
            }
            if is_majority(&homes.present, |backend| call(backend).is_keeping_up())
                && !homes.all().any(|backend| call(&backend).is_overflowing())
            {
                return Ok(());
            }
            check_majority_is_left(tablet, homes.present.iter().map(call))?;
            self.progress.notified().await;
        }
    }

    /// Returns once a majority of each tablet's replicas has made its share durable.
    pub async fn seal(self) -> Result<Staged> {
        let lanes = self.lanes.into_iter();
        let staged = Staged {
            id: self.write.id,
            calls: lanes.map(|(id, lane)| (id, lane.seal())).collect(),
            may_be_committed: false,
        };
        let call = |backend: &BackendId| &*staged.calls[backend];
        let is_held = |backends: &[_]| is_majority(backends, |backend| call(backend).is_held());
        for (homes, tablet) in &self.homes {
            while !is_held(&homes.present) {
                check_majority_is_left(*tablet, homes.present.iter().map(call))?;
                self.progress.notified().await;
            }
        }
        let moves: BTreeSet<_> = self.homes.keys().map(|homes| &homes.next).collect();
        let settle = async {
            for next in moves {
                let is_possible = || is_majority(next, |id| call(id).failure().is_none());
                while is_possible() && !is_held(next) {
                    self.progress.notified().await;
                }
            }
        };
        // A slow replica must not stop writes. At worst, this one is refused after the move.
        let _ = timeout(MOVE_PATIENCE, settle).await;
        staged.calls.values().for_each(Call::finish_late);
        Ok(staged)
    }

    /// Whether every tablet so far has a majority without this backend, now and after its move.
    fn can_spare(&self, spared: BackendId) -> bool {
        let is_left = |id: &BackendId| *id != spared && self.lanes[id].call.failure().is_none();
        let mut homes = self.homes.keys();
        homes.all(|homes| {
            is_majority(&homes.present, is_left)
                && (!homes.next.contains(&spared) || is_majority(&homes.next, is_left))
        })
    }
}

fn is_majority(backends: &[BackendId], test: impl Fn(&BackendId) -> bool) -> bool {
    backends.iter().filter(|backend| test(backend)).count() * 2 > backends.len()
}

fn check_majority_is_left<'a>(
    tablet: TabletId,
    calls: impl ExactSizeIterator<Item = &'a Call>,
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
            failover::describe(failures.into_iter())
        ),
    }
}

/// A write that backends hold durably. Dropping it aborts the write, unless it may be committed.
pub struct Staged {
    id: WriteId,
    calls: BTreeMap<BackendId, Arc<Call>>,
    may_be_committed: bool,
}

impl Staged {
    /// Takes over a write that another node has staged on these backends.
    pub fn adopt(id: WriteId, backends: Vec<Arc<dyn Backend>>) -> Self {
        let call = |backend: Arc<dyn Backend>| (backend.link().id(), Call::finished(backend));
        Self {
            id,
            calls: backends.into_iter().map(call).collect(),
            may_be_committed: false,
        }
    }

    pub fn id(&self) -> WriteId {
        self.id
    }

    /// Whether a backend has made all that it was sent durable. Late ones may yet do so.
    pub fn is_held_by(&self, backend: BackendId) -> bool {
        self.calls.get(&backend).is_some_and(|call| call.is_held())
    }

    /// Must be true from before a commit is proposed until that commit is known to have failed:
    /// aborting a committed write would lose its rows.
    pub fn set_may_be_committed(&mut self, may_be_committed: bool) {
        self.may_be_committed = may_be_committed;
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // A write that no abort reaches is dropped by its backend at its deadline.
        let (false, Ok(runtime)) = (self.may_be_committed, tokio::runtime::Handle::try_current())
        else {
            return;
        };
        for call in std::mem::take(&mut self.calls).into_values() {
            runtime.spawn(call.abort(self.id));
        }
    }
}

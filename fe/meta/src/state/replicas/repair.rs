//! Plans the next steps of repair and balancing.
//!
//! The plan is a pure function of the state and of the backends' replica reports. Nothing is
//! remembered between rounds, so a new leader carries on where the old one stopped.

use std::collections::{BTreeMap, HashMap};

use freshet_api::backend::{ReplicaHealth, ReplicaReport};
use freshet_env::settings::Settings;
use freshet_types::partition::Replica;
use freshet_types::{BackendId, TableId, TabletId, Tso};

use super::reports::ReplicaReports;
use super::steps::RepairStep;
use crate::state::MetaState;
use crate::state::catalog::{LeavingReplica, ReplicaMove, TabletEntry};

/// How many replicas may be joining on one backend at once, whatever their size.
const JOINING_MAX: usize = 16;
/// More replicas may join while those that are joining are no larger than this on average.
const SMALL_TABLET_BYTES: u64 = 4 << 20;
/// How many small replicas may begin to join one backend in one round.
const SMALL_BEGUN_MAX: usize = 256;
/// How many small replicas may be joining on one backend at once.
const SMALL_JOINING_MAX: usize = 768;
/// Bounds the size of a Raft entry.
const TABLET_STEPS_MAX: usize = 1024;
/// Two backends count as balanced if their replica counts differ by at most one, or by at most the
/// larger count divided by this.
const IMBALANCE_DIVISOR: usize = 20;
/// A live backend is expected to report a commit as durable within this many checkpoint intervals.
const CHECKPOINTS_OF_GRACE: u32 = 4;
/// A backend gets no such grace once the inline rows that it has missed are this large.
const MISSED_INLINE_BYTES_MAX: usize = 128 << 20;

impl MetaState {
    /// The tablets whose replicas [`Self::plan_repairs`] needs reports on.
    pub fn moving_tablets(&self) -> impl Iterator<Item = (TabletId, &TabletEntry)> {
        let tablets = self.tablets();
        tablets.filter(|(_, tablet)| tablet.moving.is_some() || !tablet.leaving.is_empty())
    }

    /// Counts the tablets that have fewer healthy replicas on live backends than their tables ask
    /// for.
    pub fn under_replicated(&self, reports: &ReplicaReports) -> usize {
        let short = self.tablets().filter(|(id, tablet)| {
            let healthy = tablet
                .replicas
                .iter()
                .filter(|r| reports.is_healthy(*id, **r));
            healthy.count() < self.replicas_wanted(tablet)
        });
        short.count()
    }

    /// Plans one round of repair.
    pub fn plan_repairs(&self, reports: &ReplicaReports, settings: &Settings) -> Vec<RepairStep> {
        let mut planner = RepairPlanner::new(self, reports, settings);
        let open = planner
            .loads
            .values()
            .filter(|load| load.accepts_replicas)
            .count();
        let mut steps = self.plan_replication(open);
        steps.truncate(TABLET_STEPS_MAX);
        planner.has_urgent_work = !steps.is_empty();
        let repairs = self.tablets().filter_map(|(id, t)| planner.repair(id, t));
        steps.extend(repairs.take(TABLET_STEPS_MAX));
        // Balancing waits, because the copies that protect data come first.
        if !planner.has_urgent_work {
            steps.extend(planner.balance());
        }
        steps.extend(planner.backend_steps());
        steps
    }
}

struct RepairPlanner<'a> {
    state: &'a MetaState,
    reports: &'a ReplicaReports,
    settings: &'a Settings,
    /// Each backend's load as it will be once every planned or begun move is over.
    loads: BTreeMap<BackendId, BackendLoad>,
    /// Whether some tablet needs a new replica, or some table a different number of them.
    has_urgent_work: bool,
}

#[derive(Default)]
struct BackendLoad {
    replicas: usize,
    by_table: HashMap<TableId, usize>,
    joining: usize,
    /// How many replicas may be joining after this round.
    joining_max: usize,
    /// Whether the backend has been dead for too long, or a new backend has its address.
    is_lost: bool,
    is_draining: bool,
    /// Whether the backend has reported, has free disk space and is not being drained.
    accepts_replicas: bool,
}

impl BackendLoad {
    fn of(&self, table: TableId) -> usize {
        self.by_table.get(&table).copied().unwrap_or(0)
    }

    fn add(&mut self, table: TableId) {
        self.replicas += 1;
        *self.by_table.entry(table).or_default() += 1;
    }

    fn remove(&mut self, table: TableId) {
        self.replicas -= 1;
        *self.by_table.entry(table).or_default() -= 1;
    }

    /// Sets `joining_max`. Only the sizes of moving tablets are known, so the limit starts low, and
    /// rises from round to round for as long as the joining tablets turn out to be small.
    fn limit_joining(&mut self, joining_bytes: u64) {
        self.joining_max = JOINING_MAX;
        if joining_bytes <= self.joining as u64 * SMALL_TABLET_BYTES {
            let begun_max = SMALL_BEGUN_MAX.min(JOINING_MAX + 2 * self.joining);
            self.joining_max = SMALL_JOINING_MAX.min(self.joining + begun_max);
        }
    }

    fn can_start_copy(&self) -> bool {
        self.joining < self.joining_max
    }

    fn exceeds(&self, other: &Self) -> bool {
        self.replicas > other.replicas + (self.replicas / IMBALANCE_DIVISOR).max(1)
    }
}

impl<'a> RepairPlanner<'a> {
    fn new(state: &'a MetaState, reports: &'a ReplicaReports, settings: &'a Settings) -> Self {
        let mut loads = BTreeMap::new();
        for (id, entry) in state.backends() {
            let (report, is_draining) = (reports.by_backend.get(&id), entry.draining.is_some());
            let is_dead = reports.silent_for.get(&id) >= Some(&settings.backend_dead);
            let load = BackendLoad {
                is_lost: is_dead || is_displaced(state, reports, id),
                accepts_replicas: report.is_some_and(|report| !report.is_full) && !is_draining,
                is_draining,
                ..BackendLoad::default()
            };
            loads.insert(id, load);
        }
        let mut planner = Self {
            state,
            reports,
            settings,
            loads,
            has_urgent_work: false,
        };
        let mut joining_bytes = BTreeMap::<_, u64>::new();
        for (id, tablet) in state.tablets() {
            for replica in tablet.next_replicas() {
                planner.load_mut(replica.backend).add(tablet.table);
            }
            if let Some(joining) = tablet.joining() {
                planner.load_mut(joining.backend).joining += 1;
                let peers = tablet
                    .replicas
                    .iter()
                    .filter_map(|r| reports.report(id, *r));
                // A tablet that no peer has reported on may be large.
                let unknown = 2 * SMALL_TABLET_BYTES * u64::from(tablet.version != Tso::ZERO);
                let bytes = peers.map(|report| report.bytes).max();
                *joining_bytes.entry(joining.backend).or_default() += bytes.unwrap_or(unknown);
            }
        }
        for (id, load) in &mut planner.loads {
            load.limit_joining(joining_bytes.get(id).copied().unwrap_or(0));
        }
        planner
    }

    fn load_mut(&mut self, backend: BackendId) -> &mut BackendLoad {
        let load = self.loads.get_mut(&backend);
        load.expect("a backend with replicas is in the cluster")
    }

    /// The next step for one tablet, leaving balance aside.
    fn repair(&mut self, id: TabletId, tablet: &TabletEntry) -> Option<RepairStep> {
        let mut leaving = tablet.leaving.iter();
        if let Some(done) = leaving.find(|leaving| self.may_erase(id, tablet, leaving)) {
            return Some(RepairStep::Erase(id, done.replica));
        }
        if let Some(moving) = &tablet.moving {
            return self.continue_move(id, tablet, moving);
        }
        let replicas = tablet.replicas.iter().copied();
        let worst = replicas.max_by_key(|replica| {
            let (load, is_healthy) = (
                &self.loads[&replica.backend],
                self.reports.is_healthy(id, *replica),
            );
            (load.is_lost, load.is_draining, !is_healthy, load.replicas)
        })?;
        let (count, wanted) = (tablet.replicas.len(), self.state.replicas_wanted(tablet));
        if count > wanted {
            let others = tablet.receiving_replicas().filter(|other| *other != worst);
            let is_safe = self.is_healthy_majority(id, others);
            return is_safe.then(|| self.begin(id, tablet, None, Some(worst)));
        }
        let load = &self.loads[&worst.backend];
        let replaces = (load.is_lost || load.is_draining).then_some(worst);
        if (replaces.is_none() && count == wanted) || !self.has_source(id, tablet) {
            return None;
        }
        let candidates = self.loads.iter();
        let candidates =
            candidates.filter(|(backend, load)| load.accepts_replicas && !tablet.is_on(**backend));
        let (to, load) =
            candidates.min_by_key(|(_, load)| (load.replicas, load.of(tablet.table)))?;
        self.has_urgent_work = true;
        let to = load.can_start_copy().then_some(*to)?;
        Some(self.begin(id, tablet, Some(to), replaces))
    }

    /// Whether a new replica would have a peer to copy, or needs none.
    fn has_source(&self, id: TabletId, tablet: &TabletEntry) -> bool {
        let leaving = tablet.leaving.iter().map(|leaving| &leaving.replica);
        let mut sources = tablet.replicas.iter().chain(leaving);
        let is_readable = |replica: &Replica| {
            !self.reports.silent_for.contains_key(&replica.backend)
                && !matches!(
                    self.reports.health(id, *replica),
                    Some(ReplicaHealth::Damaged(_))
                )
        };
        tablet.version == Tso::ZERO || sources.any(is_readable)
    }

    /// Decides whether a move is cancelled, switched or left to go on. Writes that began before the
    /// move know nothing of it, so the switch waits for them, unless the old replica is lost.
    fn continue_move(
        &self,
        id: TabletId,
        tablet: &TabletEntry,
        moving: &ReplicaMove,
    ) -> Option<RepairStep> {
        let cancel = RepairStep::Cancel(id, moving.since);
        match moving.adds {
            Some(joining) if !self.may_keep_copying(joining.backend) => return Some(cancel),
            Some(joining) if !self.is_copied(id, joining, moving) => {
                return (!self.has_source(id, tablet)).then_some(cancel);
            }
            None if !self.is_healthy_majority(id, tablet.next_replicas()) => return Some(cancel),
            _ => {}
        }
        let is_lost = |old: Replica| self.loads[&old.backend].is_lost;
        let is_due =
            moving.removes.is_some_and(is_lost) || moving.since <= self.reports.oldest_snapshot;
        (is_due && self.state.may_switch(id, tablet))
            .then_some(RepairStep::Switch(id, moving.since))
    }

    /// Whether a backend may continue the copies that it has begun. One that is merely too busy to
    /// report may.
    fn may_keep_copying(&self, backend: BackendId) -> bool {
        let is_full = self
            .reports
            .by_backend
            .get(&backend)
            .is_some_and(|f| f.is_full);
        !(is_full
            || self.loads[&backend].is_draining
            || self.reports.silent_for.contains_key(&backend))
    }

    fn is_copied(&self, id: TabletId, joining: Replica, moving: &ReplicaMove) -> bool {
        // The backend may still hold the files of an earlier replica, which are about to be erased.
        // So the copy counts only once its manifest has seen this move's feed entry.
        let is_claimed = |report: &ReplicaReport| report.saved_assigned_at >= moving.since;
        self.reports.has_saved(id, joining, moving.version)
            && (moving.version == Tso::ZERO
                || self.reports.report(id, joining).is_some_and(is_claimed))
    }

    fn is_healthy_majority(&self, id: TabletId, replicas: impl Iterator<Item = Replica>) -> bool {
        let (healthy, others): (Vec<_>, Vec<_>) =
            replicas.partition(|r| self.reports.is_healthy(id, *r));
        healthy.len() > others.len()
    }

    fn may_erase(&self, id: TabletId, tablet: &TabletEntry, leaving: &LeavingReplica) -> bool {
        let has_saved = |replica: &&Replica| self.reports.has_saved(id, **replica, leaving.version);
        let may_be_read = !self.loads[&leaving.replica.backend].is_lost
            && self.reports.oldest_snapshot < leaving.since;
        !may_be_read && tablet.replicas.iter().filter(has_saved).count() * 2 > tablet.replicas.len()
    }

    /// Moves replicas to the emptiest backends, starting with the tables of which those backends
    /// have the fewest replicas.
    fn balance(&mut self) -> Vec<RepairStep> {
        let mut steps = BTreeMap::new();
        for table_gap_min in [2, 0] {
            for (id, tablet) in self.state.tablets() {
                if !self.is_uneven() || steps.len() == TABLET_STEPS_MAX {
                    break;
                }
                if !steps.contains_key(&id)
                    && let Some((from, to)) = self.balancing_move(id, tablet, table_gap_min)
                {
                    steps.insert(id, self.begin(id, tablet, Some(to), Some(from)));
                }
            }
        }
        steps.into_values().collect()
    }

    fn is_uneven(&self) -> bool {
        let loads = || self.loads.values().filter(|load| load.accepts_replicas);
        let fullest = loads().max_by_key(|load| load.replicas);
        let mut free = loads().filter(|load| load.can_start_copy());
        fullest.is_some_and(|fullest| free.any(|load| fullest.exceeds(load)))
    }

    fn balancing_move(
        &self,
        id: TabletId,
        tablet: &TabletEntry,
        table_gap_min: usize,
    ) -> Option<(Replica, BackendId)> {
        let is_stable = tablet.all_replicas().count() == self.state.replicas_wanted(tablet)
            && tablet.moving.is_none()
            && tablet.leaving.is_empty()
            && tablet
                .replicas
                .iter()
                .all(|r| self.reports.is_healthy(id, *r));
        let from = tablet.replicas.iter().filter(|_| is_stable);
        let from = from.max_by_key(|replica| self.loads[&replica.backend].replicas)?;
        let fuller = &self.loads[&from.backend];
        let candidates = self.loads.iter().filter(|(backend, load)| {
            load.accepts_replicas
                && load.can_start_copy()
                && fuller.exceeds(load)
                && fuller
                    .of(tablet.table)
                    .saturating_sub(load.of(tablet.table))
                    >= table_gap_min
                && !tablet.is_on(**backend)
        });
        let (to, _) = candidates.min_by_key(|(_, load)| load.replicas)?;
        Some((*from, *to))
    }

    fn begin(
        &mut self,
        id: TabletId,
        tablet: &TabletEntry,
        to: Option<BackendId>,
        removes: Option<Replica>,
    ) -> RepairStep {
        if let Some(load) = to.map(|to| self.load_mut(to)) {
            load.add(tablet.table);
            load.joining += 1;
        }
        if let Some(removed) = removes {
            self.load_mut(removed.backend).remove(tablet.table);
        }
        RepairStep::Begin {
            tablet: id,
            to,
            removes,
        }
    }

    /// Removes the backends that are drained or displaced, and condenses the feeds that are too
    /// long.
    fn backend_steps(&self) -> Vec<RepairStep> {
        let (state, reports) = (self.state, self.reports);
        let step = |(backend, count)| {
            // A statement that began before the decommission may yet create tablets on the backend.
            let draining = state.backend(backend)?.draining;
            let is_drained = draining.is_some_and(|since| since <= reports.oldest_snapshot);
            if count == 0 && (is_drained || is_displaced(state, reports, backend)) {
                return Some(RepairStep::Remove(backend));
            }
            let mut through = state.last_tso();
            if state.missed_inline_bytes(backend) > MISSED_INLINE_BYTES_MAX {
                return Some(RepairStep::CondenseFeed { backend, through });
            }
            if !reports.silent_for.contains_key(&backend) {
                let grace = self.settings.checkpoint_interval * CHECKPOINTS_OF_GRACE;
                through = Tso(through.0 - Tso::ZERO.plus(grace).0).max(Tso::ZERO);
            }
            let limit = self.settings.feed_commits_max;
            let is_too_long = state.missed_in_feed(backend, through, limit + 1) > limit;
            is_too_long.then_some(RepairStep::CondenseFeed { backend, through })
        };
        let counts = state.replica_counts().into_iter();
        counts.filter_map(step).collect()
    }
}

/// Whether a backend is silent while another answers at its address.
fn is_displaced(state: &MetaState, reports: &ReplicaReports, id: BackendId) -> bool {
    let address = state.backend(id).map(|entry| entry.address.rpc());
    let is_answering = |other| reports.by_backend.contains_key(&other);
    reports.silent_for.contains_key(&id)
        && address.is_some_and(|address| state.backends_at(&address).any(is_answering))
}

//! Restores a backup: stages its metadata in Raft, and forwards its tablets to backends.
//!
//! A whole backup needs an empty cluster. One database or table can be restored into any cluster.
//!
//! The restoring frontend holds a snapshot from before the restore began. Once no frontend holds
//! such a snapshot, the leader knows that the restoring frontend has gone, and aborts the restore.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use freshet_meta::{BackupItem, CommandOutcome, MetaCommand, MetaState, RestoreStep, Table};
use freshet_proto::admin::{LoweredReplication, RestoreSelection, Restored};
use freshet_types::partition::Replica;
use freshet_types::{
    BackendId, ClusterVersion, DatabaseId, Error, ReplicaId, Result, TableId, TabletId, Tso, bail,
    error,
};
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::format::{BackupPiece, ITEMS_PER_PIECE, PIECE_FORMAT};
use super::selection::{RenameDatabase, SelectedItems, select};
use crate::ClusterManager;
use crate::placement::choose_replica_set;

/// Several installs run at once, so that backends can sync earlier tablets while the next is sent.
const PARALLEL_INSTALLS_MAX: usize = 4;
const CHUNKS_AHEAD_MAX: usize = 2;
/// How long to wait for a heartbeat from a backend that seems dead, since it may have just started.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a restore waits for this cluster's clock to reach the backup's.
const CLOCK_WAIT_MAX: Duration = Duration::from_secs(30);

type EncodedPieces = BoxStream<'static, Result<Bytes>>;

impl ClusterManager {
    /// Restores a backup, or a selection of it. After any error except an unknown outcome, nothing
    /// has been restored.
    pub async fn restore(
        &self,
        mut pieces: EncodedPieces,
        selection: Option<RestoreSelection>,
        rename_database: RenameDatabase,
    ) -> Result<Restored> {
        let BackupPiece::Head {
            tso,
            cluster_version,
            ..
        } = next(&mut pieces).await?
        else {
            return Err(out_of_order());
        };
        let (items, after_items) = read_items(&mut pieces).await?;
        let lease = self.snapshot().await?;
        let state = &lease.state;
        state.require_version(cluster_version, "This backup")?;
        let mut selected = match &selection {
            Some(selection) => {
                state.require_version(ClusterVersion::V2, "Restoring one database or table")?;
                select(&items, selection, state, rename_database)?
            }
            None => SelectedItems {
                items,
                ..SelectedItems::default()
            },
        };
        let new_ids = self.renumber(&mut selected).await?;
        if let Some(selection) = &selection {
            state.check_names_free(&selected.items)?;
            if !selection.advance_clock {
                self.wait_for_clock(state, tso).await?;
            }
        }
        let is_partial = selection.is_some();
        let begin = MetaCommand::BeginRestore {
            after: tso,
            is_partial,
        };
        let since = match self.meta.propose(begin).await? {
            CommandOutcome::Applied(since) => since,
            other => bail!(
                Internal,
                "beginning a restore had the unexpected outcome {other:?}"
            ),
        };
        tracing::info!("restoring a backup as of TSO {tso}");
        let restored = async {
            let mut restore = RunningRestore::new(self, since, is_partial, new_ids).await?;
            for items in selected.items.chunks(ITEMS_PER_PIECE) {
                restore.stage(items.to_vec()).await?;
            }
            restore.install_tablets(after_items, pieces).await?;
            let finish = MetaCommand::Restore(since, RestoreStep::Finish);
            self.meta.propose(finish).await?;
            tracing::info!("restored the backup");
            let state_tables = selected.items.iter().map(|item| match item {
                BackupItem::MaterializedView(view, _) => view.state_tables().len(),
                _ => 0,
            });
            Ok(Restored {
                tso: tso.0,
                tables: (restore.copies.len() - state_tables.sum::<usize>()) as u64,
                lowered_replication: restore.lowered,
                notes: selected.notes,
            })
        };
        let restored = restored.await;
        if let Err(cause) = &restored {
            self.abort_restore(since, cause).await;
        }
        drop(lease);
        restored
    }

    /// Gives the items new ids, in the order of their old ones, and returns the map from old to
    /// new. This cluster may have used the old ids, for the originals or for objects whose files
    /// still exist.
    async fn renumber(&self, selected: &mut SelectedItems) -> Result<BTreeMap<u64, u64>> {
        let mut old_ids = BTreeSet::new();
        for item in &mut selected.items {
            item.visit_ids(&mut |id| _ = old_ids.insert(*id));
        }
        let reserved = self.reserve_ids(old_ids.len()).await?;
        let mut new_ids: BTreeMap<_, _> = old_ids.into_iter().zip(reserved).collect();
        new_ids.extend(&selected.existing_ids);
        for item in &mut selected.items {
            item.visit_ids(&mut |id| *id = new_ids[id]);
        }
        Ok(new_ids)
    }

    /// Waits for this cluster's clock to reach the backup's TSO, because new commits must come
    /// after the restored ones. Making the TSO jump would time out open writes, and misdate the
    /// history of every table until the clock caught up.
    async fn wait_for_clock(&self, state: &MetaState, backup: Tso) -> Result<()> {
        let now = self.meta.now().max(state.last_tso());
        let ahead_ms = u64::try_from(backup.unix_ms() - now.unix_ms()).unwrap_or(0);
        let ahead = Duration::from_millis(ahead_ms);
        if ahead <= CLOCK_WAIT_MAX {
            tokio::time::sleep(ahead).await;
        } else if state.tables().next().is_some() {
            bail!(
                Invalid,
                "The backup is {} seconds ahead of this cluster's clock. Wait or set the clock \
                 right, or give --advance-clock, which can time out open writes and misdates \
                 every table's commits until the clock has caught up",
                ahead.as_secs()
            );
        }
        Ok(())
    }

    pub(crate) async fn keep_watching_restores(&self) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let restoring = self.meta.latest().running_restore();
            if let Some(since) = restoring
                && self.meta.is_leader()
                && since <= self.meta.oldest_snapshot()
            {
                let cause = error!(Unavailable, "no frontend is working on it");
                self.abort_restore(since, &cause).await;
            }
        }
    }

    /// Aborts a restore. If that fails, the leader tries again in `keep_watching_restores`.
    async fn abort_restore(&self, since: Tso, cause: &Error) {
        tracing::warn!("aborting a restore: {cause}");
        let give_up = MetaCommand::Restore(since, RestoreStep::GiveUp);
        if let Err(cause) = self.meta.propose(give_up).await {
            tracing::warn!("the restore could not be aborted: {cause}");
        }
    }
}

struct RunningRestore<'a> {
    cluster: &'a ClusterManager,
    since: Tso,
    version: ClusterVersion,
    is_partial: bool,
    /// Maps ids in the backup to ids in this cluster. Objects that are not restored have no entry.
    new_ids: BTreeMap<u64, u64>,
    /// The live backends that accept new replicas, and the addresses of the dead backends that
    /// would accept them if they were up.
    backends: Vec<BackendId>,
    dead: Vec<String>,
    databases: HashMap<DatabaseId, String>,
    /// How many replicas each table's tablets get.
    copies: HashMap<TableId, usize>,
    lowered: Vec<LoweredReplication>,
    placed: usize,
    /// The tablets whose transfers have not begun yet.
    awaited: HashMap<TabletId, Arc<[Replica]>>,
    /// The installs in progress, oldest first. The last one is for the tablet that is being sent.
    running_installs: VecDeque<TabletInstall>,
}

/// One tablet on its way to all its replicas. Dropping it cancels the calls.
struct TabletInstall {
    tablet: TabletId,
    replicas: Arc<[Replica]>,
    senders: Vec<mpsc::Sender<Result<Bytes>>>,
    installed: AbortOnDropHandle<Result<()>>,
}

impl<'a> RunningRestore<'a> {
    async fn new(
        cluster: &'a ClusterManager,
        since: Tso,
        is_partial: bool,
        new_ids: BTreeMap<u64, u64>,
    ) -> Result<Self> {
        let state = cluster.snapshot().await?.state;
        let is_alive = |id: &BackendId| cluster.backends.is_alive(*id);
        if !state.staying_backends().all(|id| is_alive(&id)) {
            tokio::time::sleep(HEARTBEAT_WAIT).await;
        }
        let (backends, dead): (Vec<_>, Vec<_>) = state.staying_backends().partition(is_alive);
        let dead = dead.iter().filter_map(|id| state.backend(*id));
        Ok(Self {
            cluster,
            since,
            version: state.cluster_version(),
            is_partial,
            new_ids,
            backends,
            dead: dead.map(|entry| entry.address.rpc()).collect(),
            databases: (state.databases().map(|(name, id)| (id, name.to_owned()))).collect(),
            copies: HashMap::new(),
            lowered: Vec::new(),
            placed: 0,
            awaited: HashMap::new(),
            running_installs: VecDeque::new(),
        })
    }

    /// Forwards the backup's tablets to backends. It stops reading after the last selected tablet.
    async fn install_tablets(
        &mut self,
        mut piece: BackupPiece,
        mut pieces: EncodedPieces,
    ) -> Result<()> {
        let mut is_wanted = true;
        loop {
            match piece {
                BackupPiece::Head { .. } | BackupPiece::Items(_) => return Err(out_of_order()),
                BackupPiece::Tablet(id) => {
                    let new_id = self.new_ids.get(&id.0).copied();
                    is_wanted = new_id.is_some();
                    match new_id {
                        Some(id) => self.begin_tablet(TabletId(id)).await?,
                        None if !self.is_partial => return Err(out_of_order()),
                        None if self.awaited.is_empty() => break,
                        None => self.wait_for_installs(PARALLEL_INSTALLS_MAX).await?,
                    }
                }
                BackupPiece::Chunk(chunk) if is_wanted => self.forward_chunk(chunk).await?,
                BackupPiece::Chunk(_) => {}
                BackupPiece::End if self.awaited.is_empty() => break,
                BackupPiece::End => bail!(Damaged, "the backup is incomplete: it lacks a tablet"),
            }
            piece = next(&mut pieces).await?;
        }
        self.wait_for_installs(0).await
    }

    async fn stage(&mut self, mut items: Vec<BackupItem>) -> Result<()> {
        let tablets = items
            .iter()
            .filter(|item| matches!(item, BackupItem::Tablet(..)));
        let mut ids = match tablets.count() * self.backends.len() {
            0 => 0..0,
            count => self.cluster.reserve_ids(count).await?,
        };
        for item in &mut items {
            match item {
                BackupItem::Database(name, id) => _ = self.databases.insert(*id, name.clone()),
                BackupItem::Table(table) => self.fit_replication(Arc::make_mut(table))?,
                BackupItem::Tablet(id, tablet) => {
                    let copies = *self.copies.get(&tablet.table).ok_or_else(out_of_order)?;
                    let replica_set =
                        choose_replica_set(&self.backends, &[], copies, self.placed).into_iter();
                    let replicas = replica_set.zip(&mut ids).map(|(backend, id)| Replica {
                        id: ReplicaId(id),
                        backend,
                    });
                    tablet.replicas = replicas.collect();
                    self.placed += 1;
                    if tablet.version != Tso::ZERO {
                        self.awaited.insert(*id, tablet.replicas.clone());
                    }
                }
                _ => {}
            }
        }
        let stage = MetaCommand::Restore(self.since, RestoreStep::Stage(items.into()));
        self.cluster.meta.propose(stage).await.map(drop)
    }

    /// Lowers a table's replica count to the number of backends. With a higher count, the table
    /// could never get a new partition.
    fn fit_replication(&mut self, table: &mut Table) -> Result<()> {
        // A database in the recycle bin has no name.
        let database = self
            .databases
            .get(&table.database)
            .map_or("?", String::as_str);
        let (name, wanted) = (
            format!("{database}.{}", table.name),
            table.definition.replicas,
        );
        let copies = wanted.min(self.backends.len() + self.dead.len());
        if copies == 0 {
            bail!(Unavailable, "The cluster has no backend");
        }
        if copies > self.backends.len() {
            let dead = self.dead.join(", ");
            bail!(
                Unavailable,
                "Table '{name}' needs {copies} live backends (down: {dead})"
            );
        }
        self.copies.insert(table.id, copies);
        if copies < wanted {
            let definition = Arc::make_mut(&mut table.definition);
            if !definition.default_replicas && self.version >= ClusterVersion::V2 {
                definition.replicas_before_restore.get_or_insert(wanted);
            }
            definition.replicas = copies;
            if !table.is_recycled {
                self.lowered.push(LoweredReplication {
                    table: name,
                    from: wanted as u64,
                    to: copies as u64,
                });
            }
        }
        Ok(())
    }

    async fn begin_tablet(&mut self, tablet: TabletId) -> Result<()> {
        let replicas = match self
            .running_installs
            .pop_back_if(|last| last.tablet == tablet)
        {
            Some(cut_short) => cut_short.replicas,
            None => self.awaited.remove(&tablet).ok_or_else(out_of_order)?,
        };
        self.wait_for_installs(PARALLEL_INSTALLS_MAX - 1).await?;
        let (state, since) = (self.cluster.meta.latest(), self.since);
        state.check_restoring(since)?;
        let (mut senders, mut installs) = (Vec::new(), Vec::new());
        for replica in replicas.iter() {
            let backend = self.cluster.backends.connect(&state, replica.backend)?;
            let (sender, mut chunks) = mpsc::channel(CHUNKS_AHEAD_MAX);
            let transfer = stream::poll_fn(move |context| chunks.poll_recv(context)).boxed();
            senders.push(sender);
            installs.push(async move { backend.install(tablet, since, transfer).await });
        }
        let installed = tokio::spawn(async { try_join_all(installs).await.map(drop) });
        self.running_installs.push_back(TabletInstall {
            tablet,
            replicas,
            senders,
            installed: AbortOnDropHandle::new(installed),
        });
        Ok(())
    }

    async fn forward_chunk(&mut self, chunk: Bytes) -> Result<()> {
        let senders = &self
            .running_installs
            .back()
            .ok_or_else(out_of_order)?
            .senders;
        let sends = senders.iter().map(|sender| sender.send(Ok(chunk.clone())));
        if try_join_all(sends).await.is_err() {
            // A backend has failed, and its install call returns the reason.
            return self.wait_for_installs(0).await.and(Err(out_of_order()));
        }
        Ok(())
    }

    /// Ends the transfer that is being sent, and waits until at most `left` installs are running.
    async fn wait_for_installs(&mut self, left: usize) -> Result<()> {
        if let Some(last) = self.running_installs.back_mut() {
            last.senders.clear();
        }
        while self.running_installs.len() > left
            && let Some(oldest) = self.running_installs.pop_front()
        {
            oldest.installed.await??;
        }
        Ok(())
    }
}

/// Reads all of the backup's metadata, and returns it with the piece that follows it.
async fn read_items(pieces: &mut EncodedPieces) -> Result<(Vec<BackupItem>, BackupPiece)> {
    let mut all = Vec::new();
    loop {
        match next(pieces).await? {
            BackupPiece::Items(items) => all.extend(items),
            other => return Ok((all, other)),
        }
    }
}

async fn next(pieces: &mut EncodedPieces) -> Result<BackupPiece> {
    match pieces.try_next().await? {
        Some(bytes) => PIECE_FORMAT.decode(&bytes),
        None => bail!(Damaged, "the backup is incomplete: it ends early"),
    }
}

fn out_of_order() -> Error {
    error!(
        Damaged,
        "the backup is damaged: its pieces are out of order"
    )
}

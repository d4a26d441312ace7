//! Makes a backup: sends the whole cluster, as of one snapshot, as a stream of pieces.
//!
//! The snapshot is held until the last piece has been sent, so backends keep what it needs while
//! commits go on. Tablets are read one at a time, no faster than the caller takes them.

use std::sync::Arc;

use freshet_api::backend::{Backend, MissingData};
use freshet_client::failover::ask_any;
use freshet_meta::{MetaState, TabletEntry};
use freshet_proto::admin::BackupPart;
use freshet_types::{Error, Result, TabletId, Tso};
use futures::{Stream, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::format::{BackupPiece, ITEMS_PER_PIECE, PIECE_FORMAT};
use crate::ClusterManager;

const PIECES_AHEAD_MAX: usize = 2;

impl ClusterManager {
    /// Starts a backup. Dropping the returned stream cancels it.
    pub async fn back_up(
        self: &Arc<Self>,
    ) -> Result<impl Stream<Item = Result<BackupPart>> + use<>> {
        let (cluster, snapshot) = (self.clone(), self.snapshot().await?);
        let (parts, mut sent) = mpsc::channel(PIECES_AHEAD_MAX);
        tokio::spawn(async move {
            // Move the whole snapshot in. Otherwise the task would capture only its state, and the
            // lease would be released.
            let snapshot = snapshot;
            let mut backup = BackupSender {
                cluster: &cluster,
                state: &snapshot.state,
                parts: &parts,
                tablets: written_tablets(&snapshot.state).count() as u64,
                tablets_sent: 0,
            };
            if let Err(cause) = backup.send_all().await {
                tracing::warn!("a backup failed: {cause}");
                let _ = parts.send(Err(cause)).await;
            }
        });
        Ok(stream::poll_fn(move |context| sent.poll_recv(context)))
    }
}

struct BackupSender<'a> {
    cluster: &'a ClusterManager,
    state: &'a MetaState,
    parts: &'a mpsc::Sender<Result<BackupPart>>,
    tablets: u64,
    tablets_sent: u64,
}

impl BackupSender<'_> {
    async fn send_all(&mut self) -> Result<()> {
        let (tso, last_id) = (self.state.last_tso(), self.state.last_id());
        tracing::info!("sending a backup as of TSO {tso}");
        let head = BackupPiece::Head {
            tso,
            last_id,
            cluster_version: self.state.cluster_version(),
        };
        self.send(head).await?;
        let mut items = self.state.backup_items().peekable();
        while items.peek().is_some() {
            let items = items.by_ref().take(ITEMS_PER_PIECE).collect();
            self.send(BackupPiece::Items(items)).await?;
        }
        for (id, tablet) in written_tablets(self.state) {
            self.send_tablet(id, tablet).await?;
            self.tablets_sent += 1;
        }
        self.send(BackupPiece::End).await
    }

    /// Sends one tablet. If a replica fails midway, the transfer starts again from another.
    async fn send_tablet(&self, id: TabletId, tablet: &TabletEntry) -> Result<()> {
        let mut replicas = self.cluster.backends.replicas(self.state, tablet)?;
        let fetch = |replica: Arc<dyn Backend>| async move {
            let transfer = replica
                .fetch(
                    id,
                    MissingData::Snapshot(self.state.tablet_snapshot(tablet)),
                )
                .await?;
            Ok((replica.link().id(), transfer))
        };
        loop {
            let (source, mut transfer) = ask_any(id, replicas.clone(), fetch).await?;
            self.send(BackupPiece::Tablet(id)).await?;
            let cause = loop {
                match transfer.try_next().await {
                    Ok(Some(chunk)) => self.send(BackupPiece::Chunk(chunk)).await?,
                    Ok(None) => return Ok(()),
                    Err(cause) => break cause,
                }
            };
            replicas.retain(|replica| replica.link().id() != source);
            if replicas.is_empty() {
                return Err(cause);
            }
            tracing::warn!("backing up tablet {id} from another replica: {cause}");
        }
    }

    async fn send(&self, piece: BackupPiece) -> Result<()> {
        let part = BackupPart {
            piece: PIECE_FORMAT.encode(&piece).into(),
            tso: self.state.last_tso().0,
            tablets: self.tablets,
            tablets_sent: self.tablets_sent,
            is_last: matches!(piece, BackupPiece::End),
        };
        let sent = self.parts.send(Ok(part)).await;
        sent.map_err(|_| Error::io("its receiver", "the connection was closed"))
    }
}

/// The tablets that have ever been written. The others do not exist on any backend yet.
fn written_tablets(state: &MetaState) -> impl Iterator<Item = (TabletId, &TabletEntry)> {
    let tablets = state.tablets();
    tablets.filter(|(_, tablet)| tablet.version != Tso::ZERO)
}

//! Sending the whole cluster, as one snapshot has it, as a stream of pieces.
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
    /// Dropping the stream ends the backup.
    pub async fn back_up(
        self: &Arc<Self>,
    ) -> Result<impl Stream<Item = Result<BackupPart>> + use<>> {
        let (cluster, snapshot) = (self.clone(), self.snapshot().await?);
        let (parts, mut sent) = mpsc::channel(PIECES_AHEAD_MAX);
        tokio::spawn(async move {
            // As a whole, or the task would capture its state and not its lease.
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

    /// Starts again from another replica if one fails on the way.
    async fn send_tablet(&self, id: TabletId, tablet: &TabletEntry) -> Result<()> {
        let mut replicas = self.cluster.backends.replicas(self.state, tablet)?;
        let fetch = |replica: Arc<dyn Backend>| async move {
            let parcel = replica
                .fetch(
                    id,
                    MissingData::Snapshot(self.state.tablet_snapshot(tablet)),
                )
                .await?;
            Ok((replica.link().id(), parcel))
        };
        loop {
            let (source, mut parcel) = ask_any(id, replicas.clone(), fetch).await?;
            self.send(BackupPiece::Tablet(id)).await?;
            let cause = loop {
                match parcel.try_next().await {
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

/// Backends have not heard of the others.
fn written_tablets(state: &MetaState) -> impl Iterator<Item = (TabletId, &TabletEntry)> {
    let tablets = state.tablets();
    tablets.filter(|(_, tablet)| tablet.version != Tso::ZERO)
}

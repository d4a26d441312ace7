//! `freshet admin backup` and `restore`, which move a backup between a frontend and a folder or S3.
//!
//! The frontend sends a backup as a series of opaque pieces, which are packed into numbered files
//! called parts. The manifest is written once every part is durable, so a backup without a manifest
//! is incomplete. The name of a part includes its backup's random id, so two backups that are
//! written to the same place never mix.

mod progress;
mod store;

use std::mem;
use std::pin::pin;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use freshet_env::durable::StoredFormat;
use freshet_proto::admin::admin_client::AdminClient;
use freshet_proto::admin::{BackupRequest, RestoreRequest, RestoreSelection, Restored};
use freshet_rpc::RpcChannel;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use progress::TransferProgress;
use store::BackupStore;

const MANIFEST: StoredFormat = StoredFormat {
    name: "backup's manifest",
    tag: *b"FBAK",
    version: 1,
};
const PART: StoredFormat = StoredFormat {
    name: "backup's part",
    tag: *b"FBPT",
    version: 1,
};
const MANIFEST_NAME: &str = "backup.manifest";
/// A part is closed as soon as its pieces reach this size.
const PART_BYTES: usize = 8 << 20;
const PARALLEL_PARTS_MAX: usize = 4;
const PARALLEL_LOOKUPS_MAX: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub struct BackupManifest {
    id: String,
    tso: i64,
    parts: u64,
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct BackupPart {
    /// The name of the file that this part was written to. It shows whether files were swapped.
    name: String,
    pieces: Vec<Bytes>,
}

impl BackupManifest {
    fn part_name(&self, number: u64) -> String {
        format!("{}-{number:06}.part", self.id)
    }
}

pub async fn save(
    mut client: AdminClient<RpcChannel>,
    url: &str,
    failed: impl Fn(Status) -> anyhow::Error,
) -> Result<BackupManifest> {
    let store = BackupStore::at(url)?;
    ensure!(!store.has(MANIFEST_NAME).await?, "it already holds one");
    let started = client.backup(BackupRequest {}).await;
    let mut messages = started.map_err(&failed)?.into_inner();
    let mut manifest = BackupManifest {
        id: format!("{:016x}", rand::random::<u64>()),
        ..BackupManifest::default()
    };
    let mut progress = TransferProgress::new("tablets")?;
    let (mut pieces, mut pending_bytes, mut writes) = (Vec::new(), 0, JoinSet::new());
    let mut is_complete = false;
    while !is_complete {
        let message = messages.message().await.map_err(&failed)?;
        let message = message.context("the frontend stopped before the end")?;
        (manifest.tso, is_complete) = (message.tso, message.is_last);
        manifest.bytes += message.piece.len() as u64;
        pending_bytes += message.piece.len();
        pieces.push(message.piece);
        progress.show(message.tablets_sent, message.tablets, manifest.bytes);
        if pending_bytes >= PART_BYTES || is_complete {
            let part = BackupPart {
                name: manifest.part_name(manifest.parts),
                pieces: mem::take(&mut pieces),
            };
            (manifest.parts, pending_bytes) = (manifest.parts + 1, 0);
            let store = store.clone();
            writes.spawn(async move { store.write(&part.name, PART.encode(&part)).await });
        }
        while (is_complete || writes.len() >= PARALLEL_PARTS_MAX)
            && let Some(written) = writes.join_next().await
        {
            written??;
        }
    }
    // `create` fails if another backup has finished in the same place meanwhile.
    let written = store.create(MANIFEST_NAME, MANIFEST.encode(&manifest));
    written.await.map(|()| manifest)
}

pub async fn restore(
    mut client: AdminClient<RpcChannel>,
    url: &str,
    selection: Option<RestoreSelection>,
    failed: impl Fn(Status) -> anyhow::Error,
) -> Result<Restored> {
    let store = BackupStore::at(url)?;
    let manifest = read_manifest(&store).await?;
    let (requests, sent) = mpsc::channel(1);
    // The selection travels in a request with an empty piece. An older frontend, which ignores
    // selections, then fails instead of restoring everything.
    let first = selection.map(|selection| RestoreRequest {
        piece: Bytes::new(),
        selection: Some(selection),
    });
    let mut call = pin!(client.restore(stream::iter(first).chain(ReceiverStream::new(sent))));
    let reply = tokio::select! {
        reply = &mut call => reply,
        sending = send_parts(&store, &manifest, requests) => {
            // Wait for the reply even if sending failed: the frontend replies once it has cleaned
            // up.
            let reply = call.await;
            // An unreadable part matters only if the restore failed. The frontend may have received
            // all that it needed from the earlier parts.
            if reply.is_err() {
                sending?;
            }
            match reply {
                Err(lost) if lost.code() != Code::Aborted => bail!(
                    "the outcome is unknown, so check whether anything was restored: {}",
                    failed(lost)
                ),
                reply => reply,
            }
        }
    };
    Ok(reply.map_err(failed)?.into_inner())
}

/// Reads the manifest and checks that every part exists, so that a missing part is found before any
/// data is sent.
async fn read_manifest(store: &BackupStore) -> Result<BackupManifest> {
    ensure!(
        store.has(MANIFEST_NAME).await?,
        "there is no backup, or it is incomplete: {MANIFEST_NAME} is missing"
    );
    let manifest = MANIFEST.decode::<BackupManifest>(&store.read(MANIFEST_NAME).await?);
    let manifest = manifest.context(MANIFEST_NAME)?;
    let check = |name: String| async move {
        let is_there = store.has(&name).await?;
        ensure!(is_there, "the backup is incomplete: {name} is missing");
        Ok(())
    };
    let names = stream::iter(0..manifest.parts).map(|number| Ok(manifest.part_name(number)));
    (names.try_for_each_concurrent(PARALLEL_LOOKUPS_MAX, check)).await?;
    Ok(manifest)
}

/// Sends every piece to the frontend, in order. Stops without an error if the call ends first.
async fn send_parts(
    store: &BackupStore,
    manifest: &BackupManifest,
    requests: mpsc::Sender<RestoreRequest>,
) -> Result<()> {
    // Each download is a task of its own, so that it does not time out while the cluster is slow to
    // accept an earlier part.
    let read = |number| {
        let part = read_part(store.clone(), manifest.part_name(number));
        AbortOnDropHandle::new(tokio::spawn(part))
    };
    let parts = stream::iter(0..manifest.parts).map(read);
    let mut parts = parts.buffered(PARALLEL_PARTS_MAX);
    let (mut progress, mut done, mut bytes) = (TransferProgress::new("parts")?, 0, 0);
    while let Some(part) = parts.try_next().await? {
        for piece in part?.pieces {
            progress.show(done, manifest.parts, bytes);
            bytes += piece.len() as u64;
            let request = RestoreRequest {
                piece,
                selection: None,
            };
            if requests.send(request).await.is_err() {
                return Ok(());
            }
        }
        done += 1;
    }
    Ok(())
}

async fn read_part(store: BackupStore, name: String) -> Result<BackupPart> {
    let part = PART.decode::<BackupPart>(&store.read(&name).await?);
    let part = part.with_context(|| name.clone())?;
    ensure!(
        part.name == name,
        "the backup is damaged: {name} holds what was written as {}",
        part.name
    );
    Ok(part)
}

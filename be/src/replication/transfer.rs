//! Writes and whole tablets on their way from one backend to another, or through a backup.
//!
//! The first chunk is a checksummed label: the contents, with a number in place of each segment,
//! and the segments that were in memory. The stored ones follow in order, byte for byte, and both ends
//! verify each one. The receiver gives them names of its own.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use freshet_api::backend::{Lack, Parcel, WriteKind};
use freshet_env::durable::Format;
use freshet_types::{Result, TabletId, Tso, WriteId, bail, error};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::resources::unless_quick;
use crate::segment::{Packed, Segment, SegmentId, SegmentName, SegmentStore};
use crate::storage::Storage;
use crate::tablet::{Manifest, Shares, State};
use crate::wal::StagedWrite;

const LABEL: Format = Format {
    name: "parcel's label",
    tag: *b"FPAR",
    version: 1,
};
const CHUNK_BYTES: usize = 1 << 20;
/// Decoding a larger label takes too long for an async task.
const QUICK_LABEL_BYTES_MAX: usize = 64 << 10;
/// No more writes are gathered once they hold this much.
const SHARES_BYTES_MAX: u64 = 16 << 20;

/// One tablet's shares of some writes.
pub type PackedShares = Vec<(WriteId, WriteKind, Vec<usize>)>;

#[derive(Serialize, Deserialize)]
struct Label<T> {
    segments: Vec<Packed>,
    contents: T,
}

pub async fn send(storage: &Arc<Storage>, tablet: TabletId, lack: Lack) -> Result<Parcel> {
    let mut packer = Packer::default();
    match lack {
        Lack::Version(version) => {
            let state = storage.state_at(tablet, version).await?;
            spawn_blocking(move || packer.seal_tablet(&state)).await?
        }
        Lack::Cut(cut) => {
            let state = storage.state_at(tablet, cut.version).await?;
            let pack = move |storage: &Storage| packer.seal_tablet(&storage.cut(&state, cut)?);
            storage.attempt(pack).await
        }
        Lack::Writes(ids) => {
            let storage = Arc::clone(storage);
            let pack = move || {
                let shares = gather(&storage, tablet, &ids)?;
                if !ids.first().is_some_and(|first| shares.contains_key(first)) {
                    bail!(Unavailable, "the write is not here");
                }
                let shares = shares.into_values().map(|write| {
                    let runs = write.runs(tablet).iter().map(|run| packer.number(run));
                    (write.id, write.kind.clone(), runs.collect())
                });
                let shares: PackedShares = shares.collect();
                packer.seal(shares)
            };
            spawn_blocking(pack).await?
        }
    }
}

/// A tablet's shares of the first of these writes that the backend has. It blocks.
pub fn gather(storage: &Storage, tablet: TabletId, ids: &[WriteId]) -> Result<Shares> {
    let (mut shares, mut bytes) = (Shares::new(), 0);
    for id in ids {
        if let Some(write) = storage.staging.share(*id, tablet, &storage.segments)? {
            let size = |run: &Segment| run.file_bytes() + run.heap_bytes() as u64;
            bytes += write.runs(tablet).iter().map(size).sum::<u64>();
            shares.insert(*id, write);
        }
        if bytes >= SHARES_BYTES_MAX {
            break;
        }
    }
    Ok(shares)
}

#[derive(Default)]
struct Packer {
    segments: Vec<Segment>,
    numbers_of_files: HashMap<SegmentId, usize>,
}

impl Packer {
    fn number(&mut self, segment: &Segment) -> usize {
        let mut add = || {
            self.segments.push(segment.clone());
            self.segments.len() - 1
        };
        match segment.id() {
            Some(id) => *self.numbers_of_files.entry(id).or_insert_with(add),
            None => add(),
        }
    }

    fn seal_tablet(mut self, state: &State) -> Result<Parcel> {
        let manifest = Manifest::of(state, |segment| self.number(segment));
        self.seal(manifest)
    }

    fn seal(self, contents: impl Serialize) -> Result<Parcel> {
        let segments = self.segments.iter().map(Segment::pack);
        let segments = segments.collect::<Result<_>>()?;
        let label = Bytes::from(LABEL.encode(&Label { segments, contents }));
        let stored = self.segments.into_iter().filter_map(|it| match it {
            Segment::File(stored) => Some(stored),
            Segment::Memory { .. } => None,
        });
        let files = stream::iter(Vec::from_iter(stored)).then(|stored| async move {
            let bytes = spawn_blocking(move || stored.verified_bytes()).await??;
            let starts = (0..bytes.len()).step_by(CHUNK_BYTES);
            let chunk = move |at| bytes.copy(at..bytes.len().min(at + CHUNK_BYTES));
            Result::<_>::Ok(stream::iter(starts.map(chunk)))
        });
        Ok(stream::iter([Ok(label)]).chain(files.try_flatten()).boxed())
    }
}

/// A parcel whose label has come.
pub struct Delivery<T> {
    contents: T,
    segments: Vec<Incoming>,
    files: Parcel,
}

enum Incoming {
    InLabel(Segment),
    ToCome(SegmentName),
}

impl<T: DeserializeOwned + Send + 'static> Delivery<T> {
    pub async fn open(mut parcel: Parcel) -> Result<Self> {
        let label = parcel.try_next().await?;
        let label = label.ok_or_else(|| error!(Unavailable, "a peer sent an empty parcel"))?;
        let is_quick = label.len() <= QUICK_LABEL_BYTES_MAX;
        let decode = move || {
            let Label { segments, contents } = LABEL.decode(&label)?;
            let segments = segments.into_iter().map(|packed| match packed {
                Packed::Ipc(bytes) => Segment::from_ipc(&bytes).map(Incoming::InLabel),
                Packed::File(name) => Ok(Incoming::ToCome(name)),
            });
            Ok((contents, segments.collect::<Result<_>>()?))
        };
        let (contents, segments) = unless_quick(is_quick, decode).await?;
        Ok(Self {
            contents,
            segments,
            files: parcel,
        })
    }

    /// Of the segments that are still to come.
    pub fn bytes_left(&self) -> u64 {
        let sizes = self.segments.iter().map(|segment| match segment {
            Incoming::InLabel(_) => 0,
            Incoming::ToCome(name) => name.bytes,
        });
        sizes.sum()
    }

    async fn unpack(mut self, store: &Arc<SegmentStore>) -> Result<(T, Vec<Segment>)> {
        let mut segments = Vec::new();
        for segment in self.segments {
            segments.push(match segment {
                Incoming::InLabel(segment) => segment,
                Incoming::ToCome(name) => store.receive(name, &mut self.files).await?,
            });
        }
        Ok((self.contents, segments))
    }
}

impl Delivery<Manifest<usize>> {
    pub async fn into_state(self, store: &Arc<SegmentStore>) -> Result<State> {
        let (manifest, segments) = self.unpack(store).await?;
        Ok(manifest.into_state(|number| segments[*number].clone()))
    }
}

impl Delivery<PackedShares> {
    /// They are not logged: after a crash they are fetched again.
    pub async fn into_shares(self, tablet: TabletId, store: &Arc<SegmentStore>) -> Result<Shares> {
        let (shares, segments) = self.unpack(store).await?;
        let shares = shares.into_iter().map(|(id, kind, runs)| {
            let runs = runs.into_iter().map(|number| segments[number].clone());
            let write = StagedWrite {
                id,
                deadline: Tso::MAX,
                kind,
                shares: [(tablet, runs.collect())].into(),
            };
            (id, Arc::new(write))
        });
        Ok(shares.collect())
    }
}

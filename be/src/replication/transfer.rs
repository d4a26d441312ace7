//! Tablet transfers: the format in which write fragments and whole tablets travel from one backend
//! to another, or into and out of a backup.
//!
//! A transfer is a stream of chunks. The first is a checksummed header. It holds the contents (a
//! manifest or a list of fragments) with a number in place of each segment, and the segments that
//! were in memory. The segments that were in files follow in order, byte for byte, and both ends
//! verify each of them. The receiver stores them under names of its own.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use freshet_api::backend::{MissingData, TabletTransfer, WriteKind};
use freshet_env::durable::StoredFormat;
use freshet_types::{Result, TabletId, Tso, WriteId, bail, error};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::resources::inline_or_blocking;
use crate::segment::{PackedSegment, Segment, SegmentId, SegmentName, SegmentStore};
use crate::storage::Storage;
use crate::tablet::{FragmentsByWrite, TabletManifest, TabletState};
use crate::wal::StagedRows;

const HEADER: StoredFormat = StoredFormat {
    name: "tablet transfer's header",
    tag: *b"FPAR",
    version: 1,
};
const CHUNK_BYTES: usize = 1 << 20;
/// Decoding a larger header takes too long for an async task.
const QUICK_HEADER_BYTES_MAX: usize = 64 << 10;
/// A transfer takes no more fragments once it holds this many bytes.
const FRAGMENTS_BYTES_MAX: u64 = 16 << 20;

/// One tablet's fragments of some writes, each as the numbers of its segments.
pub type PackedFragments = Vec<(WriteId, WriteKind, Vec<usize>)>;

#[derive(Serialize, Deserialize)]
struct TransferHeader<T> {
    segments: Vec<PackedSegment>,
    contents: T,
}

/// Answers a request from another replica, or from a backup, for some of a tablet's data.
pub async fn send(
    storage: &Arc<Storage>,
    tablet: TabletId,
    request: MissingData,
) -> Result<TabletTransfer> {
    let mut builder = TransferBuilder::default();
    match request {
        MissingData::Version(version) => {
            let state = storage.state_at(tablet, version).await?;
            spawn_blocking(move || builder.finish_tablet(&state)).await?
        }
        MissingData::Snapshot(snapshot) => {
            let state = storage.state_at(tablet, snapshot.version).await?;
            let pack = move |storage: &Storage| {
                builder.finish_tablet(&storage.state_for_snapshot(&state, snapshot)?)
            };
            storage.run_blocking(pack).await
        }
        MissingData::Writes(ids) => {
            let storage = Arc::clone(storage);
            let pack = move || {
                let fragments = collect_fragments(&storage, tablet, &ids)?;
                if !ids
                    .first()
                    .is_some_and(|first| fragments.contains_key(first))
                {
                    bail!(Unavailable, "the write is not here");
                }
                let fragments = fragments.into_values().map(|write| {
                    let runs = write.runs(tablet).iter().map(|run| builder.number(run));
                    (write.id, write.kind.clone(), runs.collect())
                });
                let fragments: PackedFragments = fragments.collect();
                builder.finish(fragments)
            };
            spawn_blocking(pack).await?
        }
    }
}

/// Finds a tablet's fragments of these writes, in order, until they fill one transfer. Writes that
/// this backend does not have are skipped. It blocks.
pub fn collect_fragments(
    storage: &Storage,
    tablet: TabletId,
    ids: &[WriteId],
) -> Result<FragmentsByWrite> {
    let (mut fragments, mut bytes) = (FragmentsByWrite::new(), 0);
    for id in ids {
        if let Some(write) = storage.staging.fragment(*id, tablet, &storage.segments)? {
            let size = |run: &Segment| run.file_bytes() + run.heap_bytes() as u64;
            bytes += write.runs(tablet).iter().map(size).sum::<u64>();
            fragments.insert(*id, write);
        }
        if bytes >= FRAGMENTS_BYTES_MAX {
            break;
        }
    }
    Ok(fragments)
}

/// Numbers the segments of an outgoing transfer, so that each file is sent only once.
#[derive(Default)]
struct TransferBuilder {
    segments: Vec<Segment>,
    numbers_of_files: HashMap<SegmentId, usize>,
}

impl TransferBuilder {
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

    fn finish_tablet(mut self, state: &TabletState) -> Result<TabletTransfer> {
        let manifest = TabletManifest::of(state, |segment| self.number(segment));
        self.finish(manifest)
    }

    fn finish(self, contents: impl Serialize) -> Result<TabletTransfer> {
        let segments = self.segments.iter().map(Segment::pack);
        let segments = segments.collect::<Result<_>>()?;
        let header = Bytes::from(HEADER.encode(&TransferHeader { segments, contents }));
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
        Ok(stream::iter([Ok(header)])
            .chain(files.try_flatten())
            .boxed())
    }
}

/// A transfer whose header has arrived, and whose files may still be on their way.
pub struct IncomingTransfer<T> {
    contents: T,
    segments: Vec<IncomingSegment>,
    files: TabletTransfer,
}

enum IncomingSegment {
    InHeader(Segment),
    ToCome(SegmentName),
}

impl<T: DeserializeOwned + Send + 'static> IncomingTransfer<T> {
    pub async fn open(mut transfer: TabletTransfer) -> Result<Self> {
        let header = transfer.try_next().await?;
        let header =
            header.ok_or_else(|| error!(Unavailable, "a peer sent an empty tablet transfer"))?;
        let is_quick = header.len() <= QUICK_HEADER_BYTES_MAX;
        let decode = move || {
            let TransferHeader { segments, contents } = HEADER.decode(&header)?;
            let segments = segments.into_iter().map(|packed| match packed {
                PackedSegment::Ipc(bytes) => {
                    Segment::from_ipc(&bytes).map(IncomingSegment::InHeader)
                }
                PackedSegment::File(name) => Ok(IncomingSegment::ToCome(name)),
            });
            Ok((contents, segments.collect::<Result<_>>()?))
        };
        let (contents, segments) = inline_or_blocking(is_quick, decode).await?;
        Ok(Self {
            contents,
            segments,
            files: transfer,
        })
    }

    /// The size of the segments that have yet to arrive.
    pub fn bytes_left(&self) -> u64 {
        let sizes = self.segments.iter().map(|segment| match segment {
            IncomingSegment::InHeader(_) => 0,
            IncomingSegment::ToCome(name) => name.bytes,
        });
        sizes.sum()
    }

    async fn unpack(mut self, store: &Arc<SegmentStore>) -> Result<(T, Vec<Segment>)> {
        let mut segments = Vec::new();
        for segment in self.segments {
            segments.push(match segment {
                IncomingSegment::InHeader(segment) => segment,
                IncomingSegment::ToCome(name) => store.receive(name, &mut self.files).await?,
            });
        }
        Ok((self.contents, segments))
    }
}

impl IncomingTransfer<TabletManifest<usize>> {
    pub async fn into_state(self, store: &Arc<SegmentStore>) -> Result<TabletState> {
        let (manifest, segments) = self.unpack(store).await?;
        Ok(manifest.into_state(|number| segments[*number].clone()))
    }
}

impl IncomingTransfer<PackedFragments> {
    /// Receives the fragments. They are not logged, so after a crash they are fetched again.
    pub async fn into_fragments(
        self,
        tablet: TabletId,
        store: &Arc<SegmentStore>,
    ) -> Result<FragmentsByWrite> {
        let (fragments, segments) = self.unpack(store).await?;
        let fragments = fragments.into_iter().map(|(id, kind, runs)| {
            let runs = runs.into_iter().map(|number| segments[number].clone());
            let write = StagedRows {
                id,
                deadline: Tso::MAX,
                kind,
                fragments: [(tablet, runs.collect())].into(),
            };
            (id, Arc::new(write))
        });
        Ok(fragments.collect())
    }
}

//! How LOAD DATA LOCAL asks the client for a file. The protocol server answers the request.

use bytes::Bytes;
use freshet_types::{Result, bail, error};
use futures::stream;
use futures::stream::{BoxStream, StreamExt};
use tokio::sync::mpsc;

/// The most packets that are read before the statement takes them. Clients send from 4 KiB to 16
/// MiB in each.
const WAITING_PACKETS_MAX: usize = 4;

/// Lets one statement request files from the client. The default value refuses every request.
#[derive(Clone, Default)]
pub struct ClientFiles(Option<mpsc::Sender<FileRequest>>);

pub struct FileRequest {
    pub name: String,
    /// An empty packet ends the file.
    pub packets: mpsc::Sender<Bytes>,
}

impl ClientFiles {
    /// Also returns the receiver on which the protocol server gets the requests.
    pub fn new(is_allowed: bool) -> (Self, mpsc::Receiver<FileRequest>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(is_allowed.then_some(sender)), receiver)
    }

    /// Streams a file's bytes, no faster than the caller reads them. The stream fails if the client
    /// stops before the end. A client that cannot open a file sends an empty one, and tells its
    /// user.
    pub async fn open(&self, name: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
        let Some(requests) = &self.0 else {
            bail!(
                Unsupported,
                "Loading local data is disabled: turn it on in the client, as with \
                 --local-infile, and do not prepare the statement"
            );
        };
        let cut_short = || error!(Interrupted, "The client stopped before the end of the file");
        let (packets, received) = mpsc::channel(WAITING_PACKETS_MAX);
        let name = name.to_owned();
        let asked = requests.send(FileRequest { name, packets }).await;
        asked.map_err(|_| {
            error!(
                Conflict,
                "The client sends a file only once; run the statement again"
            )
        })?;
        let bytes = stream::try_unfold(received, move |mut received| async move {
            let packet = received.recv().await.ok_or_else(cut_short)?;
            Ok((!packet.is_empty()).then_some((packet, received)))
        });
        Ok(bytes.boxed())
    }
}

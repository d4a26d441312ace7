//! LOCAL INFILE: a running statement asks the client for a file, and the connection relays it.

use std::io;

use bytes::Bytes;
use freshet_types::{Result, bail, error};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::CharacterSet;
use crate::channel::Channel;

const FILE_REQUEST: u8 = 0xfb;
/// Packets read ahead of the statement. Clients send from 4 KiB to 16 MiB in each.
const WAITING_PACKETS_MAX: usize = 4;

/// The way to the client's files, for the length of one statement. The default has none.
#[derive(Clone, Default)]
pub struct ClientFiles(Option<mpsc::Sender<Wanted>>);

pub(crate) struct Wanted {
    name: String,
    /// An empty one ends the file.
    packets: mpsc::Sender<Bytes>,
}

impl ClientFiles {
    pub(crate) fn new(is_allowed: bool) -> (Self, mpsc::Receiver<Wanted>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(is_allowed.then_some(sender)), receiver)
    }

    /// The file's bytes, no faster than they are taken. If the client stops short of its end, the
    /// stream fails. A client that cannot open a file sends an empty one, and says so to its user.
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
        let asked = requests.send(Wanted { name, packets }).await;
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

impl Wanted {
    /// A client reads no reply until it has sent the whole file, so what comes after the statement
    /// has `ended` is read and dropped. The name goes back in the `set` that it came in.
    pub async fn relay(
        self,
        channel: &mut Channel,
        set: CharacterSet,
        ended: &CancellationToken,
    ) -> io::Result<()> {
        channel.send(&[&[FILE_REQUEST], &*set.encode_lossy(&self.name)].concat())?;
        channel.flush().await?;
        loop {
            let packet = Bytes::from(channel.receive_in_time().await?);
            let is_last = packet.is_empty();
            let _ = ended.run_until_cancelled(self.packets.send(packet)).await;
            if is_last {
                return Ok(());
            }
        }
    }
}

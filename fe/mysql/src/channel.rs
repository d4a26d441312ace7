//! Sends and receives packets on a client's socket. Outgoing packets wait in a buffer until
//! `flush`, so that a small reply is one write. Any `io::Error` from here ends the connection.

use std::io;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use freshet_engine::{CharacterSet, ErrorCode};
use freshet_env::memory;
use freshet_env::settings::ClientLimits;
use mysql_common::constants::MAX_PAYLOAD_LEN;
use mysql_common::proto::codec::error::PacketCodecError;
use mysql_common::proto::codec::{PacketCodec, packet_to_chunks};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::error::{PACKET_TOO_LARGE, error_packet};

const HEADER_BYTES: usize = 4;
const READ_BYTES: usize = 8 << 10;
/// Rows are flushed once this much is waiting.
const FLUSH_BYTES: usize = 64 << 10;
/// A buffer that grew past this is freed rather than kept for an idle connection.
const KEPT_BUFFER_BYTES_MAX: usize = 4 * FLUSH_BYTES;
/// How much of a client's next commands is read ahead while watching for it to disconnect.
const READ_AHEAD_BYTES_MAX: usize = 64 << 10;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

trait ClientSocket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ClientSocket for T {}

pub(crate) struct PacketChannel {
    stream: Box<dyn ClientSocket>,
    /// Cancelled at shutdown, and by KILL CONNECTION.
    closing: CancellationToken,
    limits: ClientLimits,
    /// A client that reads nothing of a reply for this long is disconnected.
    pub write_timeout: Duration,
    is_logged_in: bool,
    codec: PacketCodec,
    input: BytesMut,
    output: BytesMut,
}

impl PacketChannel {
    pub fn new(
        stream: TcpStream,
        limits: ClientLimits,
        closing: CancellationToken,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream: Box::new(stream),
            closing,
            limits,
            write_timeout: limits.write_timeout,
            is_logged_in: false,
            codec: PacketCodec::default(),
            input: BytesMut::new(),
            output: BytesMut::new(),
        })
    }

    /// Switches to TLS, and returns the cipher suite. Bytes that were read ahead count as part of
    /// the TLS handshake, so nothing sent in the clear can pass for a later packet.
    pub async fn encrypt(&mut self, config: Arc<rustls::ServerConfig>) -> io::Result<&'static str> {
        let plain = std::mem::replace(&mut self.stream, Box::new(tokio::io::empty()));
        let (reader, writer) = tokio::io::split(plain);
        let reader = AsyncReadExt::chain(Cursor::new(self.input.split()), reader);
        let accepted = TlsAcceptor::from(config).accept(tokio::io::join(reader, writer));
        let accepted = self.closing.run_until_cancelled(accepted).await;
        let stream = accepted.ok_or_else(closed)??;
        let suite = stream.get_ref().1.negotiated_cipher_suite();
        self.stream = Box::new(stream);
        Ok(suite
            .and_then(|it| it.suite().as_str())
            .unwrap_or("unknown"))
    }

    /// Lifts the lower limit on packet size that applies until the client has logged in.
    pub fn admit(&mut self) {
        self.is_logged_in = true;
    }

    pub async fn receive_command(&mut self) -> io::Result<Vec<u8>> {
        if self.closing.is_cancelled() {
            return Err(closed());
        }
        self.codec.reset_seq_id();
        self.receive().await
    }

    pub async fn receive(&mut self) -> io::Result<Vec<u8>> {
        let (setting, limit) = match self.is_logged_in {
            true => ("max_allowed_packet", self.limits.packet_bytes_max),
            false => ("login_packet_bytes_max", self.limits.login_packet_bytes_max),
        };
        self.codec.max_allowed_packet = limit;
        let mut payload = Vec::new();
        loop {
            match self.codec.decode(&mut self.input, &mut payload) {
                Ok(true) => break,
                Ok(false) => {}
                Err(PacketCodecError::PacketTooLarge) => {
                    let message = format!("Got a packet bigger than '{setting}' ({limit} bytes)");
                    return self.refuse(PACKET_TOO_LARGE, &message).await;
                }
                Err(error) => return Err(io::Error::other(error)),
            }
            // A buffer doubles when it grows, so check that as much memory again is free.
            let held = payload.len() + self.input.len();
            if held > memory::UNCHECKED_BYTES_MAX
                && let Err(error) = memory::check(held, held)
            {
                drop(payload);
                return self.refuse(ErrorCode::of(error.kind), &error.message).await;
            }
            self.read_more().await?;
        }
        if payload.len() > KEPT_BUFFER_BYTES_MAX {
            self.input = BytesMut::from(&self.input[..]);
        }
        Ok(payload)
    }

    /// Receives a packet of a LOCAL INFILE. It waits no longer than the transaction timeout, after
    /// which the file's rows could not commit anyway.
    pub async fn receive_file_packet(&mut self) -> io::Result<Vec<u8>> {
        timeout(self.limits.transaction_timeout, self.receive()).await?
    }

    async fn read_more(&mut self) -> io::Result<()> {
        let reading = read_into(&mut self.input, &mut self.stream);
        let read = self.closing.run_until_cancelled(reading).await;
        read.ok_or_else(closed)?
    }

    /// Answers the incoming packet with an error, and ends the connection. The input buffer must
    /// start at the header of one of that packet's chunks.
    async fn refuse<T>(&mut self, code: ErrorCode, message: &str) -> io::Result<T> {
        let sequence = match self.is_logged_in {
            // A client reads no reply until it has sent its whole packet, so discard the rest.
            true => timeout(DISCARD_TIMEOUT, self.discard_packet()).await??,
            false => self.input.get(HEADER_BYTES - 1).copied().unwrap_or(0),
        };
        let payload = error_packet(code, message, CharacterSet::Utf8mb4);
        packet_to_chunks(
            sequence.wrapping_add(1),
            &mut payload.as_slice(),
            &mut self.output,
        );
        self.flush().await?;
        Err(io::Error::other(message))
    }

    /// Reads and drops the rest of a packet. Returns the sequence number of its last chunk.
    async fn discard_packet(&mut self) -> io::Result<u8> {
        loop {
            while self.input.len() < HEADER_BYTES {
                self.read_more().await?;
            }
            let (length, sequence) = (self.input.get_uint_le(3) as usize, self.input.get_u8());
            let mut left = length;
            while left > self.input.len() {
                left -= self.input.len();
                self.input.clear();
                self.read_more().await?;
            }
            self.input.advance(left);
            if length < MAX_PAYLOAD_LEN {
                return Ok(sequence);
            }
        }
    }

    pub fn send(&mut self, mut payload: &[u8]) -> io::Result<()> {
        // The codec's limit is only for received packets. `RowEncoder` checks the size of rows.
        self.codec.max_allowed_packet = usize::MAX;
        self.codec
            .encode(&mut payload, &mut self.output)
            .map_err(io::Error::other)
    }

    pub fn is_full(&self) -> bool {
        self.output.len() >= FLUSH_BYTES
    }

    /// Writes the buffered packets. A connection that is closing still writes what the socket
    /// accepts at once, such as the reply to a commit. If the future is dropped, the unwritten
    /// bytes stay in the buffer.
    pub async fn flush(&mut self) -> io::Result<()> {
        let is_large = self.output.len() > KEPT_BUFFER_BYTES_MAX;
        let writing = tokio::task::coop::unconstrained(async {
            let stalled = |_| {
                tracing::warn!("a client was cut off, since it read nothing for net_write_timeout");
                io::Error::from(io::ErrorKind::TimedOut)
            };
            while !self.output.is_empty() {
                let written = timeout(self.write_timeout, self.stream.write_buf(&mut self.output));
                if written.await.map_err(stalled)?? == 0 {
                    return Err(io::ErrorKind::WriteZero.into());
                }
            }
            timeout(self.write_timeout, self.stream.flush())
                .await
                .map_err(stalled)?
        });
        tokio::select! {
            biased;
            written = writing => written?,
            () = self.closing.cancelled() => return Err(closed()),
        }
        if is_large {
            self.output = BytesMut::new();
        }
        Ok(())
    }

    /// Resolves when the client has gone.
    pub async fn disconnected(&mut self) -> io::Error {
        while self.input.len() < READ_AHEAD_BYTES_MAX {
            // Bypass Tokio's cooperative budget. A busy statement may use it up on every poll, and
            // the disconnect would then never be noticed.
            let reading =
                tokio::task::coop::unconstrained(read_into(&mut self.input, &mut self.stream));
            if let Err(error) = reading.await {
                return error;
            }
        }
        std::future::pending().await
    }

    /// Waits for `work`, unless the client leaves or the connection is closed first.
    pub async fn while_open<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        let closing = self.closing.clone();
        tokio::select! {
            biased;
            () = closing.cancelled() => Err(closed()),
            output = work => Ok(output),
            error = self.disconnected() => Err(error),
        }
    }
}

async fn read_into(input: &mut BytesMut, stream: &mut Box<dyn ClientSocket>) -> io::Result<()> {
    input.reserve(READ_BYTES);
    match stream.read_buf(input).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

fn closed() -> io::Error {
    io::Error::other("the connection was killed, or the server is shutting down")
}

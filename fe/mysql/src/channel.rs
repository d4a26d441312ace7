//! Packets over a socket. What is sent waits in a buffer until `flush`, so that a small reply is
//! one write. An `io::Error` from here means that the connection is over.

use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use mysql_common::constants::MAX_PAYLOAD_LEN;
use mysql_common::proto::codec::error::PacketCodecError;
use mysql_common::proto::codec::{PacketCodec, packet_to_chunks};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{ErrorCode, PACKET_BYTES_MAX};

const LOGIN_PACKET_BYTES_MAX: usize = 16 << 10;
const HEADER_BYTES: usize = 4;
const READ_BYTES: usize = 8 << 10;
/// Rows are flushed once this much is waiting.
const FLUSH_BYTES: usize = 64 << 10;
/// A buffer that grew past this is freed rather than kept for an idle connection.
const KEPT_BUFFER_BYTES_MAX: usize = 4 * FLUSH_BYTES;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Channel {
    stream: TcpStream,
    shutdown: CancellationToken,
    codec: PacketCodec,
    input: BytesMut,
    output: BytesMut,
}

impl Channel {
    pub fn new(stream: TcpStream, shutdown: CancellationToken) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut codec = PacketCodec::default();
        codec.max_allowed_packet = LOGIN_PACKET_BYTES_MAX;
        Ok(Self {
            stream,
            shutdown,
            codec,
            input: BytesMut::new(),
            output: BytesMut::new(),
        })
    }

    /// Lifts the small limit on packets that holds until login.
    pub fn admit(&mut self) {
        self.codec.max_allowed_packet = PACKET_BYTES_MAX;
    }

    pub async fn receive_command(&mut self) -> io::Result<Vec<u8>> {
        if self.shutdown.is_cancelled() {
            return Err(shutting_down());
        }
        self.codec.reset_seq_id();
        self.receive().await
    }

    pub async fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut payload = Vec::new();
        loop {
            match self.codec.decode(&mut self.input, &mut payload) {
                Ok(true) => break,
                Ok(false) => self.read_more().await?,
                Err(PacketCodecError::PacketTooLarge) => return self.refuse_large_packet().await,
                Err(error) => return Err(io::Error::other(error)),
            }
        }
        if payload.len() > KEPT_BUFFER_BYTES_MAX {
            self.input = BytesMut::from(&self.input[..]);
        }
        Ok(payload)
    }

    async fn read_more(&mut self) -> io::Result<()> {
        self.input.reserve(READ_BYTES);
        match self
            .shutdown
            .run_until_cancelled(self.stream.read_buf(&mut self.input))
            .await
        {
            None => Err(shutting_down()),
            Some(Ok(0)) => Err(io::ErrorKind::UnexpectedEof.into()),
            Some(read) => read.map(drop),
        }
    }

    /// The input starts with the header of the chunk that passed the limit.
    async fn refuse_large_packet<T>(&mut self) -> io::Result<T> {
        let limit = self.codec.max_allowed_packet;
        let sequence = if limit == PACKET_BYTES_MAX {
            // A client reads no reply until it has sent everything.
            timeout(DISCARD_TIMEOUT, self.discard_packet()).await??
        } else {
            self.input[HEADER_BYTES - 1]
        };
        let message = format!("Got a packet bigger than 'max_allowed_packet' ({limit} bytes)");
        let payload = ErrorCode::PACKET_TOO_LARGE.packet(&message);
        packet_to_chunks(
            sequence.wrapping_add(1),
            &mut payload.as_slice(),
            &mut self.output,
        );
        self.flush().await?;
        Err(io::Error::other(message))
    }

    /// Returns the sequence number of the packet's last chunk.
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
        self.codec
            .encode(&mut payload, &mut self.output)
            .map_err(io::Error::other)
    }

    pub fn is_full(&self) -> bool {
        self.output.len() >= FLUSH_BYTES
    }

    /// At shutdown it still writes what the socket takes at once, such as the answer to a commit.
    pub async fn flush(&mut self) -> io::Result<()> {
        let writing = tokio::task::coop::unconstrained(self.stream.write_all(&self.output));
        tokio::select! {
            biased;
            written = writing => written?,
            () = self.shutdown.cancelled() => return Err(shutting_down()),
        }
        if self.output.len() > KEPT_BUFFER_BYTES_MAX {
            self.output = BytesMut::new();
        }
        self.output.clear();
        Ok(())
    }

    /// Waits for `work`, unless the client leaves or the server shuts down first.
    pub async fn while_open<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut byte = [0];
        tokio::select! {
            biased;
            () = self.shutdown.cancelled() => Err(shutting_down()),
            output = work => Ok(output),
            Ok(0) | Err(_) = self.stream.peek(&mut byte) => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

fn shutting_down() -> io::Error {
    io::Error::other("the server is shutting down")
}

//! The bytes of a file that is still arriving: a blocking reader over them, decompression, and
//! spooling to disk.

use std::fs::File;
use std::io::{self, BufRead, Read};

use bytes::{Buf, Bytes};
use freshet_types::{Error, Result, error};
use tokio::sync::mpsc;

use super::LoadResources;
use crate::Compression;

/// Reads the bytes that an async task sends. It takes a dropped sender for the end of the file, so
/// the sending task must itself report a file that was cut short.
pub struct BodyReader {
    pieces: mpsc::Receiver<Bytes>,
    piece: Bytes,
}

impl BodyReader {
    pub fn new(pieces: mpsc::Receiver<Bytes>) -> Self {
        let piece = Bytes::new();
        Self { pieces, piece }
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.piece.is_empty()
            && let Some(piece) = self.pieces.blocking_recv()
        {
            self.piece = piece;
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, length: usize) {
        self.piece.advance(length);
    }
}

/// Decompresses `file`, which may be several compressed files concatenated. A truncated file, or
/// one with trailing bytes, is an error. An input with no bytes is an empty file.
pub fn decompress<'a>(
    mut file: impl BufRead + 'a,
    compression: Option<Compression>,
) -> Result<Box<dyn Read + 'a>> {
    let is_empty = file.fill_buf().map_err(unreadable)?.is_empty();
    Ok(match compression.filter(|_| !is_empty) {
        None => Box::new(file),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        Some(Compression::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(file).map_err(unreadable)?),
        Some(Compression::Lz4) => {
            Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(StrictEof(file))))
        }
        Some(Compression::Deflate) => Box::new(Zlib(flate2::bufread::ZlibDecoder::new(file))),
    })
}

pub fn unreadable(cause: io::Error) -> Error {
    error!(BadValue, "The file cannot be decompressed: {cause}")
}

/// Copies the input to a temporary file, for the formats whose index is at the end.
pub fn spool(mut input: impl Read, resources: &LoadResources) -> Result<File> {
    let mut file = tempfile::tempfile_in(&resources.spool_directory).map_err(spool_error)?;
    io::copy(&mut input, &mut file).map_err(spool_error)?;
    Ok(file)
}

pub fn spool_error(cause: io::Error) -> Error {
    Error::io("the load's temporary file", cause)
}

/// Refuses bytes that follow the zlib stream, which the library would ignore.
struct Zlib<R>(flate2::bufread::ZlibDecoder<R>);

impl<R: BufRead> Read for Zlib<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        if length == 0 && !buffer.is_empty() && !self.0.get_mut().fill_buf()?.is_empty() {
            return Err(io::Error::other("more bytes follow the deflate stream"));
        }
        Ok(length)
    }
}

/// Reads on through concatenated LZ4 frames. The library reports an end after each one.
struct Lz4<R: Read>(lz4_flex::frame::FrameDecoder<StrictEof<R>>);

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.0.read(buffer)?;
            if length > 0 || buffer.is_empty() || self.0.get_mut().0.fill_buf()?.is_empty() {
                return Ok(length);
            }
        }
    }
}

/// Turns an end of input within an LZ4 frame into an error. The library would take it for the end
/// of the frame.
struct StrictEof<R>(R);

impl<R: Read> Read for StrictEof<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("it ends within a frame")),
            length => Ok(length),
        }
    }
}

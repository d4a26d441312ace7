//! The trailer that ends a stored segment: the tag `FSEG`, a little-endian `u32` version, and a
//! little-endian CRC-32 of everything before it. A compressed segment has the tag `FSEZ`.

use std::fmt::Display;
use std::io::{self, Write};

use freshet_types::{Result, bail, error};

use super::SegmentName;

const TAG: [u8; 4] = *b"FSEG";
const COMPRESSED_TAG: [u8; 4] = *b"FSEZ";
const VERSION: u32 = 1;
pub const TRAILER_BYTES: usize = 12;

/// Checksums a segment's bytes as they are written, and then appends the trailer.
pub struct TrailerWriter<W> {
    output: W,
    hasher: crc32fast::Hasher,
    bytes: u64,
}

impl<W: Write> TrailerWriter<W> {
    pub fn new(output: W) -> Self {
        Self {
            output,
            hasher: crc32fast::Hasher::new(),
            bytes: 0,
        }
    }

    /// Writes the trailer, and returns the segment's size and checksum.
    pub fn finish(mut self, is_compressed: bool) -> io::Result<(u64, u32)> {
        self.write_all(&[tag(is_compressed), VERSION.to_le_bytes()].concat())?;
        let checksum = self.hasher.clone().finalize();
        self.write_all(&checksum.to_le_bytes())?;
        self.flush()?;
        Ok((self.bytes, checksum))
    }
}

impl<W: Write> Write for TrailerWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.output.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

/// Fails unless these are the bytes of the named segment, in a format that this build reads.
pub fn verify(bytes: &[u8], name: SegmentName, path: impl Display) -> Result<()> {
    let damaged = || error!(Damaged, "segment file {path} is damaged: wrong checksum");
    let (body, checksum) = bytes.split_last_chunk().ok_or_else(damaged)?;
    let checksum = u32::from_le_bytes(*checksum);
    let version = Some(body)
        .filter(|body| crc32fast::hash(body) == checksum)
        .and_then(|body| body.split_last_chunk())
        .filter(|(body, _)| body.ends_with(&tag(name.is_compressed)))
        .map(|(_, version)| u32::from_le_bytes(*version))
        .ok_or_else(damaged)?;
    if version > VERSION {
        bail!(
            Unsupported,
            "segment file {path} has format version {version}, but this build reads up to \
             {VERSION}: it was written by a newer Freshet"
        );
    }
    if checksum != name.checksum {
        return Err(damaged());
    }
    Ok(())
}

fn tag(is_compressed: bool) -> [u8; 4] {
    if is_compressed { COMPRESSED_TAG } else { TAG }
}

//! Reads the fields of a client's packet. Each method returns `None` if the packet ends too soon.

use mysql_common::io::ReadMysqlExt;

pub(crate) struct PacketReader<'a>(pub &'a [u8]);

impl<'a> PacketReader<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Reads a length-encoded string.
    pub fn length_encoded(&mut self) -> Option<&'a [u8]> {
        let length = self.0.read_lenenc_int().ok()?;
        self.bytes(length.try_into().ok()?)
    }

    /// Reads a NUL-terminated string.
    pub fn nul_terminated(&mut self) -> Option<&'a [u8]> {
        let bytes = self.bytes(self.0.iter().position(|byte| *byte == 0)?)?;
        self.byte().and(Some(bytes))
    }
}

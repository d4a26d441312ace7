//! Bitmaps of row numbers within a segment.

use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A set of rows that is cheap to clone. It is stored in Roaring's portable format.
#[derive(Clone, Default)]
pub struct RowBitmap(Arc<RoaringBitmap>);

impl RowBitmap {
    /// Run-length encodes a bitmap that will not change again.
    pub fn compact(mut rows: RoaringBitmap) -> Self {
        rows.optimize();
        rows.into()
    }

    /// Returns the bitmap for changing, and copies it first if a reader shares it.
    pub fn edit(&mut self) -> &mut RoaringBitmap {
        Arc::make_mut(&mut self.0)
    }
}

/// Collects a set that will have most of a segment's rows. Inserting each into a Roaring bitmap
/// would cost a search.
#[derive(Default)]
pub struct DenseRows(Vec<u8>);

impl DenseRows {
    #[inline]
    pub fn insert(&mut self, row: u32) {
        let byte = row as usize / 8;
        if byte >= self.0.len() {
            self.0.resize((byte + 1).next_multiple_of(32), 0);
        }
        self.0[byte] |= 1 << (row % 8);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_bitmap(&self) -> RoaringBitmap {
        RoaringBitmap::from_lsb0_bytes(0, &self.0)
    }
}

impl From<RoaringBitmap> for RowBitmap {
    fn from(rows: RoaringBitmap) -> Self {
        Self(Arc::new(rows))
    }
}

impl Deref for RowBitmap {
    type Target = RoaringBitmap;

    fn deref(&self) -> &RoaringBitmap {
        &self.0
    }
}

impl Serialize for RowBitmap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::with_capacity(self.serialized_size());
        let written = self.serialize_into(&mut bytes);
        written.map_err(serde::ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for RowBitmap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rows = RoaringBitmap::deserialize_from(&Bytes::deserialize(deserializer)?[..]);
        rows.map(Self::from).map_err(serde::de::Error::custom)
    }
}

//! Sets of a segment's rows.

use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A bitmap that is cheap to clone, and is stored in Roaring's portable format.
#[derive(Clone, Default)]
pub struct Mask(Arc<RoaringBitmap>);

impl Mask {
    /// For a bitmap that will not change, and may be mostly long runs.
    pub fn compact(mut rows: RoaringBitmap) -> Self {
        rows.optimize();
        rows.into()
    }

    /// Copies the bitmap if a reader shares it.
    pub fn edit(&mut self) -> &mut RoaringBitmap {
        Arc::make_mut(&mut self.0)
    }
}

impl From<RoaringBitmap> for Mask {
    fn from(rows: RoaringBitmap) -> Self {
        Self(Arc::new(rows))
    }
}

impl Deref for Mask {
    type Target = RoaringBitmap;

    fn deref(&self) -> &RoaringBitmap {
        &self.0
    }
}

impl Serialize for Mask {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::with_capacity(self.serialized_size());
        let written = self.serialize_into(&mut bytes);
        written.map_err(serde::ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for Mask {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rows = RoaringBitmap::deserialize_from(&Bytes::deserialize(deserializer)?[..]);
        rows.map(Self::from).map_err(serde::de::Error::custom)
    }
}

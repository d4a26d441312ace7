//! What a backend may know of a query's conditions, so that it can leave rows unread.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use freshet_types::{ColumnId, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ipc;

/// Says that the reader has no use for a row unless its value lies in one of some ranges. A scan may
/// still give such a row, so the reader tests its conditions all the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub column: ColumnId,
    #[serde(serialize_with = "serialize", deserialize_with = "deserialize")]
    ends: RecordBatch,
}

impl Filter {
    /// The ends have the column's type and are included, and NULL leaves one open. The ranges are
    /// in order, and do not overlap.
    pub fn new(column: ColumnId, lows: ArrayRef, highs: ArrayRef) -> Result<Self> {
        let ends = RecordBatch::try_from_iter([("low", lows), ("high", highs)])?;
        Ok(Self { column, ends })
    }

    pub fn lows(&self) -> &ArrayRef {
        self.ends.column(0)
    }

    pub fn highs(&self) -> &ArrayRef {
        self.ends.column(1)
    }

    /// The values that it allows, if each range is a single one.
    pub fn points(&self) -> Option<ArrayRef> {
        let are_points = self.lows().null_count() == 0 && self.lows() == self.highs();
        are_points.then(|| Arc::clone(self.lows()))
    }
}

fn serialize<S: Serializer>(ends: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
    ipc::encode(ends).serialize(serializer)
}

fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
    let (bytes, crc32) = Deserialize::deserialize(deserializer)?;
    ipc::decode(bytes, crc32).map_err(serde::de::Error::custom)
}

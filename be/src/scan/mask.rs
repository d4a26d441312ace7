//! Copies the rows of a slice that a bit mask keeps.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, BooleanArray, PrimitiveArray, downcast_primitive_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, FilterPredicate};
use freshet_types::Result;

/// If the kept rows come in runs at least this long on average, each run is copied whole.
const RUN_ROWS_MIN: usize = 64;

pub struct RowMask {
    bits: BooleanBuffer,
    predicate: FilterPredicate,
    has_long_runs: bool,
}

impl RowMask {
    pub fn new(bits: BooleanBuffer) -> Self {
        let predicate = FilterBuilder::new(&BooleanArray::new(bits.clone(), None)).build();
        let left_out = bits.len() - predicate.count();
        Self {
            has_long_runs: left_out * RUN_ROWS_MIN <= bits.len(),
            bits,
            predicate,
        }
    }

    /// The result never shares memory with `values`, unless the mask keeps every row.
    pub fn apply(&self, values: &ArrayRef) -> Result<ArrayRef> {
        if self.has_long_runs || values.null_count() > 0 {
            return Ok(self.predicate.filter(values)?);
        }
        let values = values.as_ref();
        Ok(downcast_primitive_array!(
            values => Arc::new(self.compress(values)),
            _ => self.predicate.filter(values)?
        ))
    }

    /// Copies the kept values one word of the mask at a time. Arrow's kernel would make a call for
    /// each run, which is slow when runs are short.
    fn compress<T: ArrowPrimitiveType>(&self, values: &PrimitiveArray<T>) -> PrimitiveArray<T> {
        let mut kept = Vec::with_capacity(self.predicate.count());
        let words = self.bits.bit_chunks();
        for (chunk, mut word) in values.values().chunks(64).zip(words.iter_padded()) {
            if word == u64::MAX {
                kept.extend_from_slice(chunk);
                continue;
            }
            kept.extend((0..word.count_ones()).map(|_| {
                let bit = word.trailing_zeros();
                word &= word - 1;
                chunk[bit as usize]
            }));
        }
        PrimitiveArray::new(kept.into(), None).with_data_type(values.data_type().clone())
    }
}

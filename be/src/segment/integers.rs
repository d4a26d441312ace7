//! Stores the integers that every row has, such as its TSO and LSN, in as few bytes as possible
//! while any row can still be read directly.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type, UInt8Type, UInt16Type, UInt32Type};

pub enum IntegerColumn {
    Int64(ScalarBuffer<i64>),
    UInt32(ScalarBuffer<u32>),
    /// Each row's position in a dictionary, and the dictionary's values.
    Dictionary8(ScalarBuffer<u8>, ScalarBuffer<i64>),
    Dictionary16(ScalarBuffer<u16>, ScalarBuffer<i64>),
}

impl IntegerColumn {
    /// Wraps a BIGINT column, or what [`narrow`] made of one.
    pub fn new(array: &ArrayRef) -> Self {
        let wide = |array: &ArrayRef| array.as_primitive::<Int64Type>().values().clone();
        if let Some(few) = array.as_dictionary_opt::<UInt8Type>() {
            Self::Dictionary8(few.keys().values().clone(), wide(few.values()))
        } else if let Some(several) = array.as_dictionary_opt::<UInt16Type>() {
            Self::Dictionary16(several.keys().values().clone(), wide(several.values()))
        } else if let Some(narrow) = array.as_primitive_opt::<UInt32Type>() {
            Self::UInt32(narrow.values().clone())
        } else {
            Self::Int64(wide(array))
        }
    }

    #[inline]
    pub fn get(&self, row: u32) -> i64 {
        let row = row as usize;
        match self {
            Self::Int64(values) => values[row],
            Self::UInt32(values) => values[row].into(),
            Self::Dictionary8(places, values) => values[usize::from(places[row])],
            Self::Dictionary16(places, values) => values[usize::from(places[row])],
        }
    }
}

/// Returns the smallest array that holds the values of a BIGINT column.
pub fn narrow(wide: &ArrayRef) -> ArrayRef {
    let dictionary = |keys| DataType::Dictionary(Box::new(keys), Box::new(DataType::Int64));
    let types = [
        DataType::UInt32,
        dictionary(DataType::UInt8),
        dictionary(DataType::UInt16),
    ];
    let exact = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let fitting = types.map(|data_type| cast_with_options(wide, &data_type, &exact).ok());
    let bytes = |array: &ArrayRef| array.to_data().get_slice_memory_size().ok();
    let smallest = fitting.into_iter().flatten().chain([Arc::clone(wide)]);
    smallest.min_by_key(bytes).expect("the column itself fits")
}

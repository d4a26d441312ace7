//! Columns of numbers that every row has, such as its TSO and LSN, in as few bytes as will do.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type, UInt8Type, UInt16Type, UInt32Type};

pub enum Numbers {
    Wide(ScalarBuffer<i64>),
    Narrow(ScalarBuffer<u32>),
    /// Positions in a dictionary.
    Few(ScalarBuffer<u8>, ScalarBuffer<i64>),
    Several(ScalarBuffer<u16>, ScalarBuffer<i64>),
}

impl Numbers {
    /// The array is a BIGINT column, or what [`narrow`] made of one.
    pub fn new(array: &ArrayRef) -> Self {
        let wide = |array: &ArrayRef| array.as_primitive::<Int64Type>().values().clone();
        if let Some(few) = array.as_dictionary_opt::<UInt8Type>() {
            Self::Few(few.keys().values().clone(), wide(few.values()))
        } else if let Some(several) = array.as_dictionary_opt::<UInt16Type>() {
            Self::Several(several.keys().values().clone(), wide(several.values()))
        } else if let Some(narrow) = array.as_primitive_opt::<UInt32Type>() {
            Self::Narrow(narrow.values().clone())
        } else {
            Self::Wide(wide(array))
        }
    }

    #[inline]
    pub fn get(&self, row: u32) -> i64 {
        let row = row as usize;
        match self {
            Self::Wide(values) => values[row],
            Self::Narrow(values) => values[row].into(),
            Self::Few(places, values) => values[usize::from(places[row])],
            Self::Several(places, values) => values[usize::from(places[row])],
        }
    }
}

/// The smallest array that holds the values of a BIGINT column.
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

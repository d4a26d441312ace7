//! Numbers the groups of an aggregate that has few of them, and only short keys.
//!
//! Each value is packed into 128 bits, so that finding its group takes no comparison of strings.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{ArrowNativeType, DataType};

const GROUPS_MAX: usize = 1024;
/// Most slots stay empty, so that a search seldom goes past the first.
const SLOT_BITS: u32 = 13;
const PACKED_BYTES: usize = size_of::<u128>();
/// No text has this length in its last byte, and no number is this wide.
const NULL: u128 = 1 << 127;
/// 2^64 divided by the golden ratio, for multiplicative hashing.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Numbers the pairs of one key column's value and the group that the earlier columns gave.
pub struct GroupNumbers {
    /// Each is a group's number plus one, or zero if it is empty.
    slots: Box<[u16; 1 << SLOT_BITS]>,
    groups: Vec<(u128, usize)>,
}

pub fn can_pack(data_type: &DataType) -> bool {
    let is_narrow = data_type.primitive_width().is_some_and(|bytes| bytes <= 8);
    *data_type == DataType::Utf8 || is_narrow && !data_type.is_floating()
}

impl GroupNumbers {
    pub fn new() -> Self {
        Self {
            slots: Box::new([0; _]),
            groups: Vec::new(),
        }
    }

    /// Divides the rows' `groups` further by a column. New groups get the next numbers, in the
    /// order of their first rows. Returns `None` if a text is too long, or the groups too many.
    pub fn divide(&mut self, groups: &mut [usize], values: &ArrayRef) -> Option<()> {
        match values.data_type().primitive_width() {
            Some(1) => self.divide_numbers::<u8>(groups, values),
            Some(2) => self.divide_numbers::<u16>(groups, values),
            Some(4) => self.divide_numbers::<u32>(groups, values),
            Some(_) => self.divide_numbers::<u64>(groups, values),
            None => {
                let texts = values.as_string();
                let is_short = texts.offsets().lengths().max() < Some(PACKED_BYTES);
                is_short.then(|| self.divide_by(groups, values, |row| pack(texts, row)))?
            }
        }
    }

    fn divide_numbers<T: ArrowNativeType + Into<u128>>(
        &mut self,
        groups: &mut [usize],
        values: &ArrayRef,
    ) -> Option<()> {
        let data = values.to_data();
        let numbers = data.buffer::<T>(0);
        self.divide_by(groups, values, |row| numbers[row].into())
    }

    fn divide_by(
        &mut self,
        groups: &mut [usize],
        values: &ArrayRef,
        packed: impl Fn(usize) -> u128,
    ) -> Option<()> {
        let nulls = values.nulls().filter(|nulls| nulls.null_count() > 0);
        for (row, group) in groups.iter_mut().enumerate() {
            let is_null = nulls.is_some_and(|nulls| nulls.is_null(row));
            *group = self.number(if is_null { NULL } else { packed(row) }, *group)?;
        }
        Some(())
    }

    #[inline]
    fn number(&mut self, value: u128, earlier: usize) -> Option<usize> {
        let folded = value as u64 ^ ((value >> 64) as u64).rotate_left(29) ^ (earlier as u64) << 40;
        let mut slot = (folded.wrapping_mul(HASH_MULTIPLIER) >> (u64::BITS - SLOT_BITS)) as usize;
        while let Some(number) = usize::from(self.slots[slot]).checked_sub(1) {
            if self.groups[number] == (value, earlier) {
                return Some(number);
            }
            slot = (slot + 1) % self.slots.len();
        }
        let number = Some(self.groups.len()).filter(|count| *count < GROUPS_MAX)?;
        self.groups.push((value, earlier));
        self.slots[slot] = number as u16 + 1;
        Some(number)
    }
}

/// Packs a short text, with its length in the last byte.
#[inline]
fn pack(texts: &StringArray, row: usize) -> u128 {
    let offsets = texts.value_offsets();
    let (start, length) = (
        offsets[row] as usize,
        (offsets[row + 1] - offsets[row]) as usize,
    );
    let rest = &texts.value_data()[start..];
    // One wide read and a mask are much quicker than a copy of varying length.
    let bytes = rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; PACKED_BYTES];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    });
    u128::from_le_bytes(bytes) & ((1 << (8 * length)) - 1) | (length as u128) << 120
}

//! Turns the keys on a join's build side into a filter for a scan on its probe side.
//!
//! If the column leads the table's key or an index, the backends search for those keys, and only
//! the tablets that can hold them are asked. That makes the join a *lookup join*.

use arrow::array::{Array, ArrayRef, BooleanArray, Float64Array};
use arrow::compute::kernels::cmp::neq;
use arrow::compute::{SortOptions, cast, concat, filter, is_not_null, sort, sort_limit};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use freshet_api::backend::ColumnFilter;
use freshet_functions::external;
use freshet_types::ColumnId;

use super::ScanSelection;
use super::filters::points_of;

const KEYS_MAX: usize = 1 << 18;
/// The keys go to the backends with each request, so their size is limited too.
const KEY_BYTES_MAX: usize = 4 << 20;
/// Keys are listed only if the table has this many rows for each. Otherwise sorting them and
/// searching for them would cost more than reading every row.
const ROWS_PER_SEARCHED_KEY_MIN: u64 = 4;
/// The same, for a column that backends cannot search, but only test row by row.
const ROWS_PER_TESTED_KEY_MIN: u64 = 16;
/// This many keys are listed whatever the table's size.
const FEW_KEYS: usize = 64;

impl ScanSelection {
    /// Returns the selection narrowed to the rows whose `column` is among `keys`, or `None` if that
    /// is not worth doing. The keys may be of a wider numeric type than the column.
    pub(super) fn with_keys(
        &self,
        column: ColumnId,
        keys: &[ArrayRef],
        allows_null: bool,
    ) -> Result<Option<Self>> {
        let stored = self.schema().column(column).expect("the scan reads it");
        let data_type = stored.column_type.arrow();
        let count: usize = keys.iter().map(|keys| keys.len()).sum();
        let listed = points_of(&self.filters, column);
        if listed.is_some_and(|listed| listed.len() <= count) {
            return Ok(None);
        }
        let mut keys = keys.to_vec();
        if data_type.is_floating() {
            // A filter tells -0 from 0, and a join does not.
            keys.push(cast(&Float64Array::from(vec![-0.0, 0.0]), &data_type)?);
        }
        let is_searched = self.can_search(&[column]);
        let rows_per_key = match is_searched {
            true => ROWS_PER_SEARCHED_KEY_MIN,
            false => ROWS_PER_TESTED_KEY_MIN,
        };
        let rows = self.provider.stored_rows.get().copied();
        let is_sparse =
            count <= FEW_KEYS || rows.is_none_or(|it| count as u64 * rows_per_key <= it);
        let sizes = keys.iter().map(|it| it.to_data().get_slice_memory_size());
        let bytes = sizes.sum::<Result<usize, _>>()?;
        let (lows, highs) = if is_sparse && count <= KEYS_MAX && bytes <= KEY_BYTES_MAX {
            let points = distinct(&joined(&keys, &data_type)?)?;
            (points.clone(), points)
        } else if (is_searched || self.target().table.partitioned_by.contains(&column))
            && self.filters.iter().all(|it| it.column != column)
        {
            let ends = keys
                .iter()
                .map(|it| ends(&joined(std::slice::from_ref(it), &data_type)?));
            let (lows, highs): (Vec<_>, Vec<_>) = ends.collect::<Result<_>>()?;
            let (lows, highs) = (joined(&lows, &data_type)?, joined(&highs, &data_type)?);
            (self::ends(&lows)?.0, self::ends(&highs)?.1)
        } else {
            return Ok(None);
        };
        let filter = ColumnFilter::new(column, lows, highs).map_err(external)?;
        self.with_filter(filter.with_null(allows_null)).map(Some)
    }
}

/// Concatenates the keys in the column's type. A key that is NULL, or that the type cannot hold,
/// is left out.
fn joined(keys: &[ArrayRef], data_type: &DataType) -> Result<ArrayRef> {
    if keys.is_empty() {
        return Ok(arrow::array::new_empty_array(data_type));
    }
    let all = cast(
        &concat(&Vec::from_iter(keys.iter().map(AsRef::as_ref)))?,
        data_type,
    )?;
    Ok(match all.null_count() {
        0 => all,
        _ => filter(&all, &is_not_null(&all)?)?,
    })
}

/// Sorts the values, and removes repeats.
fn distinct(values: &ArrayRef) -> Result<ArrayRef> {
    let sorted = sort(values, None)?;
    let Some(rest) = sorted.len().checked_sub(1) else {
        return Ok(sorted);
    };
    let differs = neq(&sorted.slice(0, rest), &sorted.slice(1, rest))?;
    let is_last = BooleanArray::from_iter(differs.iter().chain([Some(true)]));
    Ok(filter(&sorted, &is_last)?)
}

/// Returns the least value and the greatest, each as an array that is empty if there are none.
fn ends(values: &ArrayRef) -> Result<(ArrayRef, ArrayRef)> {
    let first = |order| sort_limit(values, Some(order), Some(1));
    Ok((
        first(SortOptions::default())?,
        first(SortOptions::default().desc())?,
    ))
}

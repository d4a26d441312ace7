//! Works out which ranges of a column's values can pass a query's conditions. The ranges prune
//! partitions and buckets, and go to the backends as filters.

use std::cmp::Ordering;

use arrow::array::{ArrayRef, UInt64Array, new_empty_array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use freshet_api::backend::ColumnFilter;
use freshet_functions::external;
use freshet_types::ColumnId;
use freshet_types::schema::Column;

/// The most combinations of several columns' values that are listed.
const COMBINATIONS_MAX: usize = 1 << 16;

/// A range that includes both of its ends. `None` means that it is unbounded on that side.
type ValueRange<'a> = (Option<&'a ScalarValue>, Option<&'a ScalarValue>);
/// Sorted ranges that do not overlap.
type ValueRanges<'a> = Vec<ValueRange<'a>>;

/// The values of a column for which a condition may be true.
#[derive(Default)]
struct AllowedValues<'a> {
    ranges: ValueRanges<'a>,
    has_null: bool,
}

/// A stored column, and the name by which conditions refer to it.
pub struct FilterColumn<'a> {
    pub name: &'a str,
    pub column: &'a Column,
}

impl FilterColumn<'_> {
    /// Whether a condition rules out any of the column's values.
    pub fn is_confined_by(&self, condition: &Expr) -> bool {
        self.allowed(condition).is_some()
    }

    /// The filter that the conditions imply for this column, or `None` if any value may pass.
    pub fn filter(&self, conditions: &[Expr]) -> Result<Option<ColumnFilter>> {
        let each = conditions.iter().filter_map(|one| self.allowed(one));
        let Some(AllowedValues { ranges, has_null }) = each.reduce(AllowedValues::and) else {
            return Ok(None);
        };
        let data_type = self.column.column_type.arrow();
        let (lows, highs): (Vec<_>, Vec<_>) = ranges.into_iter().unzip();
        let (lows, highs) = (array(lows, &data_type)?, array(highs, &data_type)?);
        let filter = ColumnFilter::new(self.column.id, lows, highs).map_err(external)?;
        Ok(Some(filter.with_null(has_null)))
    }

    /// Returns `None` if the condition may be true for any value.
    fn allowed<'e>(&self, condition: &'e Expr) -> Option<AllowedValues<'e>> {
        let ranges = match condition {
            Expr::Literal(ScalarValue::Boolean(None | Some(false)), _) => Some(Vec::new()),
            Expr::IsNull(operand) if self.is(operand) => {
                return Some(AllowedValues {
                    has_null: true,
                    ..AllowedValues::default()
                });
            }
            Expr::InList(list) if !list.negated && self.is(&list.expr) => {
                let values = list.list.iter().map(|member| self.value(member));
                let points = values.map(|value| value.map(equal_to));
                points.collect::<Option<_>>().map(union)
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => {
                    let sides = self.allowed(left).into_iter().chain(self.allowed(right));
                    return sides.reduce(AllowedValues::and);
                }
                Operator::Or => return Some(self.allowed(left)?.or(self.allowed(right)?)),
                _ if self.is(left) => compared(*op, self.value(right)?),
                _ if self.is(right) => compared(op.swap()?, self.value(left)?),
                _ => None,
            },
            _ => None,
        };
        Some(AllowedValues {
            ranges: ranges?,
            has_null: false,
        })
    }

    fn is(&self, operand: &Expr) -> bool {
        matches!(operand, Expr::Column(column) if column.name == self.name)
    }

    /// The operand's value, if it is a non-NULL literal of the column's type.
    fn value<'e>(&self, operand: &'e Expr) -> Option<&'e ScalarValue> {
        let value = operand.as_literal().filter(|value| !value.is_null())?;
        (value.data_type() == self.column.column_type.arrow()).then_some(value)
    }
}

impl AllowedValues<'_> {
    fn and(self, other: Self) -> Self {
        Self {
            ranges: intersection(&self.ranges, &other.ranges),
            has_null: self.has_null && other.has_null,
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            ranges: union([self.ranges, other.ranges].concat()),
            has_null: self.has_null || other.has_null,
        }
    }
}

fn compared(operator: Operator, value: &ScalarValue) -> Option<ValueRanges<'_>> {
    let (least, greatest) = equal_to(value);
    Some(vec![match operator {
        Operator::Eq | Operator::IsNotDistinctFrom => (least, greatest),
        Operator::Lt | Operator::LtEq => (None, greatest),
        Operator::Gt | Operator::GtEq => (least, None),
        _ => return None,
    }])
}

/// The values that equal this one. A filter puts -0 below 0, but SQL takes them as equal.
fn equal_to(value: &ScalarValue) -> ValueRange<'_> {
    use ScalarValue::{Float32, Float64};
    static FLOAT_ZEROS: [ScalarValue; 2] = [Float32(Some(-0.0)), Float32(Some(0.0))];
    static DOUBLE_ZEROS: [ScalarValue; 2] = [Float64(Some(-0.0)), Float64(Some(0.0))];
    let [least, greatest] = match value {
        Float32(Some(0.0)) => FLOAT_ZEROS.each_ref(),
        Float64(Some(0.0)) => DOUBLE_ZEROS.each_ref(),
        _ => [value, value],
    };
    (Some(least), Some(greatest))
}

fn order(one: Option<&ScalarValue>, other: Option<&ScalarValue>) -> Ordering {
    (one.partial_cmp(&other)).expect("values of one type have an order")
}

/// Whether `high`, the upper bound of a range, is below the bound `other`. An open upper bound
/// (`None`) never is.
fn ends_before(high: Option<&ScalarValue>, other: Option<&ScalarValue>) -> bool {
    high.is_some() && order(high, other).is_lt()
}

fn ends_first(one: ValueRange, other: ValueRange) -> bool {
    other.1.is_none() || ends_before(one.1, other.1)
}

fn union(mut ranges: ValueRanges) -> ValueRanges {
    ranges.sort_by(|one, other| order(one.0, other.0));
    ranges.dedup_by(|next, last| {
        let overlaps = !ends_before(last.1, next.0);
        if overlaps && ends_first(*last, *next) {
            last.1 = next.1;
        }
        overlaps
    });
    ranges
}

fn intersection<'e>(mut one: &[ValueRange<'e>], mut other: &[ValueRange<'e>]) -> ValueRanges<'e> {
    let mut common = ValueRanges::new();
    while let (Some(&left), Some(&right)) = (one.first(), other.first()) {
        let low = std::cmp::max_by(left.0, right.0, |left, right| order(*left, *right));
        let high;
        match ends_first(left, right) {
            true => (high, one) = (left.1, &one[1..]),
            false => (high, other) = (right.1, &other[1..]),
        }
        if !ends_before(high, low) {
            common.push((low, high));
        }
    }
    common
}

fn array(ends: Vec<Option<&ScalarValue>>, data_type: &DataType) -> Result<ArrayRef> {
    if ends.is_empty() {
        return Ok(new_empty_array(data_type));
    }
    let open = ScalarValue::try_new_null(data_type)?;
    ScalarValue::iter_to_array(ends.into_iter().map(|end| end.unwrap_or(&open).clone()))
}

/// Returns the values that the filters allow in a column, if they list them.
pub fn points_of(filters: &[ColumnFilter], column: ColumnId) -> Option<ArrayRef> {
    filters.iter().find(|it| it.column == column)?.points()
}

/// Returns every combination of values of these columns that can pass the filters, as one array for
/// each column. Returns `None` if the filters do not list the values, or allow too many.
pub fn combinations(
    columns: &[ColumnId],
    filters: &[ColumnFilter],
) -> Result<Option<Vec<ArrayRef>>> {
    let points = columns.iter().map(|id| points_of(filters, *id));
    let Some(points) = points.collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let count = (points.iter()).fold(1, |count: usize, it| count.saturating_mul(it.len()));
    match points.len() {
        1 => return Ok(Some(points)),
        2.. if count <= COMBINATIONS_MAX => {}
        _ => return Ok(None),
    }
    let (mut columns, mut stride) = (Vec::new(), 1);
    for values in points {
        let indices = (0..count).map(|row| (row / stride % values.len()) as u64);
        columns.push(take(
            &values,
            &UInt64Array::from_iter_values(indices),
            None,
        )?);
        stride = stride.saturating_mul(values.len());
    }
    Ok(Some(columns))
}

//! Aggregate functions. Each takes arguments of any type, and also works over a window.
//!
//! To add one, implement [`AggregateMethod`] and list it in [`functions`]. If its state has a
//! small, fixed size, implement [`state::MergeableState`] as `numbers.rs` does, and the
//! accumulators follow from that.

mod concat;
mod exact_sum;
mod extreme;
mod numbers;
mod percentile;
mod state;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::functions_aggregate::{any_value, count, grouping, min_max};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility,
};
use freshet_types::error;

use crate::external;
use crate::function::check_arity;

pub(crate) fn functions() -> Vec<Arc<AggregateUDF>> {
    let ours = [
        numbers::functions(),
        concat::functions(),
        extreme::functions(),
        percentile::functions(),
    ];
    let theirs = [
        count::count_udaf(),
        min_max::min_udaf(),
        min_max::max_udaf(),
        any_value::any_value_udaf(),
        grouping::grouping_udaf(),
    ];
    ours.into_iter()
        .flatten()
        .map(|function| Arc::new(function.into()))
        .chain(theirs)
        .collect()
}

/// Returns the aggregate whose result is the text of an exact sum of DOUBLEs. The scalar functions
/// `exact_sum_add` and `exact_sum_value` take such texts.
pub fn exact_sum() -> Arc<AggregateUDF> {
    Arc::new(exact_sum::function().into())
}

/// Returns the type to which a numeric aggregate converts text, or `None` for other aggregates. An
/// accumulator can neither warn nor defer an error, so the planner converts the text first.
pub fn numeric_input(function: &AggregateUDF) -> Option<DataType> {
    let ours = function.inner().downcast_ref::<SqlAggregate>()?;
    ours.method.numeric_input()
}

/// Adapts an [`AggregateMethod`] to DataFusion. All of our aggregates have this type.
#[derive(Clone)]
struct SqlAggregate {
    name: String,
    aliases: Vec<String>,
    arity: RangeInclusive<usize>,
    signature: Signature,
    method: Arc<dyn AggregateMethod>,
}

/// Defines how a family of aggregates computes its result.
trait AggregateMethod: Send + Sync {
    fn result(&self, arguments: &[FieldRef]) -> Field;

    /// Returns the types of the columns that hold a partial result.
    fn state(&self, call: &StateFieldsArgs) -> Vec<DataType>;

    fn accumulator(&self, call: &AccumulatorArgs) -> Result<Box<dyn Accumulator>>;

    /// Returns an accumulator that can also remove rows, as a sliding window frame needs, or `None`
    /// if the aggregate has none.
    fn sliding(&self, _call: &AccumulatorArgs) -> Option<Box<dyn Accumulator>> {
        None
    }

    /// Returns an accumulator for many groups at once, or `None` if the aggregate has none.
    fn groups(&self, _call: &AccumulatorArgs) -> Option<Box<dyn GroupsAccumulator>> {
        None
    }

    fn numeric_input(&self) -> Option<DataType> {
        None
    }

    /// Returns the result for an empty input, if that is not NULL.
    fn empty_result(&self) -> Option<ScalarValue> {
        None
    }

    /// Whether its accumulators take the ORDER BY columns after the arguments, and sort by them.
    fn sorts(&self) -> bool {
        false
    }
}

impl SqlAggregate {
    /// `names` holds the main name and any aliases, separated by spaces.
    fn new(
        names: &str,
        arity: RangeInclusive<usize>,
        method: impl AggregateMethod + 'static,
    ) -> Self {
        let mut aliases: Vec<_> = names.split(' ').map(str::to_owned).collect();
        Self {
            name: aliases.remove(0),
            aliases,
            arity,
            signature: Signature::user_defined(Volatility::Immutable),
            method: Arc::new(method),
        }
    }
}

impl AggregateUDFImpl for SqlAggregate {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(types.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of {} comes from its fields", self.name)
    }

    fn return_field(&self, arguments: &[FieldRef]) -> Result<FieldRef> {
        check_arity(&self.name, &self.arity, arguments.len()).map_err(external)?;
        Ok(Arc::new(
            self.method.result(arguments).with_name(&self.name),
        ))
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |(index, data_type): (usize, _)| {
            Field::new(
                format_state_name(call.name, &index.to_string()),
                data_type,
                true,
            )
            .into()
        };
        Ok(self
            .method
            .state(&call)
            .into_iter()
            .enumerate()
            .map(field)
            .collect())
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.method.accumulator(&call)
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let distinct = if call.is_distinct {
            " with DISTINCT"
        } else {
            ""
        };
        self.method
            .sliding(&call)
            .filter(|_| !call.is_distinct)
            .ok_or_else(|| {
                let name = self.name.to_uppercase();
                external(error!(
                    Unsupported,
                    "{name}{distinct} over a frame whose start moves is not supported"
                ))
            })
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct && self.method.groups(&call).is_some()
    }

    fn create_groups_accumulator(
        &self,
        call: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        self.method.groups(&call).map_or_else(
            || internal_err!("{} takes one group at a time", self.name),
            Ok,
        )
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        let value = self.method.empty_result();
        value.map_or_else(|| data_type.try_into(), Ok)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        if self.method.sorts() {
            AggregateOrderSensitivity::Beneficial
        } else {
            AggregateOrderSensitivity::Insensitive
        }
    }

    fn with_beneficial_ordering(
        self: Arc<Self>,
        _: bool,
    ) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }
}

impl PartialEq for SqlAggregate {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for SqlAggregate {}

impl Hash for SqlAggregate {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for SqlAggregate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

//! Speeds up GROUP BY on one text column.
//!
//! DataFusion hashes and compares a short string as one number if it has Arrow's `Utf8View` type.
//! Only the partial aggregate sees that type, so it is never sent between nodes or spilled.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode};

use super::PhysicalNode;

pub fn group_as_views(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    match node.downcast_ref().filter(|it| groups_by_text(it)) {
        Some(aggregate) => by_views(aggregate).map(Transformed::yes),
        None => Ok(Transformed::no(node)),
    }
}

fn groups_by_text(aggregate: &AggregateExec) -> bool {
    let (keys, schema) = (aggregate.group_expr(), aggregate.schema());
    *aggregate.mode() == AggregateMode::Partial
        && *aggregate.input_order_mode() == InputOrderMode::Linear
        && aggregate.limit_options().is_none()
        && keys.is_single()
        && keys.expr().len() == 1
        && *schema.field(0).data_type() == DataType::Utf8
        && schema.field(0).metadata().is_empty()
}

fn by_views(aggregate: &AggregateExec) -> Result<PhysicalNode> {
    let (input, (key, name)) = (aggregate.input(), &aggregate.group_expr().expr()[0]);
    let view = cast(key.clone(), &input.schema(), DataType::Utf8View)?;
    let grouped = AggregateExec::try_new(
        AggregateMode::Partial,
        PhysicalGroupBy::new_single(vec![(view, name.clone())]),
        aggregate.aggr_expr().to_vec(),
        aggregate.filter_expr().to_vec(),
        input.clone(),
        aggregate.input_schema(),
    )?;
    let (before, after) = (aggregate.schema(), grouped.schema());
    let mut columns = Vec::new();
    for (index, field) in before.fields().iter().enumerate() {
        let column = Arc::new(Column::new(field.name(), index));
        let restored = cast(column, &after, field.data_type().clone())?;
        columns.push((restored, field.name().clone()));
    }
    Ok(Arc::new(ProjectionExec::try_new(
        columns,
        Arc::new(grouped),
    )?))
}

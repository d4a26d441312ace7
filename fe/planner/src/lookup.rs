//! Runs the simplest queries with no optimizer and no physical plan: those of no table, and those
//! that find a few rows of one table by its key or by an index.
//!
//! Such a query would spend most of its time being planned. Its expressions go through the same
//! steps as a plan's, one by one, so the answer is the same either way.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{Field, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Expr, FetchType, LogicalPlan, Projection, SkipType};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use freshet_exec::{ScanProvider, ScanSelection};
use freshet_functions::{prepare, to_physical};
use itertools::Itertools;

use crate::conditions::{balanced, split, substituted};
use crate::optimizer::{guard_condition, guard_value, longest_text, stored_table};

/// A constant is repeated for each row, with no limit on memory here, so it must be short.
const CONSTANT_BYTES_MAX: usize = 4 << 10;

/// The parts of a query that has the right shape, from its top down.
pub struct LookupQuery<'p> {
    /// The rows to skip, and the most to return.
    limit: (usize, usize),
    select: &'p Projection,
    aggregate: Option<&'p Aggregate>,
    condition: Option<&'p Expr>,
    /// The table, and the projection that gives its columns their names in the query.
    table: Option<(ScanProvider, &'p Projection)>,
}

impl<'p> LookupQuery<'p> {
    pub fn of(mut plan: &'p LogicalPlan) -> Option<Self> {
        let mut limit = (0, usize::MAX);
        if let LogicalPlan::Limit(node) = plan {
            let (SkipType::Literal(skipped), FetchType::Literal(Some(rows @ 1..))) =
                (node.get_skip_type().ok()?, node.get_fetch_type().ok()?)
            else {
                return None;
            };
            (limit, plan) = ((skipped, rows), &node.input);
        }
        let LogicalPlan::Projection(select) = plan else {
            return None;
        };
        let (mut aggregate, mut condition, mut below) = (None, None, &*select.input);
        if let LogicalPlan::Aggregate(node) = below
            && node.group_expr.is_empty()
            && node.aggr_expr.iter().all(|it| plain_call(it).is_some())
        {
            (aggregate, below) = (Some(node), &node.input);
        }
        if let LogicalPlan::Filter(filter) = below {
            (condition, below) = (Some(&filter.predicate), &filter.input);
        }
        let table = match below {
            LogicalPlan::EmptyRelation(none) if none.produce_one_row => None,
            LogicalPlan::Projection(names) if condition.is_some() => match &*names.input {
                LogicalPlan::TableScan(scan) => Some((stored_table(scan)?, names)),
                _ => return None,
            },
            _ => return None,
        };
        let query = Self {
            limit,
            select,
            aggregate,
            condition,
            table,
        };
        (longest_text(plan).ok()? <= CONSTANT_BYTES_MAX).then_some(query)
    }

    /// Returns the query's rows, or `None` if it is not a lookup of a few rows after all. Nothing has
    /// been evaluated in that case.
    pub async fn run(self, context: Arc<TaskContext>) -> Result<Option<RecordBatch>> {
        let options = context.session_config().options().clone();
        let calls = self.aggregate.iter().flat_map(|node| &node.aggr_expr);
        let calls = calls.filter_map(plain_call).collect_vec();
        let mut values = match self.aggregate {
            Some(_) => calls
                .iter()
                .flat_map(|it| &it.params.args)
                .cloned()
                .collect(),
            None => Vec::from_iter(self.select.expr.iter().map(|it| unaliased(it).clone())),
        };
        values.extend(self.condition.cloned());
        let (fields, schema) = self.read_stored_columns(&mut values)?;

        let mut conditions = Vec::new();
        if let Some(condition) = values.pop_if(|_| self.condition.is_some()) {
            conditions = split(prepare(condition, &schema, &options)?);
        }
        let mut rows = match &self.table {
            None => batch_of(Vec::new(), 1)?,
            Some((table, _)) => {
                let selection = ScanSelection::new(table, &conditions, &options)?;
                match selection.look_up(&fields, context).await? {
                    Some(mut batches) if batches.len() == 1 => batches.remove(0),
                    Some(batches) => concat_batches(schema.inner(), &batches)?,
                    None => return Ok(None),
                }
            }
        };
        if let Some(condition) = balanced(conditions, Expr::and).filter(|_| rows.num_rows() > 0) {
            let condition = to_physical(&guard_condition(condition), &schema, &options)?;
            let passes = condition.evaluate(&rows)?.into_array(rows.num_rows())?;
            rows = filter_record_batch(&rows, passes.as_boolean())?;
        }

        let limited = |rows: RecordBatch| {
            let skipped = self.limit.0.min(rows.num_rows());
            match self.limit.1.min(rows.num_rows() - skipped) {
                all if all == rows.num_rows() => rows,
                count => rows.slice(skipped, count),
            }
        };
        let Some(aggregate) = self.aggregate else {
            return project(values, &schema, &limited(rows), &options).map(Some);
        };
        let mut values = values.into_iter();
        let totals = calls.into_iter().map(|call| {
            let arguments = values.by_ref().take(call.params.args.len()).collect();
            total(call, arguments, &schema, &rows, &options)
        });
        let totals = limited(batch_of(totals.try_collect()?, 1)?);
        let values = self.select.expr.iter().map(|it| unaliased(it).clone());
        project(values.collect(), &aggregate.schema, &totals, &options).map(Some)
    }

    /// Makes the values read the table's own columns. Returns the positions of those that they
    /// read, and their schema.
    fn read_stored_columns(&self, values: &mut [Expr]) -> Result<(Vec<usize>, DFSchemaRef)> {
        let Some((_, names)) = self.table else {
            return Ok((Vec::new(), Arc::new(DFSchema::empty())));
        };
        let named = names.schema.fields().iter().map(|field| field.name());
        let positions: HashMap<_, _> = named.zip(0_usize..).collect();
        let read = values.iter().flat_map(Expr::column_refs);
        let fields = read.map(|column| positions[&column.name]);
        let fields = fields.sorted_unstable().dedup().collect_vec();
        for value in values {
            *value = substituted(std::mem::take(value), |column| {
                unaliased(&names.expr[positions[&column.name]]).clone()
            });
        }
        let stored = names.input.schema();
        let qualifiers = fields
            .iter()
            .map(|it| stored.qualified_field(*it).0.cloned());
        let schema = Arc::new(stored.as_arrow().project(&fields)?);
        let schema = DFSchema::from_field_specific_qualified_schema(qualifiers.collect(), &schema)?;
        Ok((fields, Arc::new(schema)))
    }
}

fn unaliased(value: &Expr) -> &Expr {
    match value {
        Expr::Alias(alias) => &alias.expr,
        other => other,
    }
}

fn plain_call(named: &Expr) -> Option<&AggregateFunction> {
    let Expr::AggregateFunction(call) = unaliased(named) else {
        return None;
    };
    let is_plain = !call.params.distinct && call.params.order_by.is_empty();
    (is_plain && call.params.filter.is_none()).then_some(call)
}

fn project(
    values: Vec<Expr>,
    schema: &DFSchemaRef,
    rows: &RecordBatch,
    options: &Arc<ConfigOptions>,
) -> Result<RecordBatch> {
    if rows.num_rows() == 0 {
        return batch_of(Vec::new(), 0);
    }
    let names = schema.fields().iter().map(|field| field.name());
    let columns: HashMap<_, _> = names.zip(rows.columns()).collect();
    let evaluate = |value: Expr| match value {
        Expr::Column(column) => Ok(columns[&column.name].clone()),
        value => {
            let value = guard_value(prepare(value, schema, options)?);
            let result = to_physical(&value, schema, options)?.evaluate(rows)?;
            result.into_array(rows.num_rows())
        }
    };
    batch_of(
        values.into_iter().map(evaluate).try_collect()?,
        rows.num_rows(),
    )
}

fn total(
    call: &AggregateFunction,
    arguments: Vec<Expr>,
    schema: &DFSchemaRef,
    rows: &RecordBatch,
    options: &Arc<ConfigOptions>,
) -> Result<ArrayRef> {
    let compile = |it| to_physical(&guard_value(prepare(it, schema, options)?), schema, options);
    let arguments: Vec<_> = arguments.into_iter().map(compile).try_collect()?;
    let built = AggregateExprBuilder::new(call.func.clone(), arguments.clone());
    let built = built.schema(schema.inner().clone()).alias(call.func.name());
    let mut accumulator = built.build()?.create_accumulator()?;
    if rows.num_rows() > 0 {
        let values = arguments
            .iter()
            .map(|it| it.evaluate(rows)?.into_array(rows.num_rows()));
        accumulator.update_batch(&values.collect::<Result<Vec<_>>>()?)?;
    }
    accumulator.evaluate()?.to_array()
}

fn batch_of(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields = columns
        .iter()
        .map(|it| Field::new("", it.data_type().clone(), true));
    let schema = Arc::new(Schema::new(fields.collect_vec()));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        schema, columns, &options,
    )?)
}

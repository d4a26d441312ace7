//! Runs the simplest queries with no optimizer and no physical plan: those of no table, and those
//! that find a few rows of one table by its key or by an index.
//!
//! Such a query would spend most of its time being planned. Its expressions go through the same
//! steps as a plan's, one by one, so the answer is the same either way.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{Field, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    AggregateUDF, Expr, FetchType, LogicalPlan, Projection, SkipType, lit,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use freshet_api::backend::BatchStream;
use freshet_exec::{ScanProvider, ScanSelection};
use freshet_functions::{prepare, to_physical};
use futures::{StreamExt, stream};
use itertools::Itertools;

use crate::binder::parameter_number;
use crate::conditions::{balanced, split, substituted};
use crate::optimizer::{guard_condition, guard_value, longest_text, stored_table};

/// A constant is repeated for each row, with no limit on memory here, so it must be short.
const CONSTANT_BYTES_MAX: usize = 4 << 10;

/// A query that has the right shape. It holds no table, so it can run again on a later snapshot.
pub struct LookupQuery {
    /// The rows to skip, and the most to return.
    limit: (usize, usize),
    /// The positions of the table's columns that are read, and their schema.
    fields: Vec<usize>,
    schema: DFSchemaRef,
    condition: Option<Expr>,
    /// The select list, or the arguments of all the aggregate calls.
    values: Vec<Expr>,
    totals: Option<LookupTotals>,
}

/// The aggregate calls of a query with no GROUP BY, and the select list that reads their results.
struct LookupTotals {
    /// Each function, with its number of arguments.
    calls: Vec<(Arc<AggregateUDF>, usize)>,
    schema: DFSchemaRef,
    select: Vec<Expr>,
}

impl LookupQuery {
    /// Returns the plan as a lookup, with the table that it reads.
    pub fn of(mut plan: &LogicalPlan) -> Option<(Self, Option<ScanProvider>)> {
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
        {
            let calls: Vec<_> = node
                .aggr_expr
                .iter()
                .map(plain_call)
                .collect::<Option<_>>()?;
            (aggregate, below) = (Some((calls, &node.schema)), &node.input);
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
        if longest_text(plan).ok()? > CONSTANT_BYTES_MAX {
            return None;
        }

        let mut values = Vec::from_iter(select.expr.iter().map(|it| unaliased(it).clone()));
        let totals = aggregate.map(|(calls, schema)| {
            let arguments = calls.iter().flat_map(|it| &it.params.args);
            LookupTotals {
                calls: calls
                    .iter()
                    .map(|it| (it.func.clone(), it.params.args.len()))
                    .collect(),
                schema: schema.clone(),
                select: std::mem::replace(&mut values, arguments.cloned().collect()),
            }
        });
        values.extend(condition.cloned());
        let (fields, schema) = match &table {
            Some((_, names)) => read_stored_columns(names, &mut values).ok()?,
            None => (Vec::new(), Arc::new(DFSchema::empty())),
        };
        let query = Self {
            limit,
            fields,
            schema,
            condition: values.pop_if(|_| condition.is_some()),
            values,
            totals,
        };
        Some((query, table.map(|(table, _)| table)))
    }

    /// Returns the query's rows, or `None` if it is not a lookup of a few rows after all. Nothing
    /// has been evaluated in that case.
    pub async fn run(
        &self,
        table: Option<&ScanProvider>,
        parameters: &[ScalarValue],
        context: Arc<TaskContext>,
    ) -> Result<Option<BatchStream>> {
        let options = context.session_config().options().clone();
        let compiler = ExpressionCompiler {
            schema: &self.schema,
            parameters,
            options: &options,
        };
        let mut conditions = Vec::new();
        if let Some(condition) = &self.condition {
            conditions = split(compiler.prepare(condition)?);
        }
        let mut rows = match table {
            None => batch_of(Vec::new(), 1)?,
            Some(table) => {
                let selection = ScanSelection::new(table, &conditions, &options)?;
                match selection.look_up(&self.fields, context).await? {
                    Some(mut batches) if batches.len() == 1 => batches.remove(0),
                    Some(batches) => concat_batches(self.schema.inner(), &batches)?,
                    None => return Ok(None),
                }
            }
        };
        if let Some(condition) = balanced(conditions, Expr::and).filter(|_| rows.num_rows() > 0) {
            let condition = to_physical(&guard_condition(condition), &self.schema, &options)?;
            let passes = condition.evaluate(&rows)?.into_array(rows.num_rows())?;
            if passes.as_boolean().true_count() < rows.num_rows() {
                rows = filter_record_batch(&rows, passes.as_boolean())?;
            }
        }
        let rows = self.results(compiler, rows)?;
        Ok(Some(
            stream::iter((rows.num_rows() > 0).then_some(Ok(rows))).boxed(),
        ))
    }

    fn results(&self, compiler: ExpressionCompiler, rows: RecordBatch) -> Result<RecordBatch> {
        let limited = |rows: RecordBatch| {
            let skipped = self.limit.0.min(rows.num_rows());
            match self.limit.1.min(rows.num_rows() - skipped) {
                all if all == rows.num_rows() => rows,
                count => rows.slice(skipped, count),
            }
        };
        let Some(LookupTotals {
            calls,
            schema,
            select,
        }) = &self.totals
        else {
            return compiler.project(&self.values, &limited(rows));
        };
        let mut arguments = &self.values[..];
        let totals = calls.iter().map(|(function, count)| {
            let own = arguments
                .split_off(..*count)
                .expect("each call has its arguments");
            compiler.total(function, own, &rows)
        });
        let totals = limited(batch_of(totals.try_collect()?, 1)?);
        ExpressionCompiler { schema, ..compiler }.project(select, &totals)
    }
}

/// Compiles and evaluates expressions over rows of one schema.
#[derive(Clone, Copy)]
struct ExpressionCompiler<'a> {
    schema: &'a DFSchemaRef,
    parameters: &'a [ScalarValue],
    options: &'a Arc<ConfigOptions>,
}

impl ExpressionCompiler<'_> {
    fn prepare(self, value: &Expr) -> Result<Expr> {
        let filled = value.clone().transform_up(|part| {
            Ok(match &part {
                Expr::Placeholder(it) => {
                    Transformed::yes(lit(self.parameters[parameter_number(&it.id)].clone()))
                }
                _ => Transformed::no(part),
            })
        });
        prepare(filled?.data, self.schema, self.options)
    }

    fn compile(self, value: &Expr) -> Result<Arc<dyn PhysicalExpr>> {
        to_physical(
            &guard_value(self.prepare(value)?),
            self.schema,
            self.options,
        )
    }

    fn project(self, values: &[Expr], rows: &RecordBatch) -> Result<RecordBatch> {
        if rows.num_rows() == 0 {
            return batch_of(Vec::new(), 0);
        }
        let names = self.schema.fields().iter().map(|field| field.name());
        let columns: BTreeMap<_, _> = names.zip(rows.columns()).collect();
        let evaluate = |value: &Expr| match value {
            Expr::Column(column) => Ok(columns[&column.name].clone()),
            value => self
                .compile(value)?
                .evaluate(rows)?
                .into_array(rows.num_rows()),
        };
        batch_of(values.iter().map(evaluate).try_collect()?, rows.num_rows())
    }

    fn total(
        self,
        function: &Arc<AggregateUDF>,
        arguments: &[Expr],
        rows: &RecordBatch,
    ) -> Result<ArrayRef> {
        let arguments: Vec<_> = arguments.iter().map(|it| self.compile(it)).try_collect()?;
        let built = AggregateExprBuilder::new(function.clone(), arguments.clone());
        let built = built
            .schema(self.schema.inner().clone())
            .alias(function.name());
        let mut accumulator = built.build()?.create_accumulator()?;
        if rows.num_rows() > 0 {
            let values = arguments
                .iter()
                .map(|it| it.evaluate(rows)?.into_array(rows.num_rows()));
            accumulator.update_batch(&values.collect::<Result<Vec<_>>>()?)?;
        }
        accumulator.evaluate()?.to_array()
    }
}

/// Makes the values read the table's own columns, to which `names` gives their names in the query.
/// Returns the positions of those that they read, and their schema.
fn read_stored_columns(
    names: &Projection,
    values: &mut [Expr],
) -> Result<(Vec<usize>, DFSchemaRef)> {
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

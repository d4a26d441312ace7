//! Finds the subplans whose rows must be computed into temporary tables before the query runs.
//!
//! A plan can hold the same subplan twice: a common table expression that is named twice, or the
//! outer rows of a correlated subquery. If two runs could give different rows, as with `RAND()` or
//! a LIMIT, the two readers would disagree. So [`share_subplans`] makes it run once. A recursive
//! common table expression always gets a temporary table. [`crate::QueryPlan`] fills the tables.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, WindowFrameUnits, WindowFunctionDefinition,
};
use freshet_exec::TemporaryTable;

use crate::error::Result;
use crate::nodes;

/// Scans of temporary tables are named as if they were in this database, which identifies them.
const TEMPORARY: &str = "temporary";

/// A temporary table, and the query that fills it.
#[derive(Clone)]
pub struct MaterializedTable {
    pub name: String,
    pub table: TemporaryTable,
    pub query: LogicalPlan,
    pub recursion: Option<RecursiveStep>,
}

/// The part of a recursive table's query that runs again and again.
#[derive(Clone)]
pub struct RecursiveStep {
    /// The work table, which holds the rows that the last step added.
    pub latest: TemporaryTable,
    /// The plan that reads `latest`.
    pub scan: LogicalPlan,
    pub step: LogicalPlan,
    pub steps_max: u64,
    /// No more steps are taken once the table has this many rows.
    pub rows_max: usize,
}

impl MaterializedTable {
    pub fn plans_mut(&mut self) -> impl Iterator<Item = &mut LogicalPlan> {
        let step = self.recursion.as_mut().map(|it| &mut it.step);
        [&mut self.query].into_iter().chain(step)
    }
}

/// Creates an empty table with the columns of `like`, and a plan that reads it.
pub fn temporary_table(name: &str, like: &LogicalPlan) -> Result<(TemporaryTable, LogicalPlan)> {
    let fields = like.schema().fields().iter();
    let fields = fields.map(|field| Field::clone(field).with_nullable(true));
    let table = TemporaryTable::new(Arc::new(Schema::new(fields.collect::<Vec<_>>())));
    let source = provider_as_source(table.provider()?);
    let name = TableReference::partial(TEMPORARY, name);
    let scan = LogicalPlanBuilder::scan(name, source, None)?.build()?;
    let columns = scan.schema().columns().into_iter();
    let columns = columns.map(|column| nodes::named(column.clone().into(), &column));
    Ok((table, nodes::project(scan, columns.collect())?))
}

/// Whether `node` scans a temporary table. Such a table exists only on this frontend.
pub fn reads_temporary_table(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::TableScan(scan) if scan.table_name.schema() == Some(TEMPORARY))
}

/// Whether running the plan twice gives the same rows.
pub fn is_repeatable(plan: &LogicalPlan) -> Result<bool> {
    Ok(!plan.exists(|node| Ok(is_nondeterministic(node)))?)
}

/// Whether a node's result depends on chance, or on the order in which its rows arrive.
pub fn is_nondeterministic(node: &LogicalPlan) -> bool {
    // Even a sum depends on the order, if it is of DOUBLEs.
    let is_exact = |field: &Arc<Field>| !field.data_type().is_floating();
    let ignores_order = |name: &str, result: &Arc<Field>| {
        matches!(
            name,
            "count" | "min" | "max" | "bit_and" | "bit_or" | "bit_xor"
        ) || matches!(name, "sum" | "avg") && is_exact(result)
    };
    let depends_on_order = |(call, result): (&Expr, &Arc<Field>)| match call.clone().unalias() {
        Expr::AggregateFunction(call) => !ignores_order(call.func.name(), result),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                let frame = &call.params.window_frame;
                let is_whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
                let splits_ties = frame.units == WindowFrameUnits::Rows && !is_whole;
                splits_ties || !ignores_order(function.name(), result)
            }
            other => !matches!(
                other.name(),
                "rank" | "dense_rank" | "percent_rank" | "cume_dist"
            ),
        },
        _ => false,
    };
    let calls = match node {
        LogicalPlan::Limit(_) => return true,
        LogicalPlan::Aggregate(aggregate) => &aggregate.aggr_expr[..],
        LogicalPlan::Window(window) => &window.window_expr,
        _ => &[],
    };
    let results = node.schema().fields().iter().rev();
    let walk = node.apply_expressions(|expr| {
        Ok(match expr.is_volatile() {
            true => TreeNodeRecursion::Stop,
            false => TreeNodeRecursion::Continue,
        })
    });
    calls.iter().rev().zip(results).any(depends_on_order)
        || matches!(walk, Ok(TreeNodeRecursion::Stop))
}

/// Replaces each nondeterministic node that would run more than once with a temporary table.
/// Returns those tables together with the `recursive` ones, ordered so that each reads only earlier
/// ones.
pub fn share_subplans(
    recursive: Vec<MaterializedTable>,
    plan: LogicalPlan,
) -> Result<(Vec<MaterializedTable>, LogicalPlan)> {
    let mut sharing = SubplanSharing::default();
    sharing.count(&plan, 1, None)?;
    for table in &recursive {
        sharing.count(&table.query, 1, None)?;
        if let Some(recursion) = &table.recursion {
            sharing.count(&recursion.step, 2, Some(&recursion.scan))?;
        }
    }
    if sharing.runs.values().all(|(runs, _)| *runs == 1) {
        return Ok((recursive, plan));
    }
    for mut table in recursive {
        for plan in table.plans_mut() {
            *plan = sharing.replace(std::mem::take(plan))?;
        }
        sharing.tables.push(table);
    }
    let plan = sharing.replace(plan)?;
    Ok((sharing.tables, plan))
}

#[derive(Default)]
struct SubplanSharing {
    /// How often each nondeterministic node would run. A copy of the node is kept, so that no other
    /// node can reuse the address that identifies it.
    runs: HashMap<*const LogicalPlan, (usize, LogicalPlan)>,
    scans: HashMap<*const LogicalPlan, LogicalPlan>,
    tables: Vec<MaterializedTable>,
}

/// Identifies a node by the address of its first input, which all copies of the node share.
pub fn node_identity(node: &LogicalPlan) -> Option<*const LogicalPlan> {
    node.inputs().first().copied().map(std::ptr::from_ref)
}

impl SubplanSharing {
    /// Counts `runs` more runs of each nondeterministic node in `plan`. A node that reads
    /// `changing`, the work table of a recursion, is not counted, since it has to run again each
    /// time.
    fn count(
        &mut self,
        plan: &LogicalPlan,
        runs: usize,
        changing: Option<&LogicalPlan>,
    ) -> Result<()> {
        plan.apply(|node| {
            let is_changing = |it: &LogicalPlan| Ok(changing.is_some_and(|scan| scan == it));
            if !is_nondeterministic(node) || changing.is_some() && node.exists(is_changing)? {
                return Ok(TreeNodeRecursion::Continue);
            }
            let identity = node_identity(node).expect("a nondeterministic node has an input");
            let (total, _) = (self.runs.entry(identity)).or_insert_with(|| (0, node.clone()));
            *total += runs;
            Ok(match *total == runs {
                true => TreeNodeRecursion::Continue,
                false => TreeNodeRecursion::Jump,
            })
        })?;
        Ok(())
    }

    #[recursive::recursive]
    fn replace(&mut self, node: LogicalPlan) -> Result<LogicalPlan> {
        let is_shared = |identity: &_| self.runs.get(identity).is_some_and(|(runs, _)| *runs > 1);
        let shared = node_identity(&node).filter(is_shared);
        if let Some(scan) = shared.and_then(|identity| self.scans.get(&identity)) {
            return Ok(scan.clone());
        }
        let query = node.map_children(|input| {
            let replaced = self.replace(input);
            replaced
                .map(Transformed::yes)
                .map_err(|it| freshet_functions::external(it.0))
        });
        let query = query?.data;
        let Some(identity) = shared else {
            return Ok(query);
        };
        let name = format!("subquery {}", self.scans.len() + 1);
        let (table, scan) = temporary_table(&name, &query)?;
        self.tables.push(MaterializedTable {
            name,
            table,
            query,
            recursion: None,
        });
        self.scans.insert(identity, scan.clone());
        Ok(scan)
    }
}

//! What the optimizer knows of the sizes of a plan's scans, and what it guesses beyond that.
//!
//! An estimate only chooses between plans that give the same rows, so a wrong one costs time and
//! never changes an answer.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, Filter, LogicalPlan, Operator, TableScan,
};
use freshet_exec::{ScanProvider, ScanSelection, ScanSize, widens_exactly};
use freshet_types::ColumnId;

/// The rows of a table that gives no count, such as a system table.
const UNCOUNTED_ROWS: f64 = 1000.0;
/// The shares of rows that are guessed to pass a condition which no backend has sampled.
const EQUAL_SHARE: f64 = 0.1;
const UNEQUAL_SHARE: f64 = 0.9;
const OTHER_SHARE: f64 = 0.3;

/// A scan of a stored table, with its estimated size.
pub(super) struct SizedScan {
    pub selection: ScanSelection,
    pub size: ScanSize,
}

/// The stored column whose values a column of a plan shows.
#[derive(Clone, Copy)]
pub(super) struct ColumnSource<'s> {
    pub scan: &'s SizedScan,
    pub column: ColumnId,
}

/// A reference can occur twice in a plan, with different filters.
type ScanIdentity = (usize, Vec<Expr>);

pub(super) struct ScanStatistics(HashMap<ScanIdentity, SizedScan>);

impl ScanStatistics {
    /// Asks the backends about each scan. Conditions must have been pushed down.
    pub async fn gather(plan: &LogicalPlan, options: &Arc<ConfigOptions>) -> Result<Self> {
        let mut scans = HashMap::new();
        plan.apply(|node| {
            if let LogicalPlan::TableScan(scan) = node
                && let Some(provider) = stored_table(scan)
            {
                let selection = ScanSelection::new(&provider, &scan.filters, options)?;
                scans.insert(identity(scan), selection);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let (identities, selections): (Vec<_>, Vec<_>) = scans.into_iter().unzip();
        let sizes = freshet_exec::estimate(&selections).await?;
        let scans = selections.into_iter().zip(sizes);
        let scans = scans.map(|(selection, size)| SizedScan { selection, size });
        Ok(Self(identities.into_iter().zip(scans).collect()))
    }

    fn of(&self, scan: &TableScan) -> Option<&SizedScan> {
        self.0.get(&identity(scan))
    }

    /// The tablets that the scans read before any join prunes them, and the rows that they read.
    pub fn tablets_and_rows(&self) -> (f64, f64) {
        let sizes = self.0.values().map(|scan| &scan.size);
        sizes.fold((0.0, 0.0), |sum, it| (sum.0 + it.tablets, sum.1 + it.read))
    }

    /// Returns the rows that a scan reads from backends, and those that pass its filters.
    pub fn scan_rows(&self, scan: &TableScan) -> (f64, f64) {
        if let Some(SizedScan { size, .. }) = self.of(scan) {
            return (size.read, size.kept);
        }
        let statistics = source_as_provider(&scan.source).ok();
        let statistics = statistics.and_then(|table| table.statistics());
        let rows = statistics.and_then(|it| it.num_rows.get_value().copied());
        (0.0, rows.map_or(UNCOUNTED_ROWS, |rows| rows as f64))
    }

    /// Returns the share of its input that a filter keeps. The conditions that a scan just below it
    /// passes to the backends are already counted in that scan's rows.
    pub fn filter_share(&self, filter: &Filter) -> f64 {
        let scan = match &*filter.input {
            LogicalPlan::TableScan(scan) => self.of(scan),
            _ => None,
        };
        let is_counted = |it: &&Expr| scan.is_some_and(|s| s.selection.provider().filters_by(it));
        let conditions = split_conjunction(&filter.predicate).into_iter();
        conditions.filter(|it| !is_counted(it)).map(share).product()
    }

    /// Follows a value down to the scan that it is copied from, through the nodes that a join's
    /// keys can prune.
    pub fn source(&self, value: &Expr, mut plan: &LogicalPlan) -> Option<ColumnSource<'_>> {
        let mut column = shown_column(value, plan)?;
        loop {
            plan = match plan {
                LogicalPlan::TableScan(scan) => {
                    let scan = self.of(scan)?;
                    let column = scan.selection.provider().column_id(&column.name)?;
                    return Some(ColumnSource { scan, column });
                }
                LogicalPlan::Projection(list) => {
                    let item = &list.expr[list.schema.maybe_index_of_column(column)?];
                    column = shown_column(item, &list.input)?;
                    &list.input
                }
                LogicalPlan::Filter(_) | LogicalPlan::Join(_) | LogicalPlan::Aggregate(_) => {
                    let mut inputs = plan.inputs().into_iter();
                    inputs.find(|input| input.schema().has_column(column))?
                }
                _ => return None,
            };
        }
    }
}

pub fn stored_table(scan: &TableScan) -> Option<ScanProvider> {
    let provider = source_as_provider(&scan.source).ok()?;
    provider.downcast_ref::<ScanProvider>().cloned()
}

fn identity(scan: &TableScan) -> ScanIdentity {
    (Arc::as_ptr(&scan.source).addr(), scan.filters.clone())
}

/// Returns the column that an expression shows, perhaps as a wider exact number.
pub fn shown_column<'e>(value: &'e Expr, input: &LogicalPlan) -> Option<&'e Column> {
    match value {
        Expr::Column(column) => Some(column),
        Expr::Alias(alias) => shown_column(&alias.expr, input),
        Expr::Cast(cast) => {
            let from = cast.expr.get_type(input.schema()).ok()?;
            shown_column(&cast.expr, input)
                .filter(|_| widens_exactly(&from, cast.field.data_type()))
        }
        _ => None,
    }
}

/// Guesses the share of rows that pass a condition.
#[recursive::recursive]
pub(super) fn share(condition: &Expr) -> f64 {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => share(left) * share(right),
            Operator::Or => (share(left) + share(right)).min(1.0),
            Operator::Eq | Operator::IsNotDistinctFrom => EQUAL_SHARE,
            Operator::NotEq | Operator::IsDistinctFrom => UNEQUAL_SHARE,
            _ => OTHER_SHARE,
        },
        Expr::Like(like) if like.negated => UNEQUAL_SHARE,
        Expr::InList(list) if list.negated => UNEQUAL_SHARE,
        Expr::Like(_) | Expr::IsNull(_) => EQUAL_SHARE,
        Expr::IsNotNull(_) | Expr::Not(_) => UNEQUAL_SHARE,
        Expr::Literal(..) => 1.0,
        _ => OTHER_SHARE,
    }
}

//! The operators that keep their rows in a table. The operators above one read that table.

use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, lit};
use freshet_functions::exact_sum;

use super::operator::{Search, SharedOperator};
use super::relations::values;
use super::step::PlanStep;
use super::{TableShape, ViewTable};
use crate::column_names::label;
use crate::error::Result;
use crate::functions::AGGREGATES;
use crate::nodes;

/// The fewest rows that a [`TopRows`] holds beyond those that it must.
const SPARE_ROWS_MIN: usize = 256;

pub struct StatefulOperator {
    pub table: ViewTable,
    pub kind: StatefulKind,
    pub input: SharedOperator,
    /// The scan of the whole table.
    pub stored: SharedOperator,
    pub key: Option<Vec<usize>>,
}

pub enum StatefulKind {
    /// Holds its input's rows as they are.
    Copy,
    Totals(GroupTotals),
    Groups(RecomputedGroups),
    Top(TopRows),
}

/// Holds a row for each group, which is adjusted by the group's changes.
pub struct GroupTotals {
    pub keys: Vec<Column>,
    /// The first counts the group's rows.
    pub measures: Vec<Measure>,
    /// Finds the rows of the groups that have lost their least or greatest value. It is set only if
    /// some measure is one of those.
    pub search: Option<Search>,
}

pub struct Measure {
    pub kind: MeasureKind,
    /// `None` counts rows.
    pub argument: Option<Column>,
    pub column: Column,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MeasureKind {
    Count,
    Sum,
    /// A sum of DOUBLEs, as the text that `exact_sum` gives.
    ExactSum,
    Min,
    Max,
}

/// Holds the result of some steps that treat each group on its own. A group that has changed is
/// computed again from all its rows.
pub struct RecomputedGroups {
    pub keys: Vec<Column>,
    pub steps: Vec<PlanStep>,
    /// The names of the keys in the result.
    pub stored_keys: Vec<Column>,
    pub search: Search,
}

/// Holds the first rows of its input: at least `rows` of them, or else all. The spare ones take the
/// place of those that are deleted, so the input is read again only when they have run out.
pub struct TopRows {
    pub order: Vec<SortExpr>,
    pub rows: usize,
}

impl StatefulOperator {
    pub fn shape(&self) -> TableShape {
        let fields = self.stored.shape.schema().iter();
        let columns = fields.map(|(table, field)| {
            let name = label(&Column::from((table, field))).to_owned();
            (name, field.data_type().clone())
        });
        TableShape {
            columns: columns.collect(),
            key: self.key.clone(),
        }
    }
}

impl GroupTotals {
    pub fn compute(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let calls = self.measures.iter().map(|measure| {
            let argument = measure.argument.clone().map_or(lit(1_i64), Expr::Column);
            nodes::named(measure.kind.call(argument), &measure.column)
        });
        nodes::aggregate(rows, values(&self.keys), calls.collect())
    }
}

impl MeasureKind {
    pub fn function(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Sum | Self::ExactSum => "sum",
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    pub fn call(self, argument: Expr) -> Expr {
        match self {
            Self::ExactSum => exact_sum().call(vec![argument]),
            _ => AGGREGATES[self.function()].call(vec![argument]),
        }
    }

    pub fn is_extreme(self) -> bool {
        matches!(self, Self::Min | Self::Max)
    }
}

impl RecomputedGroups {
    pub fn compute(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        self.steps.iter().try_fold(rows, |rows, it| it.apply(rows))
    }
}

impl TopRows {
    /// How many rows are held after the input has been read.
    pub fn capacity(&self) -> usize {
        self.rows + self.rows.max(SPARE_ROWS_MIN)
    }

    pub fn fill(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let (order, skip, fetch) = (self.order.clone(), 0, Some(self.capacity()));
        PlanStep::Limit { order, skip, fetch }.apply(rows)
    }
}

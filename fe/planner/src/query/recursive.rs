//! WITH RECURSIVE: a first query, and steps that are run on the newest rows until they give none.

use std::cell::Cell;
use std::ops::ControlFlow;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::common::{JoinType, ScalarValue};
use datafusion::logical_expr::LogicalPlan;
use freshet_syntax::Source;
use freshet_types::{ClusterVersion, bail};
use sqlparser::ast::{Cte, SetExpr, SetOperator, SetQuantifier, TableFactor, Visit, Visitor};

use super::sets::union;
use super::{apply_limit, limit_of};
use crate::binder::Binder;
use crate::error::{Result, unsupported};
use crate::materialize::{Materialized, Recursion, temporary_table};
use crate::nodes;
use crate::scope::{Definitions, Named, Rows, Surroundings, WorkTable};
use crate::subquery::outer_references;
use crate::typed::Typed;

/// The parts of a recursive query.
struct Parts<'a> {
    first: &'a SetExpr,
    steps: Vec<&'a SetExpr>,
    is_distinct: bool,
}

/// Whether a query names a table that is called `name`.
pub fn names_table(query: &impl Visit, name: &str) -> bool {
    struct Search<'a>(&'a str);
    impl Visitor for Search<'_> {
        type Break = ();

        fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
            match Source::of(factor) {
                Ok(Some(Source::Table { name, .. }))
                    if name.database.is_none() && name.name == self.0 =>
                {
                    ControlFlow::Break(())
                }
                _ => ControlFlow::Continue(()),
            }
        }
    }
    query.visit(&mut Search(name)).is_break()
}

impl Binder<'_> {
    /// `before` has the tables that its query can see.
    pub(super) fn recursive(&mut self, cte: &Cte, before: Definitions) -> Result<Rows> {
        (self.environment.require_version)(ClusterVersion::V2, "WITH RECURSIVE")?;
        let (name, parts) = (&cte.alias.name.value, Parts::of(cte)?);
        let enclosing_reads = work_tables_read(before);
        let first = self.within(cte, before, |binder, around| {
            binder.body(parts.first, around)
        })?;
        let mut types: Vec<_> = first.columns.iter().map(|it| widened(&it.value)).collect();
        // A column that starts as NULL takes its type from the steps.
        if types.iter().any(DataType::is_null) {
            let first = self.converted(first.clone(), &types)?;
            let scan = temporary_table(name, &first.plan)?.1;
            for step in self.steps(cte, before, &parts, &first, &scan)? {
                for (known, column) in types.iter_mut().zip(&step.columns) {
                    if known.is_null() {
                        *known = widened(&column.value);
                    }
                }
            }
        }
        let mut first = self.converted(first, &types)?;
        let (table, all) = temporary_table(name, &first.plan)?;
        let (latest, scan) = temporary_table(&format!("{name}, last step"), &first.plan)?;
        let mut steps = Vec::new();
        for step in self.steps(cte, before, &parts, &first, &scan)? {
            let values = self.converted(step, &types)?.plan;
            let names = nodes::columns(&values)
                .into_iter()
                .zip(all.schema().columns());
            let names = names.map(|(value, column)| nodes::named(value, &column));
            steps.push(nodes::project(values, names.collect())?);
        }
        let mut step = union(steps)?;
        if parts.is_distinct {
            first.plan = self.distinct(first.plan)?;
            step = self.match_rows(step, all.clone(), JoinType::LeftAnti, false)?;
        }
        // It is filled once, before any row of an enclosing query is known.
        if !outer_references(&first.plan).is_empty()
            || !outer_references(&step).is_empty()
            || work_tables_read(before) > enclosing_reads
        {
            return unsupported("A recursive table that reads an outer query's row");
        }

        let limit = cte.query.limit_clause.as_ref();
        let (skipped, rows) = limit.map(limit_of).transpose()?.unwrap_or_default();
        let depth = self
            .environment
            .variables
            .system("cte_max_recursion_depth")?;
        let ScalarValue::UInt64(Some(steps_max)) = depth else {
            unreachable!("the variable is an unsigned number");
        };
        self.materialized.push(Materialized {
            name: name.clone(),
            table,
            query: first.plan,
            recursion: Some(Recursion {
                latest,
                scan,
                step,
                steps_max,
                rows_max: rows.map_or(usize::MAX, |rows| skipped + rows),
            }),
        });
        Ok(Rows {
            plan: limit.map_or(Ok(all.clone()), |limit| apply_limit(all, limit))?,
            columns: first.columns,
        })
    }

    /// Binds each step, in which the table's own name means `scan`.
    fn steps(
        &mut self,
        cte: &Cte,
        before: Definitions,
        parts: &Parts,
        first: &Rows,
        scan: &LogicalPlan,
    ) -> Result<Vec<Rows>> {
        let mut steps = Vec::new();
        for step in &parts.steps {
            let work_table = WorkTable {
                rows: Rows {
                    plan: scan.clone(),
                    columns: first.columns.clone(),
                },
                is_read: Cell::new(false),
            };
            let before = Definitions {
                work_table: Some(&work_table),
                ..before
            };
            let rows = self.within(cte, before, |binder, around| binder.body(step, around))?;
            if rows.columns.len() != first.columns.len() {
                return super::sets::column_counts_differ();
            }
            steps.push(rows);
        }
        Ok(steps)
    }

    /// Binds a part of a table's query, which may have a WITH of its own.
    fn within(
        &mut self,
        cte: &Cte,
        before: Definitions,
        bind: impl FnOnce(&mut Self, Surroundings) -> Result<Rows>,
    ) -> Result<Rows> {
        self.with(&cte.query, before.surroundings(), |binder, around| {
            binder.nested(1, |binder| bind(binder, around))
        })
    }

    fn converted(&mut self, rows: Rows, types: &[DataType]) -> Result<Rows> {
        let columns = rows.columns.into_iter().zip(types);
        let columns = columns.map(|(column, data_type)| {
            let expr = column.value.convert(data_type).expr;
            Named::new(column.name, Typed::new(expr, data_type.clone()))
        });
        self.rename(rows.plan, columns.collect())
    }
}

fn work_tables_read(within: Definitions) -> usize {
    let enclosing = std::iter::successors(within.around.definitions, |it| it.around.definitions);
    let tables = enclosing.filter_map(|with| with.work_table);
    tables.filter(|table| table.is_read.get()).count()
}

/// As in MySQL, the first query gives the types. Numbers have room to grow.
fn widened(first: &Typed) -> DataType {
    match first.data_type() {
        small if small.is_signed_integer() || *small == DataType::Boolean => DataType::Int64,
        DataType::Decimal128(_, scale) => DataType::Decimal128(DECIMAL128_MAX_PRECISION, *scale),
        other => other.clone(),
    }
}

impl<'a> Parts<'a> {
    fn of(cte: &'a Cte) -> Result<Self> {
        let name = &cte.alias.name.value;
        if cte.query.order_by.is_some() {
            return unsupported("ORDER BY in a recursive table");
        }
        let (mut first, mut operands) = (&*cte.query.body, Vec::new());
        while let SetExpr::Query(inner) = first
            && (inner.with.is_none() && inner.order_by.is_none() && inner.limit_clause.is_none())
        {
            first = &inner.body;
        }
        while let SetExpr::SetOperation {
            left,
            op: SetOperator::Union,
            set_quantifier,
            right,
        } = first
        {
            operands.push((&**left, *set_quantifier != SetQuantifier::All, &**right));
            first = left;
        }
        let count = operands
            .iter()
            .take_while(|(.., it)| names_table(*it, name));
        let steps = &operands[..count.count()];
        match steps.last() {
            Some((first, ..)) if !names_table(*first, name) => Ok(Self {
                first,
                steps: steps.iter().rev().map(|(.., step)| *step).collect(),
                is_distinct: steps.iter().any(|(_, is_distinct, _)| *is_distinct),
            }),
            _ => bail!(
                Invalid,
                "Recursive Common Table Expression '{name}' should be a UNION of one or more \
                 non-recursive query blocks followed by one or more recursive ones"
            ),
        }
    }
}

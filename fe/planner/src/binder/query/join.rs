//! Binds joins, and works out which column names are visible after them.

use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, lit};
use freshet_types::bail;
use itertools::Itertools;
use sqlparser::ast::{JoinConstraint, JoinOperator, TableWithJoins};

use crate::binder::Binder;
use crate::binder::expression::{coalesce, compare};
use crate::binder::scope::{BoundRelation, ClauseScope, NamedColumn, QueryClause, QueryContext};
use crate::conditions::balanced;
use crate::error::{Result, unsupported};
use crate::{ColumnBinding, nodes};

impl Binder<'_> {
    pub(super) fn bind_joined_tables(
        &mut self,
        tables: &TableWithJoins,
        context: QueryContext,
    ) -> Result<BoundRelation> {
        self.nested(1 + tables.joins.len(), |binder| {
            let mut rows = binder.bind_table_factor(&tables.relation, context)?;
            for join in &tables.joins {
                use JoinOperator::*;
                let (kind, constraint) = match &join.join_operator {
                    Join(on) | Inner(on) | CrossJoin(on) => (JoinType::Inner, on),
                    Left(on) | LeftOuter(on) => (JoinType::Left, on),
                    Right(on) | RightOuter(on) => (JoinType::Right, on),
                    FullOuter(on) => (JoinType::Full, on),
                    Semi(on) | LeftSemi(on) => (JoinType::LeftSemi, on),
                    Anti(on) | LeftAnti(on) => (JoinType::LeftAnti, on),
                    RightSemi(on) => (JoinType::RightSemi, on),
                    RightAnti(on) => (JoinType::RightAnti, on),
                    _ => return unsupported(join),
                };
                let other = binder.bind_table_factor(&join.relation, context)?;
                rows = binder.bind_join(rows, other, kind, constraint, context)?;
            }
            Ok(rows)
        })
    }

    pub(super) fn bind_join(
        &mut self,
        mut left: BoundRelation,
        mut right: BoundRelation,
        kind: JoinType,
        constraint: &JoinConstraint,
        context: QueryContext,
    ) -> Result<BoundRelation> {
        check_tables_differ(&left.columns, &right.columns)?;
        let shared = shared_columns(&left.columns, &right.columns, constraint)?;
        for &(one, _) in &shared {
            self.catalog
                .note_binding(&left.columns[one].name, ColumnBinding::Shared);
        }
        let condition = match constraint {
            JoinConstraint::On(condition) => {
                let both = [&left.columns[..], &right.columns].concat();
                let scope = ClauseScope::new(QueryClause::On, &both, context);
                self.bind_expression(condition, &scope)?.into_boolean()
            }
            JoinConstraint::None if kind != JoinType::Inner => {
                bail!(Syntax, "An outer, semi or anti join needs ON or USING")
            }
            _ => {
                let equalities = shared.iter().map(|&(one, other)| {
                    let (one, other) = (&left.columns[one].value, &right.columns[other].value);
                    compare(one.clone(), Operator::Eq, other.clone())
                });
                balanced(equalities.try_collect()?, Expr::and).unwrap_or(lit(true))
            }
        };
        let plan = self.join_plans(left.plan, right.plan, kind, condition)?;

        let (mut columns, mut computed) = (Vec::new(), Vec::new());
        match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => right.columns.clear(),
            JoinType::RightSemi | JoinType::RightAnti => left.columns.clear(),
            _ => {
                for (one, other) in shared {
                    let (one, other) = (&mut left.columns[one], &mut right.columns[other]);
                    (one.merged, other.merged) = (true, true);
                    let value = match kind {
                        JoinType::Right => other.value.clone(),
                        JoinType::Full => {
                            let either = coalesce(vec![one.value.clone(), other.value.clone()]);
                            let column = self.fresh_column(&one.name);
                            computed.push(nodes::named(either.expr.clone(), &column));
                            either.read_from(column)
                        }
                        _ => one.value.clone(),
                    };
                    columns.push(NamedColumn::new(&one.name, value));
                }
            }
        }
        columns.extend(left.columns.into_iter().chain(right.columns));
        Ok(BoundRelation {
            plan: nodes::extend(plan, computed)?,
            columns,
        })
    }

    fn join_plans(
        &mut self,
        mut left: LogicalPlan,
        mut right: LogicalPlan,
        kind: JoinType,
        condition: Expr,
    ) -> Result<LogicalPlan> {
        if kind == JoinType::Inner {
            let pairs = nodes::join(left, right, kind, Vec::new())?;
            return self.filter(pairs, condition);
        }
        for column in condition.column_refs().into_iter().sorted() {
            let Some(inputs) = self.subquery_inputs(column) else {
                continue;
            };
            let reads = |side: &LogicalPlan| inputs.iter().any(|one| side.schema().has_column(one));
            let result = Expr::Column(column.clone());
            match (reads(&left), reads(&right)) {
                (_, false) => left = self.join_subqueries(left, [&result])?,
                (false, _) => right = self.join_subqueries(right, [&result])?,
                _ => return unsupported("A subquery on both sides of an outer join, in its ON,"),
            }
        }
        nodes::join(left, right, kind, vec![condition])
    }
}

fn check_tables_differ(left: &[NamedColumn], right: &[NamedColumn]) -> Result<()> {
    let tables = |columns| {
        <[NamedColumn]>::iter(columns)
            .filter_map(|column| Some((column.database.as_ref(), column.table.as_ref()?)))
            .dedup()
    };
    for (database, table) in tables(right) {
        let clashes = |(other_database, other): (Option<&String>, &String)| {
            other == table && database.zip(other_database).is_none_or(|(a, b)| a == b)
        };
        if tables(left).any(clashes) {
            bail!(DuplicateAlias, "Not unique table/alias: '{table}'");
        }
    }
    Ok(())
}

/// Returns the left and right positions of each pair of columns that USING or NATURAL joins on.
fn shared_columns(
    left: &[NamedColumn],
    right: &[NamedColumn],
    constraint: &JoinConstraint,
) -> Result<Vec<(usize, usize)>> {
    let is_shown = |column: &&NamedColumn| !column.hidden && !column.merged;
    let names: Vec<&str> = match constraint {
        JoinConstraint::Using(names) => {
            let mut plain = Vec::new();
            for name in names {
                match name.0.as_slice() {
                    [part] if let Some(part) = part.as_ident() => plain.push(part.value.as_str()),
                    _ => bail!(Syntax, "USING takes plain column names, not {name}"),
                }
            }
            plain
        }
        JoinConstraint::Natural => left
            .iter()
            .filter(is_shown)
            .map(|column| column.name.as_str())
            .filter(|name| right.iter().filter(is_shown).any(|one| one.has_name(name)))
            .collect(),
        JoinConstraint::On(_) | JoinConstraint::None => Vec::new(),
    };
    let position = |columns: &[NamedColumn], name: &str| -> Result<usize> {
        let matches = columns
            .iter()
            .positions(|column| !column.merged && column.has_name(name));
        match matches.at_most_one() {
            Ok(Some(position)) => Ok(position),
            Ok(None) => bail!(UnknownColumn, "Unknown column '{name}' in 'from clause'"),
            Err(_) => bail!(
                AmbiguousColumn,
                "Column '{name}' in from clause is ambiguous"
            ),
        }
    };
    let pairs = names
        .into_iter()
        .map(|name| Ok((position(left, name)?, position(right, name)?)));
    let pairs: Vec<_> = pairs.collect::<Result<_>>()?;
    Ok(pairs.into_iter().sorted().dedup().collect())
}

//! Carries deferred errors through joins. A rewritten join gives every pair of rows that may match,
//! and a pair whose match depends on a lossy conversion carries that error on.

use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::logical_expr::utils::{split_binary, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Join, Operator, lit};
use freshet_functions::deferred;
use itertools::Itertools;

use super::checked_plan::CheckedPlan;
use super::expression::{CheckedCondition, only_where};
use super::join_keys::KeyErrorHandling;
use super::{ColumnErrors, ErrorDeriver, StrictPass};
use crate::conditions::reads_only;
use crate::error::Result;
use crate::nodes::{self, MARK};

/// The left and the right input of a join.
type JoinSides = [CheckedPlan; 2];

impl StrictPass<'_> {
    /// Rewrites an inner join, together with the `conditions` of the filters above it.
    pub(super) fn check_inner_join(
        &mut self,
        join: &Join,
        mut conditions: Vec<Expr>,
    ) -> Result<CheckedPlan> {
        conditions.extend(conditions_of(join));
        let above = conditions.extract_if(.., |it| it.is_volatile() || !it.any_column_refs());
        let above = above.collect();
        let [left, right] = [&join.left, &join.right].map(|side| {
            let own = conditions.extract_if(.., |it| reads_only(it, side.schema()));
            self.check_where(side, own.collect())
        });
        let mut sides = [left?, right?];
        let mut conditions = JoinedColumns::new(&sides)?.conditions(conditions)?;
        let pairing = self.pairing_conditions(
            &mut sides,
            &mut conditions,
            [KeyErrorHandling::MeetWildcards; 2],
        )?;
        let [left, right] = sides;
        let errors = conditions.into_iter().filter_map(|it| it.error);
        // Like the binder, this leaves the optimizer to place the conditions and order the tables.
        let pairs = nodes::join(left.plan, right.plan, JoinType::Inner, Vec::new())?;
        let joined = CheckedPlan {
            plan: nodes::filter(pairs, pairing)?,
            columns: left.columns.into_iter().chain(right.columns).collect(),
            row_error: deferred::first(
                left.row_error
                    .into_iter()
                    .chain(right.row_error)
                    .chain(errors),
            ),
        };
        self.check_filter(joined, above)
    }

    pub(super) fn check_join(&mut self, join: &Join) -> Result<CheckedPlan> {
        use JoinType::*;
        let sides = [self.check(&join.left)?, self.check(&join.right)?];
        let values = &self.subquery_columns.values;
        let is_subquery = (join.right.schema().columns().iter()).any(|it| values.contains(it));
        match join.join_type {
            Left if is_subquery => self.check_scalar_subquery(join, sides),
            Left => self.check_outer_join(join, sides, [false, true]),
            Right => self.check_outer_join(join, sides, [true, false]),
            Full => self.check_outer_join(join, sides, [true, true]),
            LeftSemi | LeftAnti | LeftMark => self.check_existence(join, sides, 0),
            RightSemi | RightAnti | RightMark => self.check_existence(join, sides, 1),
            Inner => unreachable!("an inner join is checked along with its filters"),
        }
    }

    /// Rewrites the join that a scalar subquery has become. Each outer row comes out once whatever
    /// it matches, so an error affects only the subquery's value and not the row.
    fn check_scalar_subquery(&mut self, join: &Join, sides: JoinSides) -> Result<CheckedPlan> {
        let [outer, inner] = sides;
        let columns = nodes::columns(&inner.plan);
        let sides = [outer, self.project_with_errors(inner, columns)?];
        let keys = JoinedColumns::new(&sides)?
            .errors()
            .of_all(&conditions_of(join))?;
        let [outer, inner] = sides;
        let mut joined = CheckedPlan {
            plan: nodes::join(outer.plan, inner.plan, JoinType::Left, conditions_of(join))?,
            columns: outer.columns.into_iter().chain(inner.columns).collect(),
            row_error: outer.row_error,
        };
        let uncertainty = deferred::first(keys.into_iter().chain(inner.row_error));
        add_error(&mut joined.columns, join.right.schema(), &uncertainty);
        Ok(joined)
    }

    /// Rewrites an outer join. A pair that matched only through an error might have been a row
    /// padded with NULLs instead. So its error goes to every column of the sides marked in
    /// `gets_nulls`.
    fn check_outer_join(
        &mut self,
        join: &Join,
        sides: JoinSides,
        gets_nulls: [bool; 2],
    ) -> Result<CheckedPlan> {
        let (mut is_pair, mut prepared) = (Vec::new(), Vec::new());
        for (mut side, gets_nulls) in sides.into_iter().zip(gets_nulls) {
            // The errors are stored in columns first, so that they become NULL along with their
            // side.
            if gets_nulls {
                let (mut items, is_there) = (
                    nodes::columns(&side.plan),
                    self.column_names.fresh("matched"),
                );
                items.push(nodes::named(lit(true), &is_there));
                side = self.project_with_errors(side, items)?;
                is_pair.push(Expr::Column(is_there).is_not_null());
            }
            prepared.push(side);
        }
        let mut sides = prepared.into_iter().collect_array().expect("two sides");
        let mut conditions = JoinedColumns::new(&sides)?.conditions(conditions_of(join))?;
        let handling = gets_nulls.map(|gets_nulls| match gets_nulls {
            true => KeyErrorHandling::Raised,
            false => KeyErrorHandling::MeetWildcards,
        });
        let pairing = self.pairing_conditions(&mut sides, &mut conditions, handling)?;

        let of_pair = deferred::first(conditions.into_iter().filter_map(|it| it.error));
        let of_rows = sides.iter().zip(gets_nulls);
        let of_rows =
            of_rows.filter_map(|(side, gets_nulls)| side.row_error.clone().filter(|_| gets_nulls));
        let uncertainty = deferred::first(of_rows.chain(of_pair.map(|it| only_where(is_pair, it))));
        let [left, right] = sides;
        let mut columns = left.columns.into_iter().chain(right.columns).collect();
        for (side, gets_nulls) in [&join.left, &join.right].into_iter().zip(gets_nulls) {
            if gets_nulls {
                add_error(&mut columns, side.schema(), &uncertainty);
            }
        }
        Ok(CheckedPlan {
            plan: nodes::join(left.plan, right.plan, join.join_type, pairing)?,
            columns,
            row_error: deferred::first(
                left.row_error
                    .into_iter()
                    .chain(right.row_error)
                    .chain(uncertainty),
            ),
        })
    }

    /// Rewrites a semi, anti or mark join, which gives only the rows of its `outer` side. Their
    /// errors stay deferred. The other side's errors cannot leave the join, so they are raised for
    /// the pairs that match.
    fn check_existence(
        &mut self,
        join: &Join,
        mut sides: JoinSides,
        outer: usize,
    ) -> Result<CheckedPlan> {
        let pair = JoinedColumns::new(&sides)?;
        let mut conditions = pair.conditions(conditions_of(join))?;
        let [outer_schema, inner_schema] =
            [outer, 1 - outer].map(|it| sides[it].plan.schema().clone());
        let (mut of_outer, mut of_pair) = (
            Vec::new(),
            Vec::from_iter(sides[1 - outer].row_error.take()),
        );
        for condition in &conditions {
            let (own, others): (Vec<_>, _) = (pair.error_parts(condition, &outer_schema)?)
                .into_iter()
                .partition(|error| reads_only(error, &outer_schema));
            of_outer.extend(own);
            of_pair.extend(others);
        }
        let (of_outer, of_pair) = (deferred::first(of_outer), deferred::first(of_pair));

        // Wildcards are needed only if a second condition links the sides. Without one, a row with
        // an error would match every wildcard.
        let is_on = |condition: &CheckedCondition, schema| reads_only(&condition.expr, schema);
        let links = conditions.iter();
        let links = links.filter(|it| !is_on(it, &outer_schema) && !is_on(it, &inner_schema));
        let needs_pairs = links.count() > 1;
        let outer_errors = match needs_pairs {
            true => KeyErrorHandling::MeetWildcards,
            false => KeyErrorHandling::Ignored,
        };
        let mut handling = [KeyErrorHandling::Raised; 2];
        handling[outer] = outer_errors;
        let mut pairing = self.pairing_conditions(&mut sides, &mut conditions, handling)?;
        if let Some(error) = of_pair {
            let passing = conditions.iter().map(CheckedCondition::may_pass).collect();
            let anchors = [&outer_schema, &inner_schema].map(|side| anchor(side, &conditions));
            let anchors = anchors.into_iter().flatten().collect();
            pairing.push(deferred::raise(
                lit(true),
                only_where(passing, error),
                anchors,
            ));
        }

        let row_error = sides[outer].row_error.take();
        let columns = std::mem::take(&mut sides[outer].columns);
        let mut kept = nodes::columns(&sides[outer].plan);
        let [left, right] = sides.map(|side| side.plan);
        // A row with an error must come out whether or not it has a match, so the join only marks
        // it.
        let kind = match of_outer {
            Some(_) => [JoinType::LeftMark, JoinType::RightMark][outer],
            None => join.join_type,
        };
        let plan = nodes::join(left, right, kind, pairing)?;
        let mut joined = CheckedPlan {
            plan,
            columns,
            row_error,
        };
        let Some(error) = of_outer else {
            return Ok(joined);
        };
        let mut mark = Column::new_unqualified(MARK);
        let wanted = match join.join_type {
            JoinType::LeftMark | JoinType::RightMark => None,
            kind => Some(matches!(kind, JoinType::LeftSemi | JoinType::RightSemi)),
        };
        if wanted.is_some() {
            let column = self.column_names.fresh(MARK);
            kept.push(nodes::named(mark.into(), &column));
            (joined.plan, mark) = (nodes::project(joined.plan, kept)?, column);
        }
        let is_marked = Expr::Column(mark.clone());
        let own = conditions.iter().filter(|it| is_on(it, &outer_schema));
        let counts = match needs_pairs {
            true => vec![is_marked.clone()],
            false => own.map(CheckedCondition::may_pass).collect(),
        };
        joined.columns.insert(mark, only_where(counts, error));
        let test = wanted.map(|wanted| if wanted { is_marked } else { !is_marked });
        self.check_filter(joined, Vec::from_iter(test))
    }
}

/// The columns of both sides of a join, with their errors.
struct JoinedColumns {
    schema: DFSchema,
    columns: ColumnErrors,
}

impl JoinedColumns {
    fn new([left, right]: &JoinSides) -> Result<Self> {
        let mut columns = left.columns.clone();
        columns.extend(right.columns.clone());
        let schema = left.plan.schema().join(right.plan.schema())?;
        Ok(Self { schema, columns })
    }

    fn errors(&self) -> ErrorDeriver<'_> {
        ErrorDeriver::new(&self.schema, &self.columns)
    }

    fn conditions(&self, all: Vec<Expr>) -> Result<Vec<CheckedCondition>> {
        let each = all.into_iter().map(|one| self.errors().condition(one));
        each.collect()
    }

    /// Returns the separate errors of a condition. Suppose an OR reads both sides but can have
    /// errors only on the outer one, as the NULL test of IN does. Then the inner side is not
    /// allowed to cancel those errors, so that they read only outer columns and can leave the join.
    fn error_parts(&self, condition: &CheckedCondition, outer: &DFSchema) -> Result<Vec<Expr>> {
        let operands = split_binary(&condition.expr, Operator::Or);
        let is_mixed = !reads_only(&condition.expr, outer);
        let error = match self.errors().of_all(operands)? {
            Some(error) if is_mixed && reads_only(&error, outer) => Some(error),
            _ => condition.error.clone(),
        };
        Ok(error.map(deferred::parts).unwrap_or_default())
    }
}

fn conditions_of(join: &Join) -> Vec<Expr> {
    let filter = join.filter.clone();
    filter.map(split_conjunction_owned).unwrap_or_default()
}

fn add_error(columns: &mut ColumnErrors, side: &DFSchema, error: &Option<Expr>) {
    for column in side.columns() {
        let own = columns.remove(&column);
        let error = deferred::first(error.iter().cloned().chain(own));
        columns.extend(error.map(|error| (column, error)));
    }
}

/// Picks a column of one side, which an expression can read to keep the optimizer from moving it
/// out of the join. It prefers a column that the join reads anyway.
fn anchor(side: &DFSchema, conditions: &[CheckedCondition]) -> Option<Expr> {
    let read = conditions.iter().flat_map(|it| it.expr.column_refs());
    let read = read.filter(|column| side.has_column(column)).min().cloned();
    read.or(side.columns().into_iter().next()).map(Expr::Column)
}

//! Plans how to find the rows of an operator that have given values, without reading the rest.
//!
//! A search follows the values down to the columns of a table, which then needs a key or an index
//! on them. It may find more rows than were wanted, so its caller joins them with the wanted ones.
//! That join also prunes the scans directly below it, which is how the last step is taken.

use std::sync::Arc;

use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, Operator, binary_expr};
use itertools::Itertools;

use super::ViewTable;
use super::operator::{InnerJoin, JoinPath, OperatorKind, SearchPath, SharedOperator};
use super::step::PlanStep;
use crate::conditions::{reads_only, substituted};
use crate::optimizer::shown_column;

/// The most columns that an index can have.
const LOOKUP_COLUMNS_MAX: usize = 16;

/// One value that the rows must have.
#[derive(Clone)]
pub struct SearchKey {
    /// Its position in the search's `wanted`.
    pub position: usize,
    pub value: Expr,
    pub operator: Operator,
}

/// Plans one search, and collects the lookups that it makes.
pub struct SearchPlanner {
    /// Whether to give up, instead of searching by only some of the keys.
    needs_all_keys: bool,
    pub lookups: Vec<(ViewTable, Vec<usize>)>,
}

pub fn wanted_column(position: usize) -> Column {
    Column::new_unqualified(format!("WANTED {position}"))
}

impl SearchKey {
    pub fn condition(&self) -> Expr {
        let wanted = wanted_column(self.position).into();
        binary_expr(wanted, self.operator, self.value.clone())
    }
}

impl SearchPlanner {
    pub fn new(needs_all_keys: bool) -> Self {
        Self {
            needs_all_keys,
            lookups: Vec::new(),
        }
    }

    /// Returns `None` if the keys do not lead to stored columns.
    pub fn path(&mut self, operator: &SharedOperator, keys: &[SearchKey]) -> Option<SearchPath> {
        let whole = || SearchPath::Whole(operator.clone());
        let is_whole = |path: &SearchPath| matches!(path, SearchPath::Whole(_));
        // A constant tells none of the operator's rows apart.
        let varying = keys.iter().filter(|key| key.value.any_column_refs());
        let varying = varying.cloned().collect_vec();
        if varying.is_empty() || matches!(operator.kind, OperatorKind::Constant(_)) {
            return Some(whole());
        }
        let keys = self.keys_of(operator, &varying)?;
        Some(match &operator.kind {
            OperatorKind::Constant(_) => whole(),
            OperatorKind::Scan { table, positions } => {
                let schema = operator.shape.schema();
                let columns = keys.iter().filter_map(|key| {
                    let column = shown_column(&key.value, &operator.shape)?;
                    Some(positions[schema.maybe_index_of_column(column)?])
                });
                let columns = columns.unique().take(LOOKUP_COLUMNS_MAX);
                self.lookups.push((*table, columns.collect()));
                whole()
            }
            OperatorKind::Map(step, input) => {
                let keys = match step {
                    PlanStep::Project(items) => below_projection(keys, operator, items),
                    _ => keys,
                };
                match self.path(input, &keys)? {
                    SearchPath::Whole(_) => whole(),
                    path => SearchPath::Map(step.clone(), Box::new(path)),
                }
            }
            OperatorKind::Union(inputs) => {
                let paths = inputs.iter().map(|input| self.path(input, &keys));
                match paths.collect::<Option<Vec<_>>>()? {
                    paths if paths.iter().all(is_whole) => whole(),
                    paths => SearchPath::Union(paths, operator.columns()),
                }
            }
            OperatorKind::Join(join) => self.join_path(join, JoinType::Inner, &keys)?,
            OperatorKind::OuterJoin(outer) => self.join_path(&outer.join, outer.kind, &keys)?,
        })
    }

    /// Returns the keys that are columns of the operator, if they are enough to search by.
    fn keys_of(&self, operator: &SharedOperator, keys: &[SearchKey]) -> Option<Vec<SearchKey>> {
        let own = keys.iter().filter(|key| {
            reads_only(&key.value, operator.shape.schema())
                && shown_column(&key.value, &operator.shape).is_some()
        });
        let own = own.cloned().collect_vec();
        let is_enough = !self.needs_all_keys
            || own.len() == keys.len()
            || operator.is_unique_by(own.iter().map(|key| &key.value));
        (is_enough && !own.is_empty()).then_some(own)
    }

    fn join_path(
        &mut self,
        join: &Arc<InnerJoin>,
        kind: JoinType,
        keys: &[SearchKey],
    ) -> Option<SearchPath> {
        let sides = (0..2).filter_map(|side| Some((side, self.keys_of(&join.sides[side], keys)?)));
        let ranked = sides.sorted_by_key(|(side, keys)| {
            let is_unique = join.sides[*side].is_unique_by(keys.iter().map(|key| &key.value));
            std::cmp::Reverse((is_unique, keys.len()))
        });
        for (side, keys) in ranked {
            // A padded row has NULLs on this side, and cannot be found from it.
            let is_padded = kind == JoinType::Full || kind == JoinType::Left && side == 1;
            if is_padded && keys.iter().all(|key| key.operator != Operator::Eq) {
                continue;
            }
            let known = self.lookups.len();
            let Some(path) = self.path(&join.sides[side], &keys) else {
                self.lookups.truncate(known);
                continue;
            };
            return Some(SearchPath::Join(Box::new(JoinPath {
                join: join.clone(),
                side,
                path,
                conditions: keys.iter().map(SearchKey::condition).collect(),
                kind: match (kind, side) {
                    (JoinType::Left, 1) => JoinType::Inner,
                    (JoinType::Full, _) => JoinType::Left,
                    _ => kind,
                },
            })));
        }
        None
    }
}

/// Rewrites the keys to read the input of a projection.
fn below_projection(
    mut keys: Vec<SearchKey>,
    projection: &SharedOperator,
    items: &[Expr],
) -> Vec<SearchKey> {
    let schema = projection.shape.schema();
    for key in &mut keys {
        key.value = substituted(std::mem::take(&mut key.value), |column| {
            let position = schema.maybe_index_of_column(column);
            let position = position.expect("the key is a column of the projection");
            items[position].clone().unalias()
        });
    }
    keys
}

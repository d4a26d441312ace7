//! The state of planning one statement. Its methods are spread over the modules that bind queries,
//! expressions and subqueries.

use std::collections::HashMap;

use datafusion::common::Column;
use freshet_types::bail;

use crate::error::Result;
use crate::materialize::Materialized;
use crate::query::Calls;
use crate::strict::SubqueryColumns;
use crate::subquery::Subquery;
use crate::{Catalog, Environment};

/// The parser limits nesting, but not what views and common table expressions expand to, nor a
/// chain of operators that cannot be flattened.
const DEPTH_MIN: usize = 1_000;
const LEVELS_PER_NESTING: usize = 5;
const QUERIES_MAX: usize = 25_000;

pub struct Binder<'a> {
    pub catalog: &'a mut dyn Catalog,
    pub environment: &'a Environment,
    /// The aggregate and window calls of each SELECT that is being bound, the innermost last.
    pub calls: Vec<Calls>,
    /// By the column that will hold each one's result once it is joined in.
    pub subqueries: HashMap<Column, Subquery>,
    pub subquery_columns: SubqueryColumns,
    /// The recursive tables, each after those that it reads.
    pub materialized: Vec<Materialized>,
    columns: usize,
    pub queries: usize,
    depth: usize,
}

impl<'a> Binder<'a> {
    pub fn new(catalog: &'a mut dyn Catalog, environment: &'a Environment) -> Self {
        Self {
            catalog,
            environment,
            calls: Vec::new(),
            subqueries: HashMap::new(),
            subquery_columns: SubqueryColumns::default(),
            materialized: Vec::new(),
            columns: 0,
            queries: 0,
            depth: 0,
        }
    }

    /// A column name that the statement has not used. The label is only for EXPLAIN and errors.
    pub fn fresh(&mut self, label: &str) -> Column {
        self.columns += 1;
        Column::new_unqualified(format!("{label:.64}#{}", self.columns))
    }

    /// Binds something that lies `levels` deeper in the plan.
    #[recursive::recursive]
    pub fn nested<T>(
        &mut self,
        levels: usize,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let depth_max = DEPTH_MIN.max(LEVELS_PER_NESTING * self.environment.nesting_max);
        if self.depth + levels > depth_max {
            bail!(
                LimitExceeded,
                "The statement is nested too deeply: its operators, joins, subqueries and views \
                 stand more than {depth_max} levels high"
            );
        }
        self.depth += levels;
        let bound = bind(self);
        self.depth -= levels;
        bound
    }

    pub fn count_query(&mut self) -> Result<()> {
        self.queries += 1;
        if self.queries > QUERIES_MAX {
            bail!(
                LimitExceeded,
                "The statement expands to more than {QUERIES_MAX} SELECTs"
            );
        }
        Ok(())
    }
}

/// The label that [`Binder::fresh`] was given.
pub fn label(column: &Column) -> &str {
    let parts = column.name.rsplit_once('#');
    parts.map_or(&column.name, |(label, _)| label)
}

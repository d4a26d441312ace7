//! The state of planning one statement. Its methods are spread over the modules that bind queries,
//! expressions and subqueries.

mod expression;
mod query;
mod scope;
mod subquery;

use std::collections::HashMap;

use datafusion::common::Column;
use freshet_types::bail;

pub use scope::{BoundRelation, NameScope, NamedColumn, QueryClause, QueryContext};
pub use subquery::SubqueryColumns;

use self::query::SelectCalls;
use self::subquery::BoundSubquery;
use crate::column_names::ColumnNameGenerator;
use crate::error::Result;
use crate::materialize::MaterializedTable;
use crate::{Catalog, Environment};

/// The parser limits nesting, but not what views and common table expressions expand to, nor a
/// chain of operators that cannot be flattened.
const DEPTH_MIN: usize = 1_000;
const LEVELS_PER_NESTING: usize = 5;
const QUERIES_MAX: usize = 25_000;

pub struct Binder<'a> {
    catalog: &'a mut dyn Catalog,
    environment: &'a Environment,
    /// The aggregate and window calls of each SELECT that is being bound, the innermost last.
    calls: Vec<SelectCalls>,
    /// By the column that will hold each one's result once it is joined in.
    pub subqueries: HashMap<Column, BoundSubquery>,
    pub subquery_columns: SubqueryColumns,
    /// The recursive tables, each after those that it reads.
    pub materialized: Vec<MaterializedTable>,
    pub column_names: ColumnNameGenerator,
    queries: usize,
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
            column_names: ColumnNameGenerator::default(),
            queries: 0,
            depth: 0,
        }
    }

    fn fresh_column(&mut self, label: &str) -> Column {
        self.column_names.fresh(label)
    }

    /// Binds something that lies `levels` deeper in the plan.
    #[recursive::recursive]
    fn nested<T>(&mut self, levels: usize, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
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

    fn count_query(&mut self) -> Result<()> {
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

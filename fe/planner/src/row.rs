//! Expressions over the values of one row, outside any query. Loads map their columns with them.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::common::Column;
use datafusion::logical_expr::Expr;
use freshet_common::schema::ColumnType;
use freshet_common::{Result, bail};
use freshet_syntax::Source;
use sqlparser::ast;

use crate::binder::Binder;
use crate::scope::{Clause, Named, Scope, Surroundings};
use crate::typed::Typed;
use crate::{Catalog, Environment, Relation};

/// The names that a row's expressions can use. A later one hides an earlier namesake.
pub struct RowScope<'a> {
    environment: &'a Environment,
    names: Vec<Named>,
    fields_read: BTreeSet<String>,
}

impl<'a> RowScope<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        Self {
            environment,
            names: Vec::new(),
            fields_read: BTreeSet::new(),
        }
    }

    /// Makes `name` stand for a field of the batches that the expressions will be given.
    pub fn add_field(&mut self, name: &str, field: Field, declared: ColumnType) {
        let value = Typed {
            expr: Expr::Column(Column::new_unqualified(field.name())),
            field: Arc::new(field),
            declared: Some(declared),
        };
        self.add(name, value);
    }

    /// Makes `name` stand for an expression.
    pub fn add_alias(&mut self, name: &str, expr: &ast::Expr) -> Result<()> {
        let value = self.bind(expr)?;
        self.add(name, value);
        Ok(())
    }

    pub fn value(&mut self, expr: &ast::Expr) -> Result<Expr> {
        Ok(self.bind(expr)?.expr)
    }

    /// A boolean that is never NULL.
    pub fn condition(&mut self, expr: &ast::Expr) -> Result<Expr> {
        Ok(self.bind(expr)?.truth().is_true())
    }

    /// Whether any expression so far reads this field.
    pub fn reads(&self, field: &Field) -> bool {
        self.fields_read.contains(field.name())
    }

    fn add(&mut self, name: &str, value: Typed) {
        self.names.retain(|earlier| !earlier.is_called(name));
        self.names.push(Named::new(name, value));
    }

    fn bind(&mut self, expr: &ast::Expr) -> Result<Typed> {
        let mut catalog = NoTables;
        let mut binder = Binder::new(&mut catalog, self.environment);
        let scope = Scope::new(Clause::Load, &self.names, Surroundings::top(None));
        let value = binder.expression(expr, &scope)?;
        if !binder.subqueries.is_empty() {
            bail!(Unsupported, "A subquery in a load is not supported");
        }
        let read = value.expr.column_refs().into_iter();
        (self.fields_read).extend(read.map(|column| column.name.clone()));
        Ok(value)
    }
}

struct NoTables;

impl Catalog for NoTables {
    fn resolve(&mut self, _: &Source, _: Option<&str>) -> Result<Relation> {
        bail!(Unsupported, "A subquery in a load is not supported")
    }
}

//! Binds expressions over the values of one row, outside any query. A load uses this to map the
//! fields of its input to columns, and to filter its rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::Expr;
use freshet_functions::deferred;
use freshet_syntax::TableSource;
use freshet_types::schema::ColumnType;
use freshet_types::{Result, bail};
use sqlparser::ast;

use crate::binder::{Binder, ClauseScope, NamedColumn, QueryClause, QueryContext};
use crate::error::from_datafusion;
use crate::strict::{ColumnErrors, ErrorDeriver};
use crate::typed::TypedExpr;
use crate::{Catalog, LossyConversions, QueryEnvironment, Relation};

/// The names that a row's expressions can use. A name that is added again hides the earlier one.
pub struct RowScope<'a> {
    environment: &'a QueryEnvironment,
    names: Vec<NamedColumn>,
    fields: Vec<Field>,
    fields_read: BTreeSet<String>,
    /// The deferred errors of the derived fields. An expression that reads such a field inherits
    /// its error.
    errors: ColumnErrors,
}

impl<'a> RowScope<'a> {
    pub fn new(environment: &'a QueryEnvironment) -> Self {
        Self {
            environment,
            names: Vec::new(),
            fields: Vec::new(),
            fields_read: BTreeSet::new(),
            errors: ColumnErrors::new(),
        }
    }

    /// Makes `name` stand for a field of the batches that the expressions will be given.
    pub fn add_field(&mut self, name: &str, field: Field, declared: ColumnType) {
        self.fields.push(field.clone());
        let value = TypedExpr {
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

    /// Binds the expression that computes `field`. The caller adds the field afterwards.
    pub fn bind_derived_field(&mut self, field: &Field, expr: &ast::Expr) -> Result<Expr> {
        let value = self.bind(expr)?.expr;
        let (value, error) = self.with_raised_errors(value)?;
        let column = Column::new_unqualified(field.name());
        self.errors.extend(error.map(|error| (column, error)));
        Ok(value)
    }

    /// Binds a filter, as a boolean that is never NULL.
    pub fn bind_condition(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let condition = self.bind(expr)?.into_boolean().is_true();
        Ok(self.with_raised_errors(condition)?.0)
    }

    /// Whether any expression that has been bound so far reads this field.
    pub fn reads(&self, field: &Field) -> bool {
        self.fields_read.contains(field.name())
    }

    /// Makes `value` fail on a row for which it needs a lossy conversion, if the environment asks
    /// for that. Also returns its deferred error.
    fn with_raised_errors(&self, value: Expr) -> Result<(Expr, Option<Expr>)> {
        if !matches!(self.environment.lossy_conversions, LossyConversions::Fail) {
            return Ok((value, None));
        }
        let schema = DFSchema::try_from(Schema::new(self.fields.clone()));
        let error =
            ErrorDeriver::new(&schema.map_err(from_datafusion)?, &self.errors).of(&value)?;
        Ok(match &error {
            Some(raised) => (deferred::raise(value, raised.clone(), Vec::new()), error),
            None => (value, None),
        })
    }

    fn add(&mut self, name: &str, value: TypedExpr) {
        self.names.retain(|earlier| !earlier.has_name(name));
        self.names.push(NamedColumn::new(name, value));
    }

    fn bind(&mut self, expr: &ast::Expr) -> Result<TypedExpr> {
        let mut catalog = NoTables;
        let mut binder = Binder::new(&mut catalog, self.environment);
        let scope = ClauseScope::new(QueryClause::Load, &self.names, QueryContext::top(None));
        let value = binder.bind_expression(expr, &scope)?;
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
    fn resolve(&mut self, _: &TableSource, _: Option<&str>) -> Result<Relation> {
        bail!(Unsupported, "A subquery in a load is not supported")
    }
}

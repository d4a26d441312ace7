//! An expression paired with its type, which is worked out once, as the expression is built.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use freshet_functions::{ArithmeticOperator, arithmetic, call, convert, is_json};
use freshet_types::schema::ColumnType;

use crate::error::Result;

#[derive(Clone, Debug)]
pub struct TypedExpr {
    pub expr: Expr,
    /// Holds the Arrow type, and whether text ignores case. Its nullability means nothing: only a
    /// plan's schema knows what can be NULL.
    pub field: FieldRef,
    /// The SQL type, if the value comes from a column or a cast that declares one. It says more
    /// than the Arrow type does, such as a VARCHAR's length.
    pub declared: Option<ColumnType>,
}

impl TypedExpr {
    pub fn new(expr: Expr, data_type: DataType) -> Self {
        Self {
            expr,
            declared: is_json(&data_type).then_some(ColumnType::Json),
            field: Arc::new(Field::new("", data_type, true)),
        }
    }

    pub fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        let data_type = value.data_type();
        Self::new(lit(value), data_type)
    }

    pub fn boolean(expr: Expr) -> Self {
        Self::new(expr, DataType::Boolean)
    }

    /// Builds an expression from these arguments with `make`. To find the type, `make` is first
    /// called on stand-ins. DataFusion would otherwise work out every argument's type again at
    /// every level.
    pub fn build(arguments: Vec<Self>, make: impl Fn(Vec<Expr>) -> Expr) -> Result<Self> {
        let stand_ins = arguments.iter().map(|argument| match &argument.expr {
            literal @ Expr::Literal(..) => literal.clone(),
            _ => Expr::ScalarVariable(argument.field.clone(), Vec::new()),
        });
        let (_, field) = make(stand_ins.collect()).to_field(&DFSchema::empty())?;
        Ok(Self {
            expr: make(arguments.into_iter().map(|value| value.expr).collect()),
            declared: is_json(field.data_type()).then_some(ColumnType::Json),
            field: Arc::new(Field::clone(&field).with_name("").with_nullable(true)),
        })
    }

    pub fn map(self, make: impl Fn(Expr) -> Expr) -> Result<Self> {
        Self::build(vec![self], |mut only| make(only.remove(0)))
    }

    /// Returns a reference to the column that this expression has been computed into.
    pub fn read_from(&self, column: Column) -> Self {
        Self {
            expr: Expr::Column(column),
            field: self.field.clone(),
            declared: self.declared,
        }
    }

    pub fn data_type(&self) -> &DataType {
        self.field.data_type()
    }

    /// Converts the value to `target` by MySQL's rules.
    pub fn convert(self, target: &DataType) -> Self {
        if self.data_type() == target {
            return self;
        }
        let null = ScalarValue::try_from(target).ok();
        match null.filter(|_| self.expr.as_literal().is_some_and(ScalarValue::is_null)) {
            Some(null) => Self::literal(null),
            None => Self::new(convert(self.expr, target), target.clone()),
        }
    }

    /// Returns the expression to sort, group or hash by. That is the value itself, unless two equal
    /// values can have different bytes: the JSON documents `1` and `1.0`, or zero and negative
    /// zero.
    pub fn into_key(self) -> Expr {
        match self.data_type() {
            json if is_json(json) => call("json_sort_key", vec![self.expr]),
            float if float.is_floating() => {
                arithmetic(ArithmeticOperator::Add, self.expr, lit(0.0))
            }
            _ => self.expr,
        }
    }

    /// Prepares the value for a function such as MIN, which picks a value by comparing them. JSON
    /// gets its sort key attached, and [`Self::without_sort_key`] removes it from the result.
    pub fn with_sort_key(self) -> Self {
        match is_json(self.data_type()) {
            true => Self::new(call("json_with_sort_key", vec![self.expr]), DataType::Utf8),
            false => self,
        }
    }

    pub fn without_sort_key(self, from: &DataType) -> Result<Self> {
        match is_json(from) {
            true => self.map(|keyed| call("json_without_sort_key", vec![keyed])),
            false => Ok(self),
        }
    }

    pub fn into_boolean(self) -> Expr {
        self.convert(&DataType::Boolean).expr
    }

    pub fn into_text(self) -> Expr {
        self.convert(&DataType::Utf8).expr
    }
}

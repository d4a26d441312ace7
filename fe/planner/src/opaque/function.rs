//! Wraps an expression in a function of its columns, which the optimizer cannot see into.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::error::Result;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use freshet_functions::compile;

use super::shared_operands::stand_in_index;

#[derive(Debug)]
struct OpaqueFunction {
    /// The name includes a hash of the body, since DataFusion in places tells expressions apart by
    /// name.
    name: String,
    body: Expr,
    parameters: SchemaRef,
    result: FieldRef,
    signature: Signature,
    /// The body is compiled at the first call, whose options bring the statement's clock.
    compiled: OnceLock<Arc<dyn PhysicalExpr>>,
}

/// Returns an opaque call with the same value as `body`. If there are `operands`, they are the
/// values of the body's stand-ins (see `shared_operands`).
pub fn make_opaque(body: Expr, operands: Vec<Expr>, schema: &DFSchema) -> Result<Expr> {
    let mut parameters = OpaqueParameters::default();
    let has_operands = !operands.is_empty();
    parameters.arguments = operands;
    parameters.fields = vec![None; parameters.arguments.len()];
    let body = body.transform_up(|part| {
        let index = match &part {
            Expr::ScalarVariable(_, name) if has_operands => stand_in_index(name),
            Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::ScalarVariable(..) => {
                parameters.index_of(&part)
            }
            _ => return Ok(Transformed::no(part)),
        };
        parameters.fields[index] = Some(part.to_field(schema)?.1);
        Ok(Transformed::yes(parameter(index)))
    })?;
    // An operand that the body does not read is left out.
    let all = parameters.arguments.into_iter().zip(parameters.fields);
    let read = all.enumerate().filter_map(|(index, (argument, field))| {
        Some((argument, parameter_field(index, &*field?)))
    });
    let (arguments, fields) = read.unzip();
    let volatility = match body.data.is_volatile() {
        true => Volatility::Volatile,
        false => Volatility::Stable,
    };
    Ok(function(body.data, fields, volatility)?.call(arguments))
}

/// Wraps a column in a call that keeps the optimizer from inlining the column's expression. No
/// filter is moved past a volatile call, and DataFusion does not merge a projection into one that
/// reads its column twice.
pub fn fence(column: Expr, schema: &DFSchema) -> Result<Expr> {
    let field = column.to_field(schema)?.1;
    let fields = vec![parameter_field(0, &field), parameter_field(1, &field)];
    let function = function(parameter(0), fields, Volatility::Volatile)?;
    Ok(function.call(vec![column.clone(), column]))
}

/// Builds a second opaque call, whose body `derive` makes from the body of `call`. Each argument
/// may have a *companion*: a text value that is computed outside the call, and that the new body
/// can read. The strict pass uses this to compute an opaque call's error from those of its
/// arguments.
pub fn derive_from_opaque(
    call: &ScalarFunction,
    companions: Vec<Option<Expr>>,
    derive: impl FnOnce(&Expr, &DFSchema, &HashMap<Column, Expr>) -> crate::error::Result<Option<Expr>>,
) -> crate::error::Result<Option<Expr>> {
    let opaque = call.func.inner().downcast_ref::<OpaqueFunction>();
    let opaque = opaque.expect("the call is opaque");
    let own = opaque.parameters.fields();
    let mut fields: Vec<_> = own.iter().map(|field| Field::clone(field)).collect();
    let (mut arguments, mut added) = (call.args.clone(), HashMap::new());
    for (field, companion) in own.iter().zip(companions) {
        if let Some(companion) = companion {
            let name = format!("{}_companion", field.name());
            let column = Column::new_unqualified(&name);
            added.insert(Column::new_unqualified(field.name()), column.into());
            fields.push(Field::new(name, DataType::Utf8, true));
            arguments.push(companion);
        }
    }
    let schema = DFSchema::try_from(Schema::new(fields.clone()))?;
    let Some(body) = derive(&opaque.body, &schema, &added)? else {
        return Ok(None);
    };
    let (body, volatility) = (
        super::limit_height(body, &schema)?,
        opaque.signature.volatility,
    );
    Ok(Some(function(body, fields, volatility)?.call(arguments)))
}

/// Whether a function wraps an opaque expression. Such a function cannot be sent to another node.
pub fn is_opaque(function: &ScalarUDF) -> bool {
    function.inner().downcast_ref::<OpaqueFunction>().is_some()
}

#[derive(Default)]
struct OpaqueParameters {
    arguments: Vec<Expr>,
    fields: Vec<Option<FieldRef>>,
    indexes: HashMap<Expr, usize>,
}

impl OpaqueParameters {
    fn index_of(&mut self, leaf: &Expr) -> usize {
        *self.indexes.entry(leaf.clone()).or_insert_with(|| {
            self.arguments.push(leaf.clone());
            self.fields.push(None);
            self.fields.len() - 1
        })
    }
}

fn parameter(index: usize) -> Expr {
    Column::new_unqualified(index.to_string()).into()
}

fn parameter_field(index: usize, like: &Field) -> Field {
    like.clone()
        .with_name(index.to_string())
        .with_nullable(true)
}

fn function(body: Expr, fields: Vec<Field>, volatility: Volatility) -> Result<ScalarUDF> {
    let parameters = Arc::new(Schema::new(fields));
    let result = body.to_field(&DFSchema::try_from(parameters.clone())?)?.1;
    let mut hasher = DefaultHasher::new();
    body.hash(&mut hasher);
    let name = format!("part_{:x}", hasher.finish());
    Ok(ScalarUDF::from(OpaqueFunction {
        result: Arc::new(Field::clone(&result).with_name(&name).with_nullable(true)),
        name,
        body,
        parameters,
        signature: Signature::user_defined(volatility),
        compiled: OnceLock::new(),
    }))
}

impl ScalarUDFImpl for OpaqueFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, _: &[DataType]) -> Result<Vec<DataType>> {
        let fields = self.parameters.fields().iter();
        Ok(fields.map(|field| field.data_type().clone()).collect())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.result.data_type().clone())
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let compiled = match self.compiled.get() {
            Some(compiled) => compiled,
            None => {
                let schema = Arc::new(DFSchema::try_from(self.parameters.clone())?);
                let compiled = compile(self.body.clone(), &schema, &call.config_options)?;
                self.compiled.get_or_init(|| compiled)
            }
        };
        let rows = call.number_rows;
        let arrays = call.args.into_iter().map(|value| value.into_array(rows));
        let batch = RecordBatch::try_new_with_options(
            self.parameters.clone(),
            arrays.collect::<Result<_>>()?,
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )?;
        compiled.evaluate(&batch)
    }
}

impl PartialEq for OpaqueFunction {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || (&self.name, &self.parameters, &self.body)
                == (&other.name, &other.parameters, &other.body)
    }
}

impl Eq for OpaqueFunction {}

impl Hash for OpaqueFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

//! Tests of what SQL scripts cannot show: behaviour over many inputs and batches.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array};
use arrow::datatypes::{Decimal128Type, i256};
use datafusion::common::config::{ConfigOptions, ExtensionOptions};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF};
use freshet_types::ErrorKind;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::scalar::SCALARS;

/// Calls a function as DataFusion does, and checks the result against the planned type.
fn invoke(function: &ScalarUDF, args: Vec<ColumnarValue>, rows: usize) -> Result<ArrayRef> {
    let field =
        |value: &ColumnarValue| arrow::datatypes::Field::new("", value.data_type(), true).into();
    let arg_fields: Vec<_> = args.iter().map(field).collect();
    let literals = args.iter().map(|value| match value {
        ColumnarValue::Scalar(literal) => Some(literal),
        ColumnarValue::Array(_) => None,
    });
    let return_field = function.return_field_from_args(ReturnFieldArgs {
        arg_fields: &arg_fields,
        scalar_arguments: &literals.collect_vec(),
    })?;
    let mut options = ConfigOptions::new();
    options.extensions.insert(StatementClock::default());
    let planned = return_field.data_type().clone();
    let call = ScalarFunctionArgs {
        args,
        arg_fields,
        number_rows: rows,
        return_field,
        config_options: options.into(),
    };
    let values = function.invoke_with_args(call)?.into_array_of_size(rows)?;
    assert_eq!(*values.data_type(), planned, "{}", function.name());
    Ok(values)
}

fn kind_of(error: &DataFusionError) -> ErrorKind {
    crate::recover_error(error).expect("our error").kind
}

fn awkward_values() -> Vec<ScalarValue> {
    let texts = [
        "",
        "é",
        "-1.5e3x",
        "1e999",
        "day",
        "second",
        "day_microsecond",
        "0000-01-01",
        "9999-12-31 23:59:59.999999",
        "-838:59:59",
        "%Y %U %W %f %",
        "$[last]",
        "$**.a",
        r#"{"a": [1]}"#,
        "(a)|",
        "+14:00",
    ];
    let integers = [0, 1, -1, 2, 36, i64::MIN, i64::MAX];
    let others = [
        ScalarValue::Null,
        ScalarValue::Utf8(None),
        true.into(),
        i8::MIN.into(),
        u64::MAX.into(),
        f64::MAX.into(),
        (-0.5_f32).into(),
        ScalarValue::Decimal128(Some(10_i128.pow(38) - 1), 38, 0),
        ScalarValue::Decimal128(Some(1 - 10_i128.pow(38)), 38, 38),
        ScalarValue::Decimal256(Some(i256::from_i128(i128::MIN)), 39, 0),
        ScalarValue::Date32(Some(2_932_896)),
        ScalarValue::TimestampMillisecond(Some(-1), None),
    ];
    texts
        .map(Into::into)
        .into_iter()
        .chain(integers.map(Into::into))
        .chain(others)
        .collect()
}

#[test]
fn awkward_arguments_give_the_planned_type_or_a_clear_error() {
    let mut random = StdRng::seed_from_u64(1);
    let values = awkward_values();
    let ours = scalar_functions()
        .into_iter()
        .filter(|function| function.inner().is::<function::SqlFunction>());
    for function in ours.sorted_by_key(|function| function.name().to_owned()) {
        for _ in 0..600 {
            let rows = random.random_range(0..3);
            let arguments = (0..random.random_range(0..5)).map(|_| {
                let value = values.choose(&mut random).unwrap();
                match random.random() {
                    true => ColumnarValue::Scalar(value.clone()),
                    false => ColumnarValue::Array(value.to_array_of_size(rows).unwrap()),
                }
            });
            let arguments = arguments.collect_vec();
            if let Err(error) = invoke(&function, arguments.clone(), rows) {
                assert_ne!(
                    kind_of(&error),
                    ErrorKind::Internal,
                    "{function:?} {arguments:?}: {error}"
                );
            }
        }
    }
}

/// Guards against a function that converts text and does not declare it. If `7`, `07 x` and `7 y`
/// give one result and `3` and `8` do not, the function has read the start of the text as a number.
#[test]
fn every_function_that_reads_a_number_from_text_checks_it() {
    let fillers: [ScalarValue; 4] = [
        2_i64.into(),
        "abcdefghij".into(),
        "2026-01-02 03:04:05".into(),
        1234.56789012_f64.into(),
    ];
    for udf in named_functions() {
        let Some(function) = udf.inner().downcast_ref::<function::SqlFunction>() else {
            continue;
        };
        let shapes = (1..=3).flat_map(|count| {
            let all = std::iter::repeat_n(&fillers, count).multi_cartesian_product();
            all.cartesian_product(0..count)
        });
        for (filled, place) in shapes {
            let with = |text: &str| {
                let mut values = filled.iter().copied().cloned().collect_vec();
                values[place] = text.into();
                values
            };
            let result = |text| {
                let values = with(text).into_iter().map(ColumnarValue::Scalar);
                invoke(&udf, values.collect(), 1).ok()
            };
            let seven = result("7");
            if seven.is_none()
                || seven != result("07 x")
                || seven != result("7 y")
                || ["3", "8"].into_iter().any(|other| seven == result(other))
            {
                continue;
            }
            let values = with("7 y");
            let field =
                |value: &ScalarValue| arrow::datatypes::Field::new("", value.data_type(), true);
            let fields = values.iter().map(|it| field(it).into()).collect_vec();
            let checks = function.checks(&fields, &values.iter().map(Some).collect_vec());
            let is_checked = checks.iter().any(|check| check.arguments[0] == place);
            assert!(is_checked, "{function:?} of {values:?}");
        }
    }
}

#[test]
fn a_decimal_quotient_is_the_nearest_with_ties_away_from_zero() {
    let mut random = StdRng::seed_from_u64(2);
    for _ in 0..2000 {
        let mut operand = || {
            let limit = 10_i128.pow(random.random_range(1..=38));
            let (value, scale) = (
                random.random_range(1 - limit..limit),
                random.random_range(0..20),
            );
            (
                i256::from_i128(value),
                scale,
                Decimal128Array::from(vec![value])
                    .with_precision_and_scale(38, scale)
                    .unwrap(),
            )
        };
        let ((dividend, _, left), (divisor, scale, right)) = (operand(), operand());
        let dividend = dividend * i256::from(10).wrapping_pow(scale as u32 + 4);
        let operands = [left, right].map(|side| ColumnarValue::Array(Arc::new(side)));
        match invoke(&SCALARS["divide"], operands.into(), 1) {
            Ok(values) if divisor == i256::ZERO => assert_eq!(values.null_count(), 1),
            Ok(values) => {
                let product =
                    i256::from_i128(values.as_primitive::<Decimal128Type>().value(0)) * divisor;
                let twice_error =
                    (product.wrapping_abs() - dividend.wrapping_abs()) * i256::from(2);
                assert!(
                    -divisor.wrapping_abs() < twice_error && twice_error <= divisor.wrapping_abs(),
                    "{dividend} / {divisor}"
                );
                assert!(product == i256::ZERO || product.signum() == dividend.signum());
            }
            Err(error) => {
                assert_eq!(kind_of(&error), ErrorKind::Overflow);
                assert!(
                    (dividend / divisor).wrapping_abs() >= i256::from_i128(10_i128.pow(38) - 1)
                );
            }
        }
    }
}

#[test]
fn no_name_is_taken_twice() {
    let mut names = Vec::new();
    macro_rules! add {
        ($functions:expr) => {
            for function in $functions {
                names.push(function.name().to_owned());
                names.extend_from_slice(function.aliases());
            }
        };
    }
    add!(scalar_functions());
    add!(aggregate_functions());
    add!(window_functions());
    assert_eq!(
        names.iter().duplicates().collect::<HashSet<_>>(),
        HashSet::new()
    );
}

#[test]
fn a_clock_survives_its_text_form() {
    let sent = StatementClock {
        time_zone: "-03:30".parse().unwrap(),
        ..StatementClock::default()
    };
    let mut received = StatementClock::default();
    for entry in sent.entries() {
        received.set(&entry.key, &entry.value.unwrap()).unwrap();
    }
    assert_eq!(received, sent);
}

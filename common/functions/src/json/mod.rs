//! JSON functions. A document is text in MySQL's normal form. A mark on its field tells it from
//! other text, which becomes a JSON string when it is put in a document.

mod path;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Field};
use freshet_common::value::json::{DEPTH_MAX, normalize, print};
use freshet_common::value::to_text;
use freshet_common::{Result, bail, error};
use itertools::Itertools;
use serde_json::Value;

use self::path::{Path, Write};
use crate::conversion::to_moments;
use crate::function::{Call, Function, wrong_count};
use crate::rows::{Flag, Int, Output, Parameter, Real, Rest, Text};

const JSON_MARK: &str = "freshet.json";

/// Says that a text field holds JSON.
pub fn mark_json(mut field: Field) -> Field {
    field
        .metadata_mut()
        .insert(JSON_MARK.to_owned(), String::new());
    field
}

pub fn is_json(field: &Field) -> bool {
    field.metadata().contains_key(JSON_MARK) && field.data_type().is_string()
}

pub(crate) fn functions() -> Vec<Function> {
    let writer = |name, replaces, inserts| {
        paired(name, 3, move |call| {
            write(call, Write { replaces, inserts })
        })
    };
    let documents = [
        Function::new("json_parse", 1..=1, |_| Ok(DataType::Utf8), cast_to_json),
        Function::new(
            "json_array",
            0..=usize::MAX,
            |_| Ok(DataType::Utf8),
            |call| {
                rows!(call, |items: Rest<Element>| -> Result<Text> {
                    normal(&format!("[{}]", items.flatten().join(",")))
                })
            },
        ),
        paired("json_object", 0, object),
        writer("json_set", true, true),
        writer("json_insert", false, true),
        writer("json_replace", true, false),
        function!("json_extract", |text: Text,
                                   paths: Rest<Path>|
         -> Result<Option<Text>> {
            let document = parse(text)?;
            Ok(paths
                .collect::<Option<Vec<_>>>()
                .and_then(|paths| extract(&document, &paths))
                .map(|found| print(&found)))
        }),
        function!("json_remove", |text: Text,
                                  paths: Rest<Path>|
         -> Result<Option<Text>> {
            let mut document = parse(text)?;
            for path in paths {
                let Some(path) = path else { return Ok(None) };
                path.remove(&mut document)?;
            }
            Ok(Some(print(&document)))
        }),
        function!("json_keys", |text: Text,
                                path: Option<Path>|
         -> Result<Option<Text>> {
            inspect(text, path, |value| {
                Some(print(
                    &path::members(value.as_object()?)
                        .map(|(key, _)| key.as_str())
                        .collect(),
                ))
            })
        }),
    ];
    [
        documents.map(Function::returning_json).to_vec(),
        questions(),
        doris_readers(),
    ]
    .concat()
}

fn questions() -> Vec<Function> {
    vec![
        function!("json_quote", |text: Text| -> Text { quote(text) }),
        function!("json_unquote", |text: Text| -> Result<Text> {
            unquote(text)
        }),
        function!("json_valid", |text: Text| -> Flag { parse(text).is_ok() }),
        function!("json_type", |text: Text| -> Result<Text> {
            parse(text).map(|value| type_name(&value))
        }),
        function!("json_length", |text: Text,
                                  path: Option<Path>|
         -> Result<Option<Int>> {
            inspect(text, path, |value| match value {
                Value::Array(items) => Some(items.len() as i64),
                Value::Object(members) => Some(members.len() as i64),
                _ => Some(1),
            })
        }),
        function!("json_contains", |text: Text,
                                    wanted: Text,
                                    path: Option<Path>|
         -> Result<Option<Flag>> {
            let wanted = parse(wanted)?;
            inspect(text, path, |value| Some(contains(value, &wanted)))
        }),
        function!("json_contains_path", |text: Text,
                                         mode: Text,
                                         paths: Rest<Path>|
         -> Result<Option<Flag>> {
            let document = parse(text)?;
            let found: Option<Vec<_>> = paths
                .map(|path| Some(!path?.find(&document).is_empty()))
                .collect();
            match mode.to_ascii_lowercase().as_str() {
                "one" => Ok(found.map(|found| found.contains(&true))),
                "all" => Ok(found.map(|found| !found.contains(&false))),
                _ => bail!(
                    Invalid,
                    "The second argument of json_contains_path must be 'one' or 'all'"
                ),
            }
        }),
    ]
}

/// These give NULL for bad JSON, and for a value of another type.
fn doris_readers() -> Vec<Function> {
    let read = |text: &str, path: &Path| extract(&parse(text).ok()?, &[path]);
    vec![
        function!(
            "json_extract_string get_json_string",
            |text: Text, path: Path| -> Option<Text> {
                match read(text, path)? {
                    Value::Null => None,
                    Value::String(text) => Some(text),
                    other => Some(print(&other)),
                }
            }
        ),
        function!(
            "json_extract_int json_extract_bigint get_json_int get_json_bigint",
            |text: Text, path: Path| -> Option<Int> { read(text, path)?.as_i64() }
        ),
        function!(
            "json_extract_double get_json_double",
            |text: Text, path: Path| -> Option<Real> { read(text, path)?.as_f64() }
        ),
    ]
}

/// A function that takes `fewest` arguments and then any number of pairs.
fn paired(
    name: &'static str,
    fewest: usize,
    kernel: impl Fn(&Call) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Function {
    let returns = move |call: &crate::function::Arguments| {
        if call.count() % 2 == fewest % 2 {
            Ok(DataType::Utf8)
        } else {
            wrong_count(name)
        }
    };
    Function::new(name, fewest..=usize::MAX, returns, kernel)
}

/// Any value as JSON text. NULL becomes `null`.
struct Element;

impl Parameter for Element {
    type Column = StringArray;
    type Value<'a> = &'a str;

    fn column(call: &Call, index: usize) -> Result<StringArray> {
        elements(&call.arguments[index], &call.fields[index])
    }

    fn at(column: &StringArray, row: usize) -> Option<&str> {
        Some(Text::at(column, row).unwrap_or("null"))
    }
}

/// Each value as JSON text. NULL stays NULL.
pub(crate) fn elements(values: &ArrayRef, field: &Field) -> Result<StringArray> {
    let quoted = |texts: StringArray| texts.iter().map(|text| text.map(quote)).collect();
    Ok(match values.data_type() {
        DataType::Boolean => values
            .as_boolean()
            .iter()
            .map(|flag| flag.map(|flag| flag.to_string()))
            .collect(),
        DataType::Timestamp(..) => quoted(to_text(&(Arc::new(to_moments(values)?) as ArrayRef))?),
        float if float.is_floating() => {
            let pointed =
                |text: &str| [text, if text.contains(['.', 'e']) { "" } else { ".0" }].concat();
            to_text(values)?
                .iter()
                .map(|text| text.map(pointed))
                .collect()
        }
        other if other.is_numeric() || is_json(field) => to_text(values)?,
        _ => quoted(to_text(values)?),
    })
}

/// The plain text of each document, for a cast to a number or a date.
pub(crate) fn scalars(documents: &ArrayRef) -> Result<ArrayRef> {
    let plain = |text: Option<&str>| match text {
        None | Some("null") => Ok(None),
        Some("true") => Ok(Some("1".to_owned())),
        Some("false") => Ok(Some("0".to_owned())),
        Some(text) => unquote(text).map(Some),
    };
    Ok(Arc::new(
        to_text(documents)?
            .iter()
            .map(plain)
            .collect::<Result<StringArray>>()?,
    ))
}

pub(crate) fn member(key: Option<&str>, element: &str) -> Result<String> {
    let key =
        key.ok_or_else(|| error!(BadJson, "JSON documents may not contain NULL member names"))?;
    Ok(format!("{}:{element}", quote(key)))
}

pub(crate) fn normal(text: &str) -> Result<String> {
    match normalize(text) {
        Some(normal) => Ok(normal),
        None => parse(text).and(Err(error!(
            BadJson,
            "The JSON document is nested more than {DEPTH_MAX} deep"
        ))),
    }
}

fn parse(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|cause| error!(BadJson, "Invalid JSON text: {cause}"))
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

fn unquote(text: &str) -> Result<String> {
    let quoted = text.len() >= 2 && text.starts_with('"') && text.ends_with('"');
    let parsed = quoted.then(|| parse(text)).transpose()?;
    Ok(parsed
        .as_ref()
        .and_then(Value::as_str)
        .unwrap_or(text)
        .to_owned())
}

pub(crate) const TRY_PARSE: &str = "try_json_parse";

/// `TRY_CAST(value AS JSON)`.
pub(crate) fn try_parse() -> Function {
    let kernel = |call: &Call| match call.arguments[0].data_type().is_string() {
        true => rows!(call, |text: Text| -> Option<Text> { normalize(text) }),
        false => cast_to_json(call),
    };
    Function::new(TRY_PARSE, 1..=1, |_| Ok(DataType::Utf8), kernel).returning_json()
}

fn cast_to_json(call: &Call) -> Result<ArrayRef> {
    if call.arguments[0].data_type().is_string() {
        return rows!(call, |text: Text| -> Result<Text> { normal(text) });
    }
    Ok(Arc::new(Element::column(call, 0)?))
}

/// The arguments from `first` on, two at a time.
fn pairs<K: Parameter>(call: &Call, first: usize) -> Result<Vec<(K::Column, StringArray)>> {
    let indexes = (first..call.arguments.len()).step_by(2);
    indexes
        .map(|index| Ok((K::column(call, index)?, Element::column(call, index + 1)?)))
        .collect()
}

fn object(call: &Call) -> Result<ArrayRef> {
    let pairs = pairs::<Text>(call, 0)?;
    let build = |row| {
        let members = pairs.iter().map(|(keys, values)| {
            member(Text::at(keys, row), Text::at(values, row).unwrap_or("null"))
        });
        normal(&format!(
            "{{{}}}",
            members.collect::<Result<Vec<_>>>()?.join(",")
        ))
        .map(Some)
    };
    Text::collect(call, (0..call.rows).map(build))
}

fn write(call: &Call, write: Write) -> Result<ArrayRef> {
    let texts = Text::column(call, 0)?;
    let pairs = pairs::<Path>(call, 1)?;
    let edit = |row| {
        let Some(text) = Text::at(&texts, row) else {
            return Ok(None);
        };
        let mut text = text.to_owned();
        // Checking the text after each write keeps the depth, and so all recursion, bounded.
        for (paths, values) in &pairs {
            let Some(path) = Path::at(paths, row) else {
                return Ok(None);
            };
            let mut document = parse(&text)?;
            path.write(
                &mut document,
                parse(Text::at(values, row).unwrap_or("null"))?,
                write,
            )?;
            text = normal(&document.to_string())?;
        }
        Ok(Some(text))
    };
    Text::collect(call, (0..call.rows).map(edit))
}

/// Paths that could match several values give an array.
fn extract(document: &Value, paths: &[&Path]) -> Option<Value> {
    let mut found: Vec<_> = paths
        .iter()
        .flat_map(|path| path.find(document))
        .cloned()
        .collect();
    match paths {
        [path] if !path.has_wildcard() => found.pop(),
        _ => (!found.is_empty()).then_some(Value::Array(found)),
    }
}

/// Looks at the document, or at the part of it that `path` names.
fn inspect<T>(
    text: &str,
    path: Option<&Path>,
    look: impl Fn(&Value) -> Option<T>,
) -> Result<Option<T>> {
    let document = parse(text)?;
    Ok(path
        .map_or(Ok(Some(&document)), |path| path.find_one(&document))?
        .and_then(look))
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "NULL",
        Value::Bool(_) => "BOOLEAN",
        Value::Number(number) if number.is_i64() => "INTEGER",
        Value::Number(number) if number.is_u64() => "UNSIGNED INTEGER",
        Value::Number(_) => "DOUBLE",
        Value::String(_) => "STRING",
        Value::Array(_) => "ARRAY",
        Value::Object(_) => "OBJECT",
    }
}

fn contains(target: &Value, wanted: &Value) -> bool {
    match (target, wanted) {
        (Value::Object(members), Value::Object(wanted)) => wanted.iter().all(|(key, wanted)| {
            members
                .get(key)
                .is_some_and(|member| contains(member, wanted))
        }),
        (Value::Array(items), _) => {
            let wanted = wanted
                .as_array()
                .map_or(std::slice::from_ref(wanted), Vec::as_slice);
            wanted
                .iter()
                .all(|wanted| items.iter().any(|item| contains(item, wanted)))
        }
        (Value::Number(left), Value::Number(right)) if left.is_f64() || right.is_f64() => {
            left.as_f64() == right.as_f64()
        }
        _ => target == wanted,
    }
}

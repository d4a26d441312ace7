//! JSON functions. They work on documents as text in normal form, which `value::json` describes.

mod node;
mod order;
mod path;

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::DataType;
use freshet_types::value::json::normalize;
use freshet_types::value::to_text;
use freshet_types::{Result, bail, error};
use itertools::Itertools;

pub(crate) use self::node::Node;
use self::node::{normal, quote, unquote};
use self::path::{Path, Write};
use crate::conversion::to_moments;
use crate::function::{Call, Function, wrong_count};
use crate::rows::{Flag, Int, Output, Parameter, Real, Rest, Text};

/// The Arrow type of a JSON document within a query. No other value has this type.
pub const JSON_TYPE: DataType = DataType::LargeUtf8;

pub fn is_json(data_type: &DataType) -> bool {
    *data_type == JSON_TYPE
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
                    Node::Array(items.flatten().collect()).print()
                })
            },
        ),
        paired("json_object", 0, object),
        writer("json_set", true, true),
        writer("json_insert", false, true),
        writer("json_replace", true, false),
        function!("json_extract", |document: Document,
                                   paths: Rest<Path>|
         -> Result<Option<Text>> {
            let paths = paths.collect::<Option<Vec<_>>>();
            paths.map_or(Ok(None), |paths| extract(document, &paths))
        }),
        function!("json_remove", |document: Document,
                                  paths: Rest<Path>|
         -> Result<Option<Text>> {
            let mut document = document.to_owned();
            for path in paths {
                let Some(path) = path else { return Ok(None) };
                document = path.remove(&document)?;
            }
            Ok(Some(document))
        }),
        function!("json_keys", |document: Document,
                                path: Option<Path>|
         -> Result<Option<Text>> {
            let Some(Node::Object(members)) = part(document, path)?.map(Node::open) else {
                return Ok(None);
            };
            let names = members.iter().map(|(name, _)| quote(name));
            Ok(Some(format!("[{}]", names.format(", "))))
        }),
    ];
    [
        documents.map(Function::returning_json).to_vec(),
        questions(),
        doris_readers(),
    ]
    .concat()
}

/// Returns the functions that the planner uses to cast, compare and sort documents.
pub(crate) fn planner_only() -> Vec<Function> {
    let try_parse = |call: &Call| match call.arguments[0].data_type() {
        DataType::Utf8 => rows!(call, |text: Text| -> Option<Text> { normalize(text) }),
        _ => cast_to_json(call),
    };
    let key = |call: &Call| -> Result<ArrayRef> {
        let values = elements(&call.arguments[0])?;
        let keys = values.iter().map(|value| Ok(value.map(order::key)));
        Text::collect(call, keys)
    };
    vec![
        Function::new(TRY_PARSE, 1..=1, |_| Ok(DataType::Utf8), try_parse).returning_json(),
        // A value that is not JSON gets the key that it would have within a document.
        Function::new("json_sort_key", 1..=1, |_| Ok(DataType::Utf8), key),
        function!("json_with_sort_key", |document: Document| -> Text {
            order::keyed(document)
        }),
        function!("json_without_sort_key", |keyed: Text| -> Text {
            order::without_key(keyed)
        })
        .returning_json(),
    ]
}

fn questions() -> Vec<Function> {
    vec![
        function!("json_quote", |text: Text| -> Text { quote(text) }),
        function!("json_unquote", |text: Text| -> Result<Text> {
            unquote(text)
        }),
        function!("json_valid", |text: Text| -> Flag {
            normalize(text).is_some()
        }),
        function!("json_type", |document: Document| -> Text {
            type_name(document)
        }),
        function!("json_length", |document: Document,
                                  path: Option<Path>|
         -> Result<Option<Int>> {
            Ok(part(document, path)?.map(|part| match Node::open(part) {
                Node::Scalar(_) => 1,
                other => other.children().len() as i64,
            }))
        }),
        function!("json_contains", |document: Document,
                                    wanted: Document,
                                    path: Option<Path>|
         -> Result<Option<Flag>> {
            Ok(part(document, path)?.map(|part| contains(part, wanted)))
        }),
        function!("json_contains_path", |document: Document,
                                         mode: Text,
                                         paths: Rest<Path>|
         -> Result<Option<Flag>> {
            let found: Option<Vec<_>> = paths
                .map(|path| Some(!path?.find(document).is_empty()))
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

/// Doris's typed extractors. They give NULL for invalid JSON, and for a value of another type.
fn doris_readers() -> Vec<Function> {
    let read = |text: &str, path: &Path| {
        let document = normalize(text)?;
        let found = extract(&document, &[path]).ok()??;
        Some(found.into_owned())
    };
    vec![
        function!(
            "json_extract_string get_json_string",
            |text: Text, path: Path| -> Option<Text> {
                let found = read(text, path).filter(|found| found != "null")?;
                unquote(&found).ok().map(Cow::into_owned)
            }
        ),
        function!(
            "json_extract_int json_extract_bigint get_json_int get_json_bigint",
            |text: Text, path: Path| -> Option<Int> { read(text, path)?.parse().ok() }
        ),
        function!(
            "json_extract_double get_json_double",
            |text: Text, path: Path| -> Option<Real> { read(text, path)?.parse().ok() }
        ),
    ]
}

/// Builds a function that takes `fewest` arguments and then any number of pairs.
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

/// The parameter kind for a document in normal form. An argument of another type is parsed as JSON.
struct Document;

impl Parameter for Document {
    type Column = StringArray;
    type Value<'a> = &'a str;

    fn column(call: &Call, index: usize) -> Result<StringArray> {
        let texts = Text::column(call, index)?;
        if is_json(call.arguments[index].data_type()) {
            return Ok(texts);
        }
        let documents = texts.iter().map(|text| text.map(normal).transpose());
        documents.collect()
    }

    fn at(column: &StringArray, row: usize) -> Option<&str> {
        Text::at(column, row)
    }
}

/// The parameter kind for a value that goes into a document. NULL becomes `null`.
struct Element;

impl Parameter for Element {
    type Column = StringArray;
    type Value<'a> = &'a str;

    fn column(call: &Call, index: usize) -> Result<StringArray> {
        elements(&call.arguments[index])
    }

    fn at(column: &StringArray, row: usize) -> Option<&str> {
        Some(Text::at(column, row).unwrap_or("null"))
    }
}

/// Converts each value to a document. NULL stays NULL.
pub(crate) fn elements(values: &ArrayRef) -> Result<StringArray> {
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
        other if other.is_numeric() || is_json(other) => to_text(values)?,
        _ => quoted(to_text(values)?),
    })
}

/// Returns the text from which a number or a date is read. For a document, that is the scalar that
/// it holds.
pub(crate) fn scalar_text(values: &ArrayRef) -> Result<StringArray> {
    let texts = to_text(values)?;
    if !is_json(values.data_type()) {
        return Ok(texts);
    }
    let plain = texts.iter().map(|text| match text {
        None | Some("null") => Ok(None),
        Some("true") => Ok(Some("1".into())),
        Some("false") => Ok(Some("0".into())),
        Some(text) => unquote(text).map(Some),
    });
    plain.collect()
}

pub(crate) fn member_name(name: Option<&str>) -> Result<String> {
    let unnamed = || error!(BadJson, "JSON documents may not contain NULL member names");
    name.map(str::to_owned).ok_or_else(unnamed)
}

/// The name of the function behind `TRY_CAST(value AS JSON)`.
pub(crate) const TRY_PARSE: &str = "try_json_parse";

fn cast_to_json(call: &Call) -> Result<ArrayRef> {
    Ok(Arc::new(match call.arguments[0].data_type().is_string() {
        true => Document::column(call, 0)?,
        false => Element::column(call, 0)?,
    }))
}

/// Reads the arguments from `first` on as pairs of a key and a value.
fn pairs<K: Parameter>(call: &Call, first: usize) -> Result<Vec<(K::Column, StringArray)>> {
    let indexes = (first..call.arguments.len()).step_by(2);
    indexes
        .map(|index| Ok((K::column(call, index)?, Element::column(call, index + 1)?)))
        .collect()
}

fn object(call: &Call) -> Result<ArrayRef> {
    let pairs = pairs::<Text>(call, 0)?;
    let build = |row| {
        let members = pairs.iter().map(|(names, values)| {
            let name = member_name(Text::at(names, row))?;
            Ok((name, Text::at(values, row).unwrap_or("null")))
        });
        let members = members.collect::<Result<Vec<_>>>()?;
        Node::object(members.into_iter()).print().map(Some)
    };
    Text::collect(call, (0..call.rows).map(build))
}

fn write(call: &Call, write: Write) -> Result<ArrayRef> {
    let documents = Document::column(call, 0)?;
    let pairs = pairs::<Path>(call, 1)?;
    let edit = |row| {
        let Some(mut document) = Document::at(&documents, row).map(str::to_owned) else {
            return Ok(None);
        };
        for (paths, values) in &pairs {
            let Some(path) = Path::at(paths, row) else {
                return Ok(None);
            };
            document = path.write(&document, Text::at(values, row).unwrap_or("null"), write)?;
        }
        Ok(Some(document))
    };
    Text::collect(call, (0..call.rows).map(edit))
}

/// JSON_EXTRACT. If the paths could match several values, the result is an array.
fn extract<'a>(document: &'a str, paths: &[&Path]) -> Result<Option<Cow<'a, str>>> {
    let mut found: Vec<_> = paths.iter().flat_map(|path| path.find(document)).collect();
    Ok(match paths {
        [path] if !path.has_wildcard() => found.pop().map(Cow::from),
        _ if found.is_empty() => None,
        _ => Some(Node::Array(found).print()?.into()),
    })
}

/// Returns the part of the document that `path` names, or all of it if there is no path.
fn part<'a>(document: &'a str, path: Option<&Path>) -> Result<Option<&'a str>> {
    path.map_or(Ok(Some(document)), |path| path.find_one(document))
}

fn type_name(document: &str) -> &'static str {
    match document.as_bytes()[0] {
        b'n' => "NULL",
        b't' | b'f' => "BOOLEAN",
        b'"' => "STRING",
        b'[' => "ARRAY",
        b'{' => "OBJECT",
        _ if document.parse::<i64>().is_ok() => "INTEGER",
        _ if document.parse::<u64>().is_ok() => "UNSIGNED INTEGER",
        _ => "DOUBLE",
    }
}

fn contains(target: &str, wanted: &str) -> bool {
    match (Node::open(target), Node::open(wanted)) {
        (Node::Object(members), Node::Object(wanted)) => {
            let members: std::collections::HashMap<_, _> = members.into_iter().collect();
            let has = |(name, wanted): &(String, &str)| {
                members.get(name).is_some_and(|it| contains(it, wanted))
            };
            wanted.iter().all(has)
        }
        (Node::Array(items), Node::Array(wanted)) => {
            let has = |wanted: &&str| items.iter().any(|item| contains(item, wanted));
            wanted.iter().all(has)
        }
        (Node::Array(items), _) => items.iter().any(|item| contains(item, wanted)),
        (Node::Scalar(_), Node::Scalar(_)) => order::key(target) == order::key(wanted),
        _ => false,
    }
}

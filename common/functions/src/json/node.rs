//! A document, opened one level at a time.
//!
//! Every part of a document in normal form is itself in normal form. So functions pass parts along as
//! text, and no number goes through a DOUBLE.

use std::borrow::Cow;
use std::collections::BTreeMap;

use freshet_types::value::json::{DEPTH_MAX, normalize};
use freshet_types::{Error, Result, error};
use itertools::Itertools;
use serde_json::value::RawValue;

pub enum Node<'a> {
    /// The names are unique, and in the order in which they print.
    Object(Vec<(String, &'a str)>),
    Array(Vec<&'a str>),
    Scalar(&'a str),
}

impl<'a> Node<'a> {
    /// `document` must be in normal form.
    pub fn open(document: &'a str) -> Self {
        const VALID: &str = "a document in normal form is JSON";
        match document.as_bytes()[0] {
            b'{' => {
                let members: BTreeMap<String, &RawValue> =
                    serde_json::from_str(document).expect(VALID);
                Self::object(members.into_iter().map(|(name, it)| (name, it.get())))
            }
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(document).expect(VALID);
                Self::Array(items.into_iter().map(RawValue::get).collect())
            }
            _ => Self::Scalar(document),
        }
    }

    /// Of the members that share a name, the last is kept.
    pub fn object(members: impl DoubleEndedIterator<Item = (String, &'a str)>) -> Self {
        let mut members = members.rev().collect_vec();
        members.sort_by(|(one, _), (other, _)| (one.len(), one).cmp(&(other.len(), other)));
        members.dedup_by(|(one, _), (other, _)| one == other);
        Self::Object(members)
    }

    pub fn children(self) -> Vec<&'a str> {
        match self {
            Self::Object(members) => members.into_iter().map(|(_, value)| value).collect(),
            Self::Array(items) => items,
            Self::Scalar(_) => Vec::new(),
        }
    }

    /// The normal form. It fails past the depth that all recursion over documents relies on.
    pub fn print(&self) -> Result<String> {
        let document = match self {
            Self::Object(members) => {
                let member = |(name, value): &(String, &str)| format!("{}: {value}", quote(name));
                format!("{{{}}}", members.iter().map(member).format(", "))
            }
            Self::Array(items) => format!("[{}]", items.iter().format(", ")),
            Self::Scalar(text) => (*text).to_owned(),
        };
        let brackets = document.bytes().filter(|byte| matches!(byte, b'[' | b'{'));
        if brackets.count() > DEPTH_MAX {
            normal(&document)?;
        }
        Ok(document)
    }
}

pub fn normal(text: &str) -> Result<String> {
    normalize(text).ok_or_else(|| match serde_json::from_str::<&RawValue>(text) {
        Err(cause) => invalid(cause),
        Ok(_) => error!(
            BadJson,
            "The JSON document has a bad escape, or is nested more than {DEPTH_MAX} deep"
        ),
    })
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The content of a string. Any other text is left as it is.
pub fn unquote(text: &str) -> Result<Cow<'_, str>> {
    match text.strip_prefix('"').and_then(|it| it.strip_suffix('"')) {
        Some(_) => serde_json::from_str(text).map(Cow::Owned).map_err(invalid),
        None => Ok(Cow::Borrowed(text)),
    }
}

fn invalid(cause: serde_json::Error) -> Error {
    error!(BadJson, "Invalid JSON text: {cause}")
}

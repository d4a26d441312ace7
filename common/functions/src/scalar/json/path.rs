//! JSON paths, such as `$.items[0].name`, `$[last]`, `$.*` and `$**.id`.

use freshet_types::{Result, bail, error};

use crate::function::BatchCall;
use crate::function::rows::{ParameterKind, Text};
use crate::value::json::JsonNode;

#[derive(Debug)]
pub struct SqlJsonPath(Vec<PathStep>);

#[derive(Debug)]
enum PathStep {
    Member(String),
    Element(ArrayIndex),
    Members,
    /// A range of elements, including both ends.
    Elements(ArrayIndex, ArrayIndex),
    /// `[*]`, which unlike a range does not treat a scalar as an array of one.
    AllElements,
    /// The value and everything inside it.
    Descendants,
}

#[derive(Clone, Copy, Debug)]
enum ArrayIndex {
    FromFirst(u32),
    FromLast(u32),
}

/// Whether a write replaces a value that is at its path, and whether it inserts one that is not.
#[derive(Clone, Copy)]
pub struct JsonWriteMode {
    pub replaces: bool,
    pub inserts: bool,
}

impl SqlJsonPath {
    pub fn parse(text: &str) -> Result<Self> {
        let steps = || {
            let mut rest = text.trim_ascii().strip_prefix('$')?;
            let mut steps = Vec::new();
            while !rest.is_empty() {
                let (step, after) = PathStep::parse(rest.trim_ascii_start())?;
                steps.push(step);
                rest = after;
            }
            (!matches!(steps.last(), Some(PathStep::Descendants))).then_some(Self(steps))
        };
        steps().ok_or_else(|| error!(Invalid, "Invalid JSON path expression '{text}'"))
    }

    pub fn has_wildcard(&self) -> bool {
        !self
            .0
            .iter()
            .all(|step| matches!(step, PathStep::Member(_) | PathStep::Element(_)))
    }

    pub fn find<'a>(&self, document: &'a str) -> Vec<&'a str> {
        self.0.iter().fold(vec![document], |values, step| {
            if let PathStep::Descendants = step {
                return descendants(values);
            }
            values
                .into_iter()
                .flat_map(|value| step.follow(value))
                .collect()
        })
    }

    /// Finds the single value at this path. Fails if the path has a wildcard.
    pub fn find_one<'a>(&self, document: &'a str) -> Result<Option<&'a str>> {
        self.refuse_wildcard()?;
        Ok(self.find(document).pop())
    }

    pub fn write(&self, document: &str, new: &str, write: JsonWriteMode) -> Result<String> {
        let edit = match (self.find_one(document)?, self.split_last(document)) {
            (Some(old), _) if write.replaces => Some((old, JsonNode::Scalar(new))),
            (None, Some((parent, last))) if write.inserts => {
                last.insert(parent, new).map(|node| (parent, node))
            }
            _ => None,
        };
        replace(document, edit)
    }

    pub fn remove(&self, document: &str) -> Result<String> {
        self.refuse_wildcard()?;
        if self.0.is_empty() {
            bail!(
                Invalid,
                "The path expression '$' is not allowed in this context"
            );
        }
        let parent = self.split_last(document);
        replace(
            document,
            parent.map(|(parent, last)| (parent, last.remove(parent))),
        )
    }

    /// Returns the value that all steps but the last lead to, and the last step.
    fn split_last<'a>(&self, document: &'a str) -> Option<(&'a str, &PathStep)> {
        let (last, leading) = self.0.split_last()?;
        let follow = |value, step: &PathStep| step.follow(value).pop();
        Some((leading.iter().try_fold(document, follow)?, last))
    }

    fn refuse_wildcard(&self) -> Result<()> {
        if self.has_wildcard() {
            return Err(error!(
                Invalid,
                "In this situation, path expressions may not contain the * and ** tokens or an array range"
            ));
        }
        Ok(())
    }
}

impl ParameterKind for SqlJsonPath {
    type Column = Vec<Option<Self>>;
    type Value<'a> = &'a Self;

    fn column(call: &BatchCall, index: usize) -> Result<Self::Column> {
        Text::column(call, index)?
            .iter()
            .map(|text| text.map(Self::parse).transpose())
            .collect()
    }

    fn at(paths: &Self::Column, row: usize) -> Option<&Self> {
        paths.get(row).unwrap_or(&paths[0]).as_ref()
    }
}

impl PathStep {
    /// Parses the first step in `text`, and returns it with the remaining text.
    fn parse(text: &str) -> Option<(Self, &str)> {
        if let Some(rest) = text.strip_prefix("**") {
            return Some((Self::Descendants, rest));
        }
        if let Some(rest) = text.strip_prefix('[') {
            let (inside, rest) = rest.split_once(']')?;
            let step = match inside.split_once(" to ") {
                Some((first, last)) => {
                    Self::Elements(ArrayIndex::parse(first)?, ArrayIndex::parse(last)?)
                }
                None if inside.trim() == "*" => Self::AllElements,
                None => Self::Element(ArrayIndex::parse(inside)?),
            };
            return Some((step, rest));
        }
        let rest = text.strip_prefix('.')?.trim_ascii_start();
        if let Some(rest) = rest.strip_prefix('*') {
            return Some((Self::Members, rest));
        }
        if rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            return Some((
                Self::Member(strings.next()?.ok()?),
                &rest[strings.byte_offset()..],
            ));
        }
        let after = rest
            .trim_start_matches(|letter: char| letter.is_alphanumeric() || "_$".contains(letter));
        let key = &rest[..rest.len() - after.len()];
        (!key.chars().next()?.is_ascii_digit()).then(|| (Self::Member(key.to_owned()), after))
    }

    fn follow<'a>(&self, value: &'a str) -> Vec<&'a str> {
        let range = |first: ArrayIndex, last: ArrayIndex| {
            let mut items = as_array(value);
            let (start, end) = (first.within(items.len()), last.within(items.len()) + 1);
            items.truncate(end.max(0) as usize);
            items.into_iter().skip(start.max(0) as usize).collect()
        };
        match self {
            Self::Member(name) => match JsonNode::open(value) {
                JsonNode::Object(members) => {
                    let member = members.into_iter().find(|(known, _)| known == name);
                    Vec::from_iter(member.map(|(_, value)| value))
                }
                _ => Vec::new(),
            },
            Self::Element(index) => range(*index, *index),
            Self::Elements(first, last) => range(*first, *last),
            Self::Members if value.starts_with('{') => JsonNode::open(value).children(),
            Self::AllElements if value.starts_with('[') => JsonNode::open(value).children(),
            _ => Vec::new(),
        }
    }

    /// Returns `parent` with `new` added where this step finds no value, or `None` if `parent`
    /// cannot hold a value there.
    fn insert<'a>(&self, parent: &'a str, new: &'a str) -> Option<JsonNode<'a>> {
        match (self, JsonNode::open(parent)) {
            (Self::Member(name), JsonNode::Object(members)) => Some(JsonNode::object(
                members.into_iter().chain([(name.clone(), new)]),
            )),
            (Self::Element(index), _) => {
                let mut items = as_array(parent);
                let is_before = index.within(items.len()) < 0;
                items.insert(if is_before { 0 } else { items.len() }, new);
                Some(JsonNode::Array(items))
            }
            _ => None,
        }
    }

    fn remove<'a>(&self, parent: &'a str) -> JsonNode<'a> {
        let mut node = JsonNode::open(parent);
        match (self, &mut node) {
            (Self::Member(name), JsonNode::Object(members)) => {
                members.retain(|(known, _)| known != name)
            }
            (Self::Element(index), JsonNode::Array(items)) => {
                _ = index.among(items.len()).map(|index| items.remove(index));
            }
            _ => {}
        }
        node
    }
}

impl ArrayIndex {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.trim().strip_prefix("last").map(str::trim) {
            None => Self::FromFirst(text.trim().parse().ok()?),
            Some("") => Self::FromLast(0),
            Some(back) => Self::FromLast(back.strip_prefix('-')?.trim().parse().ok()?),
        })
    }

    /// Returns the position in an array of this length. It may be out of bounds on either side.
    fn within(self, length: usize) -> i64 {
        match self {
            Self::FromFirst(index) => index.into(),
            Self::FromLast(back) => length as i64 - 1 - i64::from(back),
        }
    }

    fn among(self, length: usize) -> Option<usize> {
        usize::try_from(self.within(length))
            .ok()
            .filter(|index| *index < length)
    }
}

/// Returns an array's elements. Any other value counts as an array of one element.
fn as_array(value: &str) -> Vec<&str> {
    match value.starts_with('[') {
        true => JsonNode::open(value).children(),
        false => vec![value],
    }
}

/// Returns the values and everything inside them. Each appears once, even if one starting value
/// contains another.
fn descendants(mut pending: Vec<&str>) -> Vec<&str> {
    let mut seen = std::collections::HashSet::new();
    let mut found = Vec::new();
    pending.reverse();
    while let Some(value) = pending.pop() {
        if seen.insert(value.as_ptr()) {
            found.push(value);
            pending.extend(JsonNode::open(value).children().into_iter().rev());
        }
    }
    found
}

/// Replaces a part of `document` with a node. The part must be a slice of `document` itself.
fn replace(document: &str, edit: Option<(&str, JsonNode)>) -> Result<String> {
    let Some((part, node)) = edit else {
        return Ok(document.to_owned());
    };
    let start = part.as_ptr().addr() - document.as_ptr().addr();
    let (before, after) = (&document[..start], &document[start + part.len()..]);
    JsonNode::Scalar(&[before, &node.print()?, after].concat()).print()
}

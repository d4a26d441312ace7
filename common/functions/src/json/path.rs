//! JSON paths, such as `$.items[0].name`, `$[last]`, `$.*` and `$**.id`.

use freshet_common::{Result, error};
use itertools::Itertools;
use serde_json::Value;

use crate::function::Call;
use crate::rows::{Parameter, Text};

#[derive(Debug)]
pub struct Path(Vec<Step>);

#[derive(Debug)]
enum Step {
    Member(String),
    Element(Index),
    Members,
    /// Both ends are included.
    Elements(Index, Index),
    /// `[*]`, which unlike a range does not treat a scalar as an array of one.
    AllElements,
    /// The value and everything inside it.
    Descendants,
}

#[derive(Clone, Copy, Debug)]
enum Index {
    FromFirst(u32),
    FromLast(u32),
}

/// What a write does where the path has a value, and where it has none.
#[derive(Clone, Copy)]
pub struct Write {
    pub replaces: bool,
    pub inserts: bool,
}

impl Path {
    pub fn parse(text: &str) -> Result<Self> {
        let steps = || {
            let mut rest = text.trim_ascii().strip_prefix('$')?;
            let mut steps = Vec::new();
            while !rest.is_empty() {
                let (step, after) = Step::parse(rest.trim_ascii_start())?;
                steps.push(step);
                rest = after;
            }
            (!matches!(steps.last(), Some(Step::Descendants))).then_some(Self(steps))
        };
        steps().ok_or_else(|| error!(Invalid, "Invalid JSON path expression '{text}'"))
    }

    pub fn has_wildcard(&self) -> bool {
        !self
            .0
            .iter()
            .all(|step| matches!(step, Step::Member(_) | Step::Element(_)))
    }

    pub fn find<'a>(&self, document: &'a Value) -> Vec<&'a Value> {
        self.0.iter().fold(vec![document], |values, step| {
            if let Step::Descendants = step {
                return descendants(values);
            }
            values
                .into_iter()
                .flat_map(|value| step.follow(value))
                .collect()
        })
    }

    /// For the functions that work on one value.
    pub fn find_one<'a>(&self, document: &'a Value) -> Result<Option<&'a Value>> {
        self.refuse_wildcard()?;
        Ok(self.find(document).pop())
    }

    pub fn write(&self, document: &mut Value, new: Value, write: Write) -> Result<()> {
        self.refuse_wildcard()?;
        if let Some(old) = descend(document, &self.0) {
            if write.replaces {
                *old = new;
            }
        } else if write.inserts
            && let Some((last, leading)) = self.0.split_last()
        {
            match (descend(document, leading), last) {
                (Some(Value::Object(members)), Step::Member(key)) => {
                    drop(members.insert(key.clone(), new))
                }
                (Some(parent), Step::Element(index)) => {
                    let mut items = match parent.take() {
                        Value::Array(items) => items,
                        alone => vec![alone],
                    };
                    items.insert(
                        if index.within(items.len()) < 0 {
                            0
                        } else {
                            items.len()
                        },
                        new,
                    );
                    *parent = Value::Array(items);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn remove(&self, document: &mut Value) -> Result<()> {
        self.refuse_wildcard()?;
        let (last, leading) = self.0.split_last().ok_or_else(|| {
            error!(
                Invalid,
                "The path expression '$' is not allowed in this context"
            )
        })?;
        match (descend(document, leading), last) {
            (Some(Value::Object(members)), Step::Member(key)) => drop(members.remove(key)),
            (Some(Value::Array(items)), Step::Element(index)) => {
                drop(index.among(items.len()).map(|index| items.remove(index)))
            }
            _ => {}
        }
        Ok(())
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

impl Parameter for Path {
    type Column = Vec<Option<Self>>;
    type Value<'a> = &'a Self;

    fn column(call: &Call, index: usize) -> Result<Self::Column> {
        Text::column(call, index)?
            .iter()
            .map(|text| text.map(Self::parse).transpose())
            .collect()
    }

    fn at(paths: &Self::Column, row: usize) -> Option<&Self> {
        paths.get(row).unwrap_or(&paths[0]).as_ref()
    }
}

impl Step {
    /// The first step in `text`, and the text after it.
    fn parse(text: &str) -> Option<(Self, &str)> {
        if let Some(rest) = text.strip_prefix("**") {
            return Some((Self::Descendants, rest));
        }
        if let Some(rest) = text.strip_prefix('[') {
            let (inside, rest) = rest.split_once(']')?;
            let step = match inside.split_once(" to ") {
                Some((first, last)) => Self::Elements(Index::parse(first)?, Index::parse(last)?),
                None if inside.trim() == "*" => Self::AllElements,
                None => Self::Element(Index::parse(inside)?),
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

    fn follow<'a>(&self, value: &'a Value) -> Vec<&'a Value> {
        let items = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        let range = |first: Index, last: Index| {
            let end = (last.within(items.len()) + 1).clamp(0, items.len() as i64) as usize;
            items[..end]
                .iter()
                .skip(first.within(items.len()).max(0) as usize)
                .collect()
        };
        match self {
            Self::Member(key) => value.get(key).into_iter().collect(),
            Self::Element(index) => range(*index, *index),
            Self::Elements(first, last) => range(*first, *last),
            Self::Members if value.is_object() => children(value),
            Self::AllElements if value.is_array() => children(value),
            _ => Vec::new(),
        }
    }
}

impl Index {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.trim().strip_prefix("last").map(str::trim) {
            None => Self::FromFirst(text.trim().parse().ok()?),
            Some("") => Self::FromLast(0),
            Some(back) => Self::FromLast(back.strip_prefix('-')?.trim().parse().ok()?),
        })
    }

    /// May lie before or after the array.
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

/// In the order in which they print.
pub fn members(object: &serde_json::Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    object.iter().sorted_by_key(|(key, _)| (key.len(), *key))
}

fn children(value: &Value) -> Vec<&Value> {
    match value {
        Value::Object(object) => members(object).map(|(_, value)| value).collect(),
        Value::Array(items) => items.iter().collect(),
        _ => Vec::new(),
    }
}

/// Visits each value once, however the starting points nest.
fn descendants(mut pending: Vec<&Value>) -> Vec<&Value> {
    let mut seen = std::collections::HashSet::new();
    let mut found = Vec::new();
    pending.reverse();
    while let Some(value) = pending.pop() {
        if seen.insert(std::ptr::from_ref(value)) {
            found.push(value);
            pending.extend(children(value).into_iter().rev());
        }
    }
    found
}

fn descend<'a>(document: &'a mut Value, steps: &[Step]) -> Option<&'a mut Value> {
    steps
        .iter()
        .try_fold(document, |value, step| match (step, value) {
            (Step::Member(key), value) => value.get_mut(key),
            (Step::Element(index), Value::Array(items)) => {
                index.among(items.len()).map(|index| &mut items[index])
            }
            (Step::Element(index), alone) => index.among(1).map(|_| alone),
            _ => None,
        })
}

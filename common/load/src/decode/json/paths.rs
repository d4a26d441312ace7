//! Follows the paths of `jsonpaths` through a row.

use serde_json::value::RawValue;

use super::members::{JsonMember, each_member, members};
use crate::format::{JsonPath, JsonPathStep};

impl JsonPath {
    pub(super) fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn starts_with(&self, key: &str) -> bool {
        matches!(self.0.first(), Some(JsonPathStep::Key(first)) if first == key)
    }

    /// Follows the path from the top-level member that its first step names.
    pub(super) fn follow_from_member<'a>(&self, member: &'a RawValue) -> Option<&'a RawValue> {
        self.0[1..]
            .iter()
            .try_fold(member, |value, step| step.take(value.get()))
    }
}

impl JsonPathStep {
    fn take<'a>(&self, value: &'a str) -> Option<&'a RawValue> {
        match self {
            Self::Key(wanted) => {
                let mut found = None;
                let read = each_member(value, |key, member| {
                    if key == *wanted {
                        found = Some(member);
                    }
                });
                read.ok().and(found)
            }
            Self::Index(index) => {
                let items: Vec<&RawValue> = serde_json::from_str(value).ok()?;
                items.get(*index).copied()
            }
        }
    }
}

/// Checks a path that found no value in `object`. Fails if the missing key is there in another
/// spelling that none of `paths` reads. `unmatched` holds the top-level members that no path
/// enters.
pub(super) fn check_spelling(
    path: &JsonPath,
    paths: &[JsonPath],
    object: &str,
    unmatched: &[JsonMember],
) -> Result<(), String> {
    let letters = |name| {
        str::chars(name)
            .filter(|c| c.is_alphanumeric())
            .flat_map(char::to_lowercase)
    };
    let (mut depth, mut value, nested);
    (depth, value) = (0, object);
    let siblings = match path.0.len() {
        1 => unmatched,
        _ => {
            while let Some(inner) = path.0.get(depth).and_then(|step| step.take(value)) {
                (depth, value) = (depth + 1, inner.get());
            }
            nested = members(value);
            &nested
        }
    };
    let Some(JsonPathStep::Key(wanted)) = path.0.get(depth) else {
        return Ok(());
    };
    let is_read = |key: &str| {
        let step = JsonPathStep::Key(key.to_owned());
        paths.iter().any(|other| other.0.get(depth) == Some(&step))
    };
    match siblings
        .iter()
        .find(|(key, _)| letters(key).eq(letters(wanted)) && !is_read(key))
    {
        Some((key, _)) => Err(format!(
            "jsonpaths asks for '{wanted}', but the row spells it '{key:.100}'"
        )),
        None => Ok(()),
    }
}

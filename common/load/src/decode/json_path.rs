//! The paths of `jsonpaths`: `$`, then any of `.key`, `."a key"` and `[index]`.

use std::str::FromStr;

use freshet_common::{Error, Result, error};
use serde_json::value::RawValue;

use super::json::each_member;

/// Each step reads its value again, so this bounds the work for a row.
const STEPS_MAX: usize = 100;

#[derive(Clone, Debug)]
pub struct JsonPath(Vec<Step>);

#[derive(Clone, Debug)]
enum Step {
    Key(String),
    Index(usize),
}

impl FromStr for JsonPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        steps(text).map(Self).ok_or_else(|| {
            error!(
                Invalid,
                "`{text:.200}` in jsonpaths is not a path such as $.order.lines[0].\"unit price\""
            )
        })
    }
}

fn steps(text: &str) -> Option<Vec<Step>> {
    let (mut rest, mut steps) = (text.trim().strip_prefix('$')?, Vec::new());
    // Doris spells the whole object `$.`.
    if rest == "." {
        return Some(steps);
    }
    while !rest.is_empty() && steps.len() < STEPS_MAX {
        let step;
        (step, rest) = if let Some(quoted) = rest.strip_prefix(".\"") {
            let (key, rest) = quoted.split_once('"')?;
            (Step::Key(key.to_owned()), rest)
        } else if let Some(index) = rest.strip_prefix('[').filter(|_| !steps.is_empty()) {
            let (index, rest) = index.split_once(']')?;
            (Step::Index(index.parse().ok()?), rest)
        } else {
            let bare = rest.strip_prefix('.')?;
            let (key, rest) = bare.split_at(bare.find(['.', '[']).unwrap_or(bare.len()));
            (!matches!(key, "" | "*")).then(|| (Step::Key(key.to_owned()), rest))?
        };
        steps.push(step);
    }
    rest.is_empty().then_some(steps)
}

impl JsonPath {
    pub(super) fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn starts_with(&self, key: &str) -> bool {
        matches!(self.0.first(), Some(Step::Key(first)) if first == key)
    }

    /// Takes the steps after the first.
    pub(super) fn follow_from_member<'a>(&self, member: &'a RawValue) -> Option<&'a RawValue> {
        self.0[1..]
            .iter()
            .try_fold(member, |value, step| match step {
                Step::Key(wanted) => {
                    let mut found = None;
                    let visit = |key: &str, member| {
                        if key == wanted {
                            found = Some(member);
                        }
                    };
                    each_member(value.get(), visit).ok()?;
                    found
                }
                Step::Index(index) => {
                    let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
                    items.get(*index).copied()
                }
            })
    }
}

//! Parses the paths of `jsonpaths`: `$`, then any of `.key`, `."a key"` and `[index]`.

use std::str::FromStr;

use freshet_types::{Error, Result, error};

/// The most steps in a path. Each step scans its JSON value again, so this bounds the work for a
/// row.
const STEPS_MAX: usize = 100;

#[derive(Clone, Debug)]
pub struct JsonPath(pub(crate) Vec<JsonPathStep>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum JsonPathStep {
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

fn steps(text: &str) -> Option<Vec<JsonPathStep>> {
    let (mut rest, mut steps) = (text.trim().strip_prefix('$')?, Vec::new());
    // Doris spells the whole object `$.`.
    if rest == "." {
        return Some(steps);
    }
    while !rest.is_empty() && steps.len() < STEPS_MAX {
        let step;
        (step, rest) = if let Some(quoted) = rest.strip_prefix(".\"") {
            let (key, rest) = quoted.split_once('"')?;
            (JsonPathStep::Key(key.to_owned()), rest)
        } else if let Some(index) = rest.strip_prefix('[').filter(|_| !steps.is_empty()) {
            let (index, rest) = index.split_once(']')?;
            (JsonPathStep::Index(index.parse().ok()?), rest)
        } else {
            let bare = rest.strip_prefix('.')?;
            let (key, rest) = bare.split_at(bare.find(['.', '[']).unwrap_or(bare.len()));
            (!matches!(key, "" | "*")).then(|| (JsonPathStep::Key(key.to_owned()), rest))?
        };
        steps.push(step);
    }
    rest.is_empty().then_some(steps)
}

//! Regular expressions. They run in linear time, so backreferences and lookaround are errors, and
//! letter case matters unless the flags hold `i`.

use std::ops::RangeInclusive;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use freshet_types::{Result, bail, error};
use regex::{Captures, Match, Regex, RegexBuilder};

use super::{check_size, length, offset_of};
use crate::function::check::CheckRule::Integer;
use crate::function::rows::{Flag, Int, Text};
use crate::function::{BatchCall, SqlFunction};

type RegexKernel = fn(&BatchCall, &mut RegexCache) -> Result<ArrayRef>;

pub(super) fn functions() -> Vec<SqlFunction> {
    let function = |name, arity: RangeInclusive<usize>, returns: DataType, kernel: RegexKernel| {
        SqlFunction::new(
            name,
            arity,
            move |_| Ok(returns.clone()),
            move |call| kernel(call, &mut RegexCache::default()),
        )
    };
    vec![
        function("regexp_like", 2..=3, DataType::Boolean, like),
        function("regexp_substr", 2..=5, DataType::Utf8, substring)
            .converting(&[(2, Integer), (3, Integer)]),
        function("regexp_instr", 2..=6, DataType::Int64, position).converting(&[
            (2, Integer),
            (3, Integer),
            (4, Integer),
        ]),
        function("regexp_replace", 3..=6, DataType::Utf8, replace)
            .converting(&[(3, Integer), (4, Integer)]),
        function("regexp_extract", 3..=3, DataType::Utf8, extract).converting(&[(2, Integer)]),
    ]
}

/// Caches the last compiled pattern, since the next row nearly always has the same one.
#[derive(Default)]
struct RegexCache(Option<(Regex, String)>);

impl RegexCache {
    fn compile(&mut self, pattern: &str, flags: Option<&str>) -> Result<&Regex> {
        let flags = flags.unwrap_or_default();
        let latest = self
            .0
            .take()
            .filter(|latest| latest.0.as_str() == pattern && latest.1 == flags);
        let compiled = match latest {
            Some(latest) => latest,
            None => (build(pattern, flags)?, flags.to_owned()),
        };
        Ok(&self.0.insert(compiled).0)
    }
}

fn build(pattern: &str, flags: &str) -> Result<Regex> {
    let mut builder = RegexBuilder::new(pattern);
    for flag in flags.chars() {
        match flag {
            'c' | 'i' => builder.case_insensitive(flag == 'i'),
            'm' => builder.multi_line(true),
            'n' => builder.dot_matches_new_line(true),
            'u' => builder.crlf(false),
            _ => bail!(
                Invalid,
                "Invalid match mode flag '{flag}' in regular expression"
            ),
        };
    }
    builder
        .build()
        .map_err(|cause| error!(Invalid, "Illegal argument to a regular expression: {cause}"))
}

fn start_of_search(text: &str, from: Option<i64>) -> Result<usize> {
    offset_of(text, from.unwrap_or(1))
        .ok_or_else(|| error!(Invalid, "Index out of bounds in regular expression search"))
}

/// Returns the byte offset at which the search starts, and the match in the text from there on.
fn search<'a>(
    regex: &Regex,
    text: &'a str,
    from: Option<i64>,
    occurrence: Option<i64>,
) -> Result<(usize, Option<Match<'a>>)> {
    let start = start_of_search(text, from)?;
    let skipped = occurrence.unwrap_or(1).max(1) as usize - 1;
    Ok((start, regex.find_iter(&text[start..]).nth(skipped)))
}

fn like(call: &BatchCall, cache: &mut RegexCache) -> Result<ArrayRef> {
    rows!(call, |text: Text,
                 pattern: Text,
                 flags: Option<Text>|
     -> Result<Flag> {
        Ok(cache.compile(pattern, flags)?.is_match(text))
    })
}

fn substring(call: &BatchCall, cache: &mut RegexCache) -> Result<ArrayRef> {
    rows!(call, |text: Text,
                 pattern: Text,
                 from: Option<Int>,
                 occurrence: Option<Int>,
                 flags: Option<Text>|
     -> Result<Option<Text>> {
        let (_, found) = search(cache.compile(pattern, flags)?, text, from, occurrence)?;
        Ok(found.map(|found| found.as_str()))
    })
}

fn position(call: &BatchCall, cache: &mut RegexCache) -> Result<ArrayRef> {
    rows!(call, |text: Text,
                 pattern: Text,
                 from: Option<Int>,
                 occurrence: Option<Int>,
                 after: Option<Int>,
                 flags: Option<Text>|
     -> Result<Int> {
        let (start, found) = search(cache.compile(pattern, flags)?, text, from, occurrence)?;
        let offset = found.map(|found| {
            if after.unwrap_or(0) == 0 {
                found.start()
            } else {
                found.end()
            }
        });
        Ok(offset.map_or(0, |offset| length(&text[..start + offset]) + 1))
    })
}

fn replace(call: &BatchCall, cache: &mut RegexCache) -> Result<ArrayRef> {
    rows!(call, |text: Text,
                 pattern: Text,
                 template: Text,
                 from: Option<Int>,
                 occurrence: Option<Int>,
                 flags: Option<Text>|
     -> Result<Text> {
        let (before, text) = text.split_at(start_of_search(text, from)?);
        let (skipped, count) = match occurrence.unwrap_or(0) {
            0 => (0, usize::MAX),
            only => (only.max(1) as usize - 1, 1),
        };
        let mut replaced = before.to_owned();
        let mut copied = 0;
        for groups in cache
            .compile(pattern, flags)?
            .captures_iter(text)
            .skip(skipped)
            .take(count)
        {
            let found = groups.get_match();
            replaced.push_str(&text[copied..found.start()]);
            expand(template, &groups, &mut replaced)?;
            copied = found.end();
        }
        Ok(replaced + &text[copied..])
    })
}

/// Expands a replacement template: `$1` is a group, and a backslash escapes the next character.
fn expand(template: &str, groups: &Captures, into: &mut String) -> Result<()> {
    let mut rest = template.chars().peekable();
    while let Some(next) = rest.next() {
        match next {
            '\\' => into.extend(rest.next()),
            '$' => {
                let mut number = None;
                while let Some(digit) = rest.peek().and_then(|digit| digit.to_digit(10))
                    && let longer = number.unwrap_or(0) * 10 + digit as usize
                    && longer < groups.len()
                {
                    number = Some(longer);
                    rest.next();
                }
                let Some(number) = number else {
                    bail!(
                        Invalid,
                        "The replacement '{template}' names a group that the regular expression lacks"
                    );
                };
                into.push_str(groups.get(number).map_or("", |group| group.as_str()));
            }
            plain => into.push(plain),
        }
        check_size(into.len())?;
    }
    Ok(())
}

/// As in Doris, no match gives empty text.
fn extract(call: &BatchCall, cache: &mut RegexCache) -> Result<ArrayRef> {
    rows!(call, |text: Text,
                 pattern: Text,
                 group: Int|
     -> Result<Text> {
        let groups = cache.compile(pattern, None)?.captures(text);
        let found = groups.and_then(|groups| groups.get(usize::try_from(group).ok()?));
        Ok(found.map_or("", |found| found.as_str()))
    })
}

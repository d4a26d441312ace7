//! Values as spreadsheets save them. Nothing says which locale did, so a value with two readings
//! is refused.

use std::borrow::Cow;

use freshet_common::schema::{Column, ColumnType};
use freshet_common::value::{Misfit, parse};

use crate::Csv;

/// What may stand between groups of three digits.
const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// Whether a line is what an empty row of the sheet is saved as.
pub fn is_blank(line: &[u8], format: &Csv) -> bool {
    let is_filler = |byte: &u8| *byte == b' ' || format.separator.contains(byte);
    let mut rest = line;
    loop {
        rest = match rest {
            [] => return true,
            [first, rest @ ..] if is_filler(first) => rest,
            [open, close, rest @ ..]
                if open == close
                    && format.enclose == Some(*open)
                    && rest.first().is_none_or(is_filler) =>
            {
                rest
            }
            _ => return false,
        };
    }
}

/// The value as SQL would spell it, or `None` for NULL.
pub fn respell<'a>(
    text: &'a str,
    column: &Column,
    format: &Csv,
) -> Result<Option<Cow<'a, str>>, String> {
    let (kind, value) = (column.column_type, text.trim());
    let ambiguous = |reason: &str| {
        let name = &column.name;
        format!("The value '{value:.64}' for column '{name}' ({kind}) is ambiguous: {reason}")
    };
    let scale = match kind {
        ColumnType::Char { .. } | ColumnType::Varchar { .. } | ColumnType::String => {
            return Ok(Some(text.into()));
        }
        _ if value.is_empty() => return Ok(None),
        ColumnType::Date | ColumnType::DateTime { .. } if has_two_readings_as_date(value) => {
            return Err(ambiguous(
                "either number may be the month; write it as YYYY-MM-DD",
            ));
        }
        ColumnType::Decimal { scale, .. } => scale,
        ColumnType::Float | ColumnType::Double => u8::MAX,
        _ if kind.integer_bits().is_some() => 0,
        _ => return Ok(Some(value.into())),
    };
    if scale != u8::MAX && value.contains('.') && value.contains("E+") {
        return Err(ambiguous(
            "a spreadsheet drops digits to write it so; save it in full",
        ));
    }
    // Spreadsheets separate by semicolons where a point marks thousands.
    let point_is_decimal = scale >= 3 && !format.separator.starts_with(b";");
    let number = plain_number(value, point_is_decimal).map_err(ambiguous)?;
    if scale == 0 && has_fraction(&number) {
        return Err(Misfit::BadValue.error(column, value).message);
    }
    Ok(Some(number))
}

/// Takes out the marks between thousands, and makes a decimal comma a point. What is no such
/// number is left as it is.
fn plain_number(text: &str, point_is_decimal: bool) -> Result<Cow<'_, str>, &'static str> {
    let digits = text.trim_start_matches(['-', '+']);
    let Some((last, mark)) = digits.char_indices().rfind(|(_, c)| !c.is_ascii_digit()) else {
        return Ok(text.into());
    };
    let (sign, before) = (&text[..text.len() - digits.len()], &digits[..last]);
    let after = &digits[last + mark.len_utf8()..];
    let is_point = matches!(mark, '.' | ',');
    if is_point && is_digits(before) {
        return match is_grouped(digits, mark) && (mark == ',' || !point_is_decimal) {
            true => Err(
                "its mark may stand for thousands or for decimals; write it without one, \
                 or with another number of decimals",
            ),
            false if mark == ',' && is_digits(after) => {
                Ok(format!("{sign}{before}.{after}").into())
            }
            false => Ok(text.into()),
        };
    }
    let others = GROUP_MARKS.iter().filter(|other| **other != mark);
    let group_mark = others.copied().find(|other| is_grouped(before, *other));
    Ok(match group_mark {
        Some(other) if is_point && is_digits(after) => {
            format!("{sign}{}.{after}", before.replace(other, "")).into()
        }
        _ if GROUP_MARKS.contains(&mark) && is_grouped(digits, mark) => {
            text.replace(mark, "").into()
        }
        _ => text.into(),
    })
}

fn has_fraction(number: &str) -> bool {
    match number.split_once('.') {
        Some((_, fraction)) if is_digits(fraction) => fraction.bytes().any(|digit| digit != b'0'),
        _ => number.contains(['e', 'E']) && number.parse().is_ok_and(|it: f64| it.fract() != 0.0),
    }
}

/// Whether `text` is digits with `mark` between their thousands.
fn is_grouped(text: &str, mark: char) -> bool {
    text.split_once(mark).is_some_and(|(first, rest)| {
        (first.len() <= 3 && is_digits(first) && !first.starts_with('0'))
            && rest
                .split(mark)
                .all(|group| group.len() == 3 && is_digits(group))
    })
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn has_two_readings_as_date(text: &str) -> bool {
    let is_month = |part: &str| {
        part.parse()
            .is_ok_and(|month: u8| (1..=12).contains(&month))
    };
    let parts = text.split(['/', '.', '-']).take(2);
    parts.filter(|part| is_month(part)).count() == 2 && parse::datetime(text).is_none()
}

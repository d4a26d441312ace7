//! Normalizes JSON text as MySQL does: a space follows each comma and colon, and an object's keys
//! are unique and ordered by length, then by bytes.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::write_float;

/// How deep arrays and objects may nest.
pub const DEPTH_MAX: usize = 100;

/// The normal form of a document, or `None` if it is not JSON or nests too deep. Numbers keep all
/// their digits.
pub fn normalize(text: &str) -> Option<String> {
    let mut out = String::with_capacity(text.len());
    write_raw(serde_json::from_str(text).ok()?, DEPTH_MAX, &mut out)?;
    Some(out)
}

fn write_raw(raw: &RawValue, depth_left: usize, out: &mut String) -> Option<()> {
    let text = raw.get();
    let nested = |raw: &RawValue, out: &mut String| write_raw(raw, depth_left - 1, out);
    match text.as_bytes().first()? {
        b'{' | b'[' if depth_left == 0 => return None,
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            write_object(members.iter().map(|(key, raw)| (key, *raw)), out, nested)?;
        }
        b'[' => write_array(
            serde_json::from_str::<Vec<&RawValue>>(text).ok()?,
            out,
            nested,
        )?,
        b'"' if text.contains('\\') => {
            write_string(&serde_json::from_str::<String>(text).ok()?, out)
        }
        b'-' | b'0'..=b'9' => write_number(text, out),
        _ => out.push_str(text),
    }
    Some(())
}

fn write_object<'a, T>(
    members: impl Iterator<Item = (&'a String, T)>,
    out: &mut String,
    write: impl Fn(T, &mut String) -> Option<()>,
) -> Option<()> {
    let mut members: Vec<_> = members.collect();
    members.sort_by_key(|&(key, _)| (key.len(), key));
    write_list(['{', '}'], members, out, |(key, value), out| {
        write_string(key, out);
        out.push_str(": ");
        write(value, out)
    })
}

fn write_array<T>(
    items: impl IntoIterator<Item = T>,
    out: &mut String,
    write: impl Fn(T, &mut String) -> Option<()>,
) -> Option<()> {
    write_list(['[', ']'], items, out, write)
}

fn write_list<T>(
    [open, close]: [char; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut String,
    write: impl Fn(T, &mut String) -> Option<()>,
) -> Option<()> {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push_str(", ");
        }
        write(item, out)?;
    }
    out.push(close);
    Some(())
}

fn write_string(text: &str, out: &mut String) {
    out.push_str(&serde_json::to_string(text).expect("any text is a JSON string"));
}

/// Writes a number as MySQL prints a double. An integer stays as written, and so does any other
/// number whose digits a double would change.
fn write_number(text: &str, out: &mut String) {
    let start = out.len();
    if text.contains(['.', 'e', 'E'])
        && let Ok(value) = text.parse::<f64>()
        && value.is_finite()
    {
        write_float(value, out);
        if significant_digits(&out[start..]) == significant_digits(text) {
            if !out[start..].contains(['.', 'e']) {
                out.push_str(".0");
            }
            return;
        }
        out.truncate(start);
    }
    out.push_str(text);
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.chars().take_while(|char| !matches!(char, 'e' | 'E'));
    let digits: String = mantissa.filter(char::is_ascii_digit).collect();
    digits.trim_matches('0').to_owned()
}

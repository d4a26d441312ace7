//! Sort keys for JSON values. Comparing the keys' bytes gives MySQL's order of the values.
//!
//! `null` is lowest, then come numbers, strings, objects, arrays and booleans. Two values have the
//! same key only if they are equal, as `20` and `20.0` are. No key is a prefix of another.

use std::fmt::Write;

use crate::value::json::{JsonNode, unquote};

/// Ends a string or an array. It sorts below anything that could continue one.
const END: char = '\0';
/// Escapes the two lowest characters within a string, so that they sort above [`END`].
const ESCAPE: char = '\u{1}';

pub fn key(document: &str) -> String {
    let mut key = String::with_capacity(document.len());
    write_key(document, &mut key);
    key
}

/// Returns the key followed by the document, for functions such as MIN, which return the value that
/// they compare.
pub fn keyed(document: &str) -> String {
    format!("{}{END}{document}", key(document))
}

/// Undoes [`keyed`]. The document cannot contain [`END`], since JSON escapes control characters.
pub fn without_key(keyed: &str) -> &str {
    keyed.rsplit(END).next().unwrap_or(keyed)
}

fn write_key(document: &str, out: &mut String) {
    match JsonNode::open(document) {
        JsonNode::Scalar("null") => out.push('a'),
        JsonNode::Scalar("false") => out.push('h'),
        JsonNode::Scalar("true") => out.push('i'),
        JsonNode::Scalar(string) if string.starts_with('"') => {
            out.push('e');
            write_string(&unquote(string).expect("it is in normal form"), out);
        }
        JsonNode::Scalar(number) => write_number(number, out),
        JsonNode::Object(members) => {
            let _ = write!(out, "f{:08x}", members.len());
            for (name, value) in members {
                write_string(&name, out);
                write_key(value, out);
            }
        }
        JsonNode::Array(items) => {
            out.push('g');
            items.into_iter().for_each(|item| write_key(item, out));
            out.push(END);
        }
    }
}

fn write_string(text: &str, out: &mut String) {
    for character in text.chars() {
        match character {
            END => out.extend([ESCAPE, '0']),
            ESCAPE => out.extend([ESCAPE, '1']),
            other => out.push(other),
        }
    }
    out.push(END);
}

/// Writes the sign, the power of ten of the first digit, and the digits. For a negative number the
/// power and the digits are complemented, which reverses their order.
fn write_number(number: &str, out: &mut String) {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let magnitude = mantissa.trim_start_matches('-');
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let all = [whole, fraction].concat();
    let digits = all.trim_start_matches('0');
    let places = whole.len() as i64 - (all.len() - digits.len()) as i64;
    // The cast saturates, however long the exponent is.
    let exponent = exponent.parse::<f64>().unwrap_or_default() as i64;
    let power = exponent.saturating_add(places).cast_unsigned() ^ (1 << 63);
    let _ = match digits.trim_end_matches('0') {
        "" => write!(out, "c"),
        digits if mantissa.starts_with('-') => {
            let complemented = digits.bytes().map(|digit| char::from(b'9' + b'0' - digit));
            write!(out, "b{:016x}{}~", !power, complemented.collect::<String>())
        }
        digits => write!(out, "d{power:016x}{digits}{END}"),
    };
}

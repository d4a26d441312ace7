//! What a request's headers ask of a load. A header with an empty value counts as absent.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue};
use freshet_common::schema::Column;
use freshet_common::{Result, bail, error};

pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(600);
const TIMEOUT_SECONDS_MAX: u64 = 3 * 24 * 3600;
const LABEL_BYTES_MAX: usize = 128;

/// Headers of the protocol that must keep their default, if they have one. Ignoring any other value
/// would load the wrong rows.
const FIXED_HEADERS: &[(&str, Option<&str>)] = &[
    ("format", Some("csv")),
    ("compress_type", None),
    ("line_delimiter", Some(r"\n")),
    ("enclose", None),
    ("escape", None),
    ("skip_lines", Some("0")),
    ("hidden_columns", None),
    ("read_json_by_line", Some("false")),
    ("strip_outer_array", Some("false")),
    ("jsonpaths", None),
    ("where", None),
    ("merge_type", Some("APPEND")),
    ("delete", None),
    ("function_column.sequence_col", None),
    ("partial_columns", Some("false")),
    ("strict_mode", Some("true")),
    ("max_filter_ratio", Some("0")),
    ("two_phase_commit", Some("false")),
];

pub struct Options {
    pub separator: Vec<u8>,
    pub timeout: Duration,
    columns: Option<String>,
}

impl Options {
    pub fn parse(headers: &HeaderMap) -> Result<Self> {
        for &(name, default) in FIXED_HEADERS {
            if let Some(value) = text(headers, name)
                && !default.is_some_and(|default| same_value(&value, default))
            {
                bail!(Unsupported, "the header `{name}: {value}` is not supported");
            }
        }
        let separator = bytes(headers, "column_separator").map_or(vec![b'\t'], unescape);
        if separator.contains(&b'\n') {
            bail!(Invalid, "column_separator cannot hold a line end");
        }
        let timeout = text(headers, "timeout")
            .map(|value| parse_timeout(&value))
            .transpose()?;
        Ok(Self {
            separator,
            timeout: timeout.unwrap_or(TIMEOUT_DEFAULT),
            columns: text(headers, "columns"),
        })
    }

    /// Refuses a `columns` header that says anything but the default: `columns`, in order.
    pub fn check_columns(&self, columns: &[Column]) -> Result<()> {
        let Some(header) = &self.columns else {
            return Ok(());
        };
        let names: Vec<_> = header
            .split(',')
            .map(|name| name.trim().trim_matches('`'))
            .collect();
        if names.len() != columns.len()
            || !columns
                .iter()
                .zip(names)
                .all(|(column, name)| column.is_named(name))
        {
            bail!(
                Unsupported,
                "the header `columns: {header}` is not supported: it may only list the table's columns in order"
            );
        }
        Ok(())
    }
}

/// The label that the client gave, unchecked, or else a new one.
pub fn label(headers: &HeaderMap) -> String {
    text(headers, "label").unwrap_or_else(|| format!("load_{:032x}", rand::random::<u128>()))
}

/// Checks the form of a label, whether from a load or from `INSERT ... WITH LABEL`.
pub fn check_label(label: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_:-".contains(&byte);
    if !(1..=LABEL_BYTES_MAX).contains(&label.len()) || !label.bytes().all(allowed) {
        bail!(
            Invalid,
            "Label [{label:.200}] is not valid: a label is 1 to {LABEL_BYTES_MAX} of A-Z, a-z, 0-9, `_`, `:` and `-`"
        );
    }
    Ok(())
}

fn bytes<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    headers
        .get(name)
        .map(HeaderValue::as_bytes)
        .filter(|value| !value.is_empty())
}

fn text(headers: &HeaderMap, name: &str) -> Option<String> {
    bytes(headers, name).map(|value| String::from_utf8_lossy(value).into_owned())
}

fn same_value(value: &str, default: &str) -> bool {
    match (value.parse::<f64>(), default.parse::<f64>()) {
        (Ok(value), Ok(default)) => value == default,
        _ => unescape(value.as_bytes()).eq_ignore_ascii_case(&unescape(default.as_bytes())),
    }
}

fn parse_timeout(value: &str) -> Result<Duration> {
    let seconds = value
        .parse()
        .ok()
        .filter(|seconds| (1..=TIMEOUT_SECONDS_MAX).contains(seconds));
    seconds.map(Duration::from_secs).ok_or_else(|| {
        error!(
            Invalid,
            "timeout must be from 1 to {TIMEOUT_SECONDS_MAX} seconds, not `{value}`"
        )
    })
}

/// Reads `\t`, `\n`, `\r`, `\\`, and `\x` with pairs of hex digits. Any other byte stands for itself.
fn unescape(mut rest: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let (byte, length) = match rest {
            [] => return bytes,
            [b'\\', b'x' | b'X', digits @ ..] if hex_byte(digits).is_some() => {
                rest = digits;
                while let Some(byte) = hex_byte(rest) {
                    bytes.push(byte);
                    rest = &rest[2..];
                }
                continue;
            }
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [byte, ..] => (*byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

fn hex_byte(text: &[u8]) -> Option<u8> {
    let digit = |index| char::from(*text.get(index)?).to_digit(16);
    u8::try_from(digit(0)? * 16 + digit(1)?).ok()
}

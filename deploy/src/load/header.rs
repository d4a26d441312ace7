//! Finds the header of a CSV file that a spreadsheet has saved, and with it the separator.

use std::cmp::Reverse;
use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use freshet_load::{Csv, Dialect, split_line};

use super::Headers;

const SEPARATORS: [&str; 6] = [", ", "; ", ",", ";", "\t", "|"];
/// How far down the header may be.
const LINES_MAX: usize = 100;

/// One way to read one line as the header.
struct Reading<'a> {
    /// From 1.
    line: usize,
    separator: &'static str,
    /// Each name in the line, with the column that it stands for.
    names: Vec<(String, Option<&'a String>)>,
}

impl Reading<'_> {
    fn known(&self) -> usize {
        self.names
            .iter()
            .filter(|(_, column)| column.is_some())
            .count()
    }

    fn unknown(&self) -> impl Iterator<Item = &String> {
        let names = self
            .names
            .iter()
            .filter(|(name, column)| column.is_none() && !name.is_empty());
        names.map(|(name, _)| name)
    }
}

/// The headers that load a file which starts with `head`. It reports what they leave out.
pub fn describe(head: &[u8], columns: &[String]) -> Result<Headers> {
    let is_utf_16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    ensure!(!is_utf_16, "line 1: The file is UTF-16, not UTF-8 text");
    // Old Macs end lines with a carriage return alone.
    let first_end = head.iter().position(|byte| b"\r\n".contains(byte));
    let line_end = match first_end.map(|at| &head[at..]) {
        Some([b'\r', next, ..]) if *next != b'\n' && !head.windows(2).any(|it| it == b"\r\n") => {
            b'\r'
        }
        _ => b'\n',
    };
    let lines: Vec<_> = head
        .split(|byte| *byte == line_end)
        .take(LINES_MAX)
        .collect();
    let ways = (1..=lines.len()).flat_map(|line| SEPARATORS.map(|separator| (line, separator)));
    let readings = ways.filter_map(|(line, separator)| read(&lines, line, separator, columns));
    // A title may name a column, and rows of data may name several.
    let is_sure = |reading: &Reading| reading.known() > 1 && reading.unknown().count() == 0;
    let best = readings.clone().find(is_sure).or_else(|| {
        readings.min_by_key(|reading| (Reverse(reading.known()), reading.unknown().count()))
    });
    let Some(header) = best.filter(|reading| reading.known() > 0) else {
        bail!(
            "no header: none of the first {LINES_MAX} lines names the table's columns ({})",
            columns.join(", ")
        );
    };
    let line = header.line;
    ensure!(
        str::from_utf8(lines[line - 1]).is_ok(),
        "line {line}: The header is not UTF-8 text"
    );
    if let Some(name) = header.unknown().next() {
        bail!(
            "line {line}: The header names {name:?}, which is not one of the table's columns ({})",
            columns.join(", ")
        );
    }

    let mut notes = io::stderr().lock();
    for (number, skipped) in (1..line).zip(&lines) {
        let text = String::from_utf8_lossy(skipped.trim_ascii());
        if !text.is_empty() {
            writeln!(
                notes,
                "Skipped line {number}, above the header: {:?}",
                format!("{text:.80}")
            )?;
        }
    }
    let mut fields = Vec::new();
    for (number, (_, column)) in (1..).zip(&header.names) {
        fields.push(match column {
            Some(name) => format!("`{}`", name.replace('`', "``")),
            None => {
                writeln!(notes, "Skipped column {number}, which has no name")?;
                "__FRESHET_UNNAMED__".to_owned()
            }
        });
    }
    let is_missing = |column: &&String| header.names.iter().all(|(_, it)| *it != Some(*column));
    for column in columns.iter().filter(is_missing) {
        writeln!(
            notes,
            "Column {column:?} is not in the file, so it takes its default"
        )?;
    }
    let escape = |byte| format!(r"\x{byte:02x}");
    Ok(vec![
        ("csv_dialect", "spreadsheet".into()),
        (
            "column_separator",
            header.separator.bytes().map(escape).collect(),
        ),
        ("line_delimiter", escape(line_end)),
        ("enclose", "\"".into()),
        ("skip_lines", line.to_string()),
        ("columns", fields.join(",")),
    ])
}

fn read<'a>(
    lines: &[&[u8]],
    number: usize,
    separator: &'static str,
    columns: &'a [String],
) -> Option<Reading<'a>> {
    let format = Csv {
        separator: separator.into(),
        enclose: Some(b'"'),
        ..Csv::new(Dialect::Spreadsheet)
    };
    let split = |line: &[u8]| split_line(line.strip_suffix(b"\r").unwrap_or(line), &format);
    let names = split(lines[number - 1])?;
    // A space belongs to the separator only if the first row has it too.
    if separator.ends_with(' ') {
        let first_row = lines[number..]
            .iter()
            .find(|it| !it.trim_ascii().is_empty())?;
        if names.len() < 2 || split(first_row)?.len() != names.len() {
            return None;
        }
    }
    let name = |name: Vec<u8>| {
        let name = String::from_utf8_lossy(&name).trim().to_owned();
        let find = |wanted: &str| columns.iter().find(|it| it.to_lowercase() == wanted);
        let lower = name.to_lowercase();
        let column = find(&lower).or_else(|| find(&lower.replace(' ', "_")));
        (name, column)
    };
    Some(Reading {
        line: number,
        separator,
        names: names.into_iter().map(name).collect(),
    })
}

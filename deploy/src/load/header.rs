//! Finds the header of a CSV file that a spreadsheet has saved, and with it the separator.

use std::cmp::Reverse;
use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use freshet_load::{Csv, Dialect, NameKey, Similarity, split_line};
use freshet_types::schema::is_same_column_name;

use super::{Headers, escape, line_end, parameters, quote_name};
use crate::cli::Load;

const SEPARATORS: [&str; 6] = [", ", "; ", ",", ";", "\t", "|"];
/// How far down the header may be.
const LINES_MAX: usize = 100;

/// What the names in a header can be.
struct Table<'a> {
    columns: &'a [String],
    /// Of each column.
    keys: Vec<NameKey>,
    skipped: &'a [String],
}

impl<'a> Table<'a> {
    /// The column with that name, or else the only one whose name is equivalent.
    fn column(&self, name: &str) -> Option<&'a String> {
        let exact = self.columns.iter().find(|it| is_same_column_name(it, name));
        exact.or_else(|| {
            let (key, columns) = (NameKey::new(name), self.columns.iter().zip(&self.keys));
            let mut equivalent =
                columns.filter(|(_, other)| key.compare(other) == Some(Similarity::Equivalent));
            let (column, _) = equivalent.next()?;
            equivalent.next().is_none().then_some(column)
        })
    }
}

/// One way to read one line as the header.
struct Reading<'a> {
    /// From 1.
    line: usize,
    separator: &'static str,
    /// Each name in the line, with the column that it stands for. A skipped field has neither.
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
///
/// A file of one column shows no separator, so it is taken to have `usual_separator`.
pub fn describe(
    head: &[u8],
    columns: &[String],
    usual_separator: &'static str,
    load: &Load,
) -> Result<Headers> {
    let is_utf_16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    ensure!(!is_utf_16, "line 1: The file is UTF-16; save it as UTF-8");
    // After a carriage return alone, the server takes any line end.
    let line_end = line_end(head);
    let lines = head.split(|byte| *byte == b'\n');
    let lines = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let lines = lines.flat_map(|line| line.split(|byte| line_end.as_bytes() == [*byte]));
    let lines: Vec<_> = lines.take(LINES_MAX).collect();
    let table = Table {
        columns,
        keys: columns.iter().map(|it| NameKey::new(it)).collect(),
        skipped: &load.skip_field,
    };
    let ways = (1..=lines.len()).flat_map(|line| SEPARATORS.map(|separator| (line, separator)));
    let readings = ways.filter_map(|(line, separator)| read(&lines, line, separator, &table));
    // A title may name a column, and rows of data may name several.
    let is_sure = |reading: &Reading| reading.known() > 1 && reading.unknown().count() == 0;
    let best = readings.clone().find(is_sure).or_else(|| {
        readings
            .clone()
            .min_by_key(|reading| (Reverse(reading.known()), reading.unknown().count()))
    });
    let Some(header) = best.filter(|reading| reading.known() > 0) else {
        bail!(
            "no header: none of the first {LINES_MAX} lines names the table's columns ({})",
            columns.join(", ")
        );
    };
    // Rows may stand between two headers, so the later one cannot be taken.
    let above = readings.take_while(|reading| reading.line < header.line);
    let mut rivals = above.filter(|it| it.known() >= header.known().min(2));
    if let Some((line, name)) = rivals.find_map(|it| Some((it.line, it.unknown().next()?.clone())))
    {
        bail!(
            "line {line}: The line names columns of the table, and so does line {}. If it is the \
             header, rename {name:?} or give --skip-field; if not, remove it",
            header.line
        );
    }
    let line = header.line;
    ensure!(
        str::from_utf8(lines[line - 1]).is_ok(),
        "line {line}: The header is not UTF-8 text"
    );
    if let Some(name) = header.unknown().next() {
        bail!(
            "line {line}: The header names {name:?}, which is not one of the table's columns ({}); \
             rename it, or give --skip-field",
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
            Some(name) => quote_name(name),
            None => {
                writeln!(
                    notes,
                    "Skipped column {number}, which has no name or is in --skip-field"
                )?;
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
    let is_one_column = header.names.len() == 1;
    let separator = if is_one_column {
        usual_separator
    } else {
        header.separator
    };
    let mut dialect = String::from("spreadsheet");
    for (name, value) in parameters(&load.conventions) {
        dialect += &format!("; {name}={value}");
    }
    // No program that leaves values unquoted puts quotes around a name.
    let is_quoted = lines[line - 1].contains(&b'"') && matches!(separator, "\t" | "|");
    if is_quoted && load.conventions.quotes.is_none() {
        dialect += "; quotes=double";
    }
    Ok(vec![
        ("csv_dialect", dialect),
        ("column_separator", escape(separator)),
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
    table: &Table<'a>,
) -> Option<Reading<'a>> {
    let format = Csv {
        separator: separator.into(),
        enclose: Some(b'"'),
        ..Csv::new(Dialect::Spreadsheet)
    };
    let split = |line: &[u8]| split_line(line, &format);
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
        if table
            .skipped
            .iter()
            .any(|it| is_same_column_name(it, &name))
        {
            return (String::new(), None);
        }
        let column = table.column(&name);
        (name, column)
    };
    Some(Reading {
        line: number,
        separator,
        names: names.into_iter().map(name).collect(),
    })
}

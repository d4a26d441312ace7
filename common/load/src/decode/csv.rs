//! Lines of separated fields.
//!
//! A field is *enclosed* if it starts with the enclosing byte. It then runs to the next such byte
//! that is neither doubled nor escaped, and may hold separators and line ends.

use std::ops::Range;

use freshet_common::Result;
use freshet_common::schema::ColumnType;
use memchr::memmem::Finder;
use memchr::{memchr, memchr2};

use super::cells::Cells;
use super::records::{Chunk, Content, Frame, Framing};
use super::rows::{Batch, Mapper};
use super::spreadsheet;
use crate::{Csv, Dialect};

const EXCERPT_BYTES_MAX: usize = 100;

pub struct Scanner {
    format: Csv,
    separator: Finder<'static>,
    delimiter: Finder<'static>,
}

struct Field {
    /// Within its enclosing bytes, if it has any.
    text: Range<usize>,
    is_enclosed: bool,
}

impl Scanner {
    pub fn new(mut format: Csv) -> Self {
        // That only says that the enclosing byte is doubled, as it always may be.
        format
            .escape
            .take_if(|escape| format.enclose == Some(*escape));
        Self {
            separator: Finder::new(&format.separator).into_owned(),
            delimiter: Finder::new(&format.line_delimiter).into_owned(),
            format,
        }
    }

    pub fn decode(&self, chunk: &Chunk, mapper: &Mapper) -> Result<Batch> {
        use ColumnType::{Char, String, Varchar};

        let (bytes, slots) = (&chunk.bytes[..], mapper.mapping.fields());
        let mut cells = Cells::new(mapper, chunk.records.len());
        // One check of the whole chunk is much quicker than one of each field.
        let checked = str::from_utf8(bytes).unwrap_or_default();
        let is_spreadsheet = self.format.dialect == Dialect::Spreadsheet;
        let (mut fields, mut unescaped) = (Vec::with_capacity(slots.len()), Vec::new());
        let bare_separator = self.bare_separator(bytes);
        for (row, record) in chunk.records.iter().enumerate() {
            let split = match bare_separator {
                Some(mark) => Ok(split_bare(bytes, record, mark, slots.len(), &mut fields)),
                None => self.split(bytes, record.clone(), slots.len(), &mut fields),
            };
            match split {
                Ok(found) if found == slots.len() => {}
                split => {
                    let wrong =
                        |found| self.wrong_count(found, slots.len(), &bytes[record.clone()]);
                    cells.refuse_row(row, split.map_or_else(str::to_owned, wrong));
                    continue;
                }
            }
            for (index, (field, slot)) in fields.iter().zip(slots).enumerate() {
                let raw = &bytes[field.text.clone()];
                let holds_text = || {
                    matches!(
                        slot.column.column_type,
                        Char { .. } | Varchar { .. } | String
                    )
                };
                if (raw.is_empty() && !holds_text()) || (!field.is_enclosed && self.is_null(raw)) {
                    cells.push_null(index);
                    continue;
                }
                let is_escaped = bare_separator.is_none()
                    && self.unescape(raw, field.is_enclosed, &mut unescaped);
                let text = match is_escaped {
                    true => str::from_utf8(&unescaped).ok(),
                    false => (checked.get(field.text.clone())).or_else(|| str::from_utf8(raw).ok()),
                };
                match text {
                    None => cells.push_undecodable(row, index),
                    Some(text) if !is_spreadsheet => cells.push_text(row, index, text),
                    Some(text) => match spreadsheet::respell(text, &slot.column, &self.format) {
                        Ok(Some(text)) => cells.push_text(row, index, &text),
                        Ok(None) => cells.push_null(index),
                        Err(cause) => cells.push_misfit(row, index, || cause),
                    },
                }
            }
        }
        cells.finish(&chunk.places)
    }

    /// The separator, if it is one byte and nothing in `bytes` is enclosed or escaped.
    fn bare_separator(&self, bytes: &[u8]) -> Option<u8> {
        let mut special = self.format.enclose.iter().chain(&self.format.escape);
        match self.format.separator[..] {
            [separator] if special.all(|byte| memchr(*byte, bytes).is_none()) => Some(separator),
            _ => None,
        }
    }

    /// Counts the fields of `record`, a range of `bytes`, and keeps the first `wanted`.
    #[inline]
    fn split(
        &self,
        bytes: &[u8],
        record: Range<usize>,
        wanted: usize,
        fields: &mut Vec<Field>,
    ) -> Result<usize, &'static str> {
        let (bytes, mut start) = (&bytes[..record.end], record.start);
        let mut found = 0;
        fields.clear();
        loop {
            let is_enclosed = self.is_enclosed(bytes, start);
            let rest = match is_enclosed {
                true => self.closing(bytes, start).ok_or(NEVER_CLOSED)?,
                false => start,
            };
            let separator = self.find(&self.separator, bytes, rest);
            let end = separator.unwrap_or(bytes.len());
            if is_enclosed && end != rest {
                return Err("Text follows the closing quote of a field");
            }
            found += 1;
            if found <= wanted {
                let margin = usize::from(is_enclosed);
                let text = start + margin..end - margin;
                fields.push(Field { text, is_enclosed });
            }
            if separator.is_none() {
                return Ok(found);
            }
            start = end + self.format.separator.len();
        }
    }

    #[inline]
    fn is_enclosed(&self, bytes: &[u8], start: usize) -> bool {
        (self.format.enclose).is_some_and(|enclose| bytes.get(start) == Some(&enclose))
    }

    /// The offset after the byte that closes the one at `opening`.
    fn closing(&self, bytes: &[u8], opening: usize) -> Option<usize> {
        let enclose = bytes[opening];
        let escape = self.format.escape.unwrap_or(enclose);
        let mut at = opening + 1;
        loop {
            at += memchr2(enclose, escape, bytes.get(at..)?)?;
            if bytes[at] == enclose && bytes.get(at + 1) != Some(&enclose) {
                return Some(at + 1);
            }
            at += 2;
        }
    }

    /// The offset of the next marker at or after `from` that is not escaped.
    #[inline]
    fn find(&self, marker: &Finder, bytes: &[u8], mut from: usize) -> Option<usize> {
        loop {
            let found = from
                + match marker.needle() {
                    [byte] => memchr(*byte, &bytes[from..])?,
                    _ => marker.find(&bytes[from..])?,
                };
            let (Dialect::MySql, Some(escape)) = (self.format.dialect, self.format.escape) else {
                return Some(found);
            };
            let before = bytes[from..found].iter().rev();
            if before.take_while(|byte| **byte == escape).count() % 2 == 0 {
                return Some(found);
            }
            from = found + 1;
        }
    }

    #[inline]
    fn is_null(&self, raw: &[u8]) -> bool {
        match self.format.dialect {
            Dialect::Plain | Dialect::Spreadsheet => raw == br"\N",
            Dialect::MySql => {
                self.format
                    .escape
                    .is_some_and(|escape| raw == [escape, b'N'])
                    || (self.format.enclose.is_some() && raw == b"NULL")
            }
        }
    }

    /// Puts a field's value in `out`, unless that is `raw` itself.
    #[inline]
    fn unescape(&self, raw: &[u8], is_enclosed: bool, out: &mut Vec<u8>) -> bool {
        let (escape, enclose) = (self.format.escape, self.format.enclose);
        let doubled = enclose.filter(|_| is_enclosed);
        let is_present = |byte: Option<u8>| byte.is_some_and(|byte| memchr(byte, raw).is_some());
        if !is_present(escape) && !is_present(doubled) {
            return false;
        }
        out.clear();
        let mut bytes = raw.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            let protected = match self.format.dialect {
                _ if Some(byte) == doubled => bytes.next(),
                _ if Some(byte) != escape => None,
                Dialect::MySql => bytes.next().map(mysql_escape),
                _ => bytes.next_if(|next| [escape, enclose].contains(&Some(*next))),
            };
            out.push(protected.unwrap_or(byte));
        }
        true
    }

    fn wrong_count(&self, found: usize, expected: usize, record: &[u8]) -> String {
        let excerpt = String::from_utf8_lossy(&record[..record.len().min(EXCERPT_BYTES_MAX)]);
        format!(
            "The row has {found} field{} instead of {expected}, with the separator `{}`: {excerpt:?}",
            if found == 1 { "" } else { "s" },
            self.format.separator.escape_ascii()
        )
    }
}

/// As [`Scanner::split`]. Most fields are too short to repay a search of their own, so this marks
/// all the separators in a window at once.
#[inline]
fn split_bare(
    bytes: &[u8],
    record: &Range<usize>,
    separator: u8,
    wanted: usize,
    fields: &mut Vec<Field>,
) -> usize {
    const WINDOW: usize = u32::BITS as usize;
    let marks_in = |window: &[u8]| {
        let bits = window.iter().enumerate();
        bits.fold(0, |marks, (at, byte)| {
            marks | u32::from(*byte == separator) << at
        })
    };
    let (mut start, mut found) = (record.start, 0);
    fields.clear();
    let mut end_field = |end: usize| {
        found += 1;
        if found <= wanted {
            let (text, is_enclosed) = (start..end, false);
            fields.push(Field { text, is_enclosed });
        }
        start = end + 1;
    };
    for base in record.clone().step_by(WINDOW) {
        // A fixed length lets the compiler use vector instructions.
        let mut marks = match bytes[base..].first_chunk::<WINDOW>() {
            Some(window) => marks_in(window),
            None => marks_in(&bytes[base..]),
        };
        marks &= u32::MAX >> WINDOW.saturating_sub(record.end - base);
        while marks != 0 {
            end_field(base + marks.trailing_zeros() as usize);
            marks &= marks - 1;
        }
    }
    end_field(record.end);
    found
}

const NEVER_CLOSED: &str = "A quoted field is never closed";

fn mysql_escape(letter: u8) -> u8 {
    match letter {
        b'0' => 0,
        b'b' => 0x08,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'Z' => 0x1a,
        other => other,
    }
}

/// The values in one line, or `None` if its quotes are wrong.
pub fn split_line(line: &[u8], format: &Csv) -> Option<Vec<Vec<u8>>> {
    let (scanner, mut fields) = (Scanner::new(format.clone()), Vec::new());
    (scanner.split(line, 0..line.len(), usize::MAX, &mut fields)).ok()?;
    let value = |field: Field| {
        let (raw, mut value) = (&line[field.text], Vec::new());
        match scanner.unescape(raw, field.is_enclosed, &mut value) {
            true => value,
            false => raw.to_vec(),
        }
    };
    Some(fields.into_iter().map(value).collect())
}

/// Finds the rows of a file, and counts off what is skipped at its start.
pub struct Lines {
    scanner: Scanner,
    /// The names of the fields in order, if a header must agree with them.
    expected: Vec<String>,
}

impl Lines {
    pub fn new(format: Csv) -> Self {
        Self {
            scanner: Scanner::new(format),
            expected: Vec::new(),
        }
    }

    pub fn expecting(self, expected: Vec<String>) -> Self {
        Self { expected, ..self }
    }

    /// Fields are read by position, so a column's name in another place means swapped values.
    fn check_header(&self, header: &[u8]) -> Result<(), String> {
        let names = split_line(header, &self.scanner.format).unwrap_or_default();
        for (found, name) in names.iter().enumerate() {
            let name = String::from_utf8_lossy(name);
            let name = name.trim().trim_matches('"');
            let mut expected = self.expected.iter();
            let place = expected.position(|column| column.eq_ignore_ascii_case(name));
            if let Some(place) = place.filter(|place| *place != found) {
                return Err(format!(
                    "The header has '{name}' as field {}, but it is column {} of the table; list \
                     the file's fields in `columns`",
                    found + 1,
                    place + 1
                ));
            }
        }
        Ok(())
    }

    /// Given the first line end, finds the first that is in no enclosed field. The outer `None`
    /// means that such a field is still open.
    fn row_end(&self, text: &[u8], mut at: usize, mut end: Option<usize>) -> Option<Option<usize>> {
        let scanner = &self.scanner;
        loop {
            if scanner.is_enclosed(text, at) {
                at = scanner.closing(text, at)?;
                if end.is_some_and(|end| end < at) {
                    end = scanner.find(&scanner.delimiter, text, at);
                }
            }
            match scanner.find(&scanner.separator, &text[..end.unwrap_or(text.len())], at) {
                Some(separator) => at = separator + scanner.format.separator.len(),
                None => return Some(end),
            }
        }
    }
}

impl Framing for Lines {
    fn next(&mut self, text: &[u8], is_last: bool) -> Result<Option<Frame>, String> {
        let (scanner, format) = (&self.scanner, &self.scanner.format);
        let mut end = scanner.find(&scanner.delimiter, text, 0);
        let line = &text[..end.unwrap_or(text.len())];
        let start = match &format.line_prefix[..] {
            _ if format.skip_lines > 0 => None,
            [] => Some(0),
            prefix => memchr::memmem::find(line, prefix).map(|at| at + prefix.len()),
        };
        let mut lines = 1;
        if let (Some(start), Some(enclose)) = (start, format.enclose)
            && memchr(enclose, line).is_some()
        {
            match self.row_end(text, start, end) {
                Some(row_end) if row_end == end => {}
                Some(row_end) => {
                    end = row_end;
                    let row = &text[..end.unwrap_or(text.len())];
                    lines += scanner.delimiter.find_iter(row).count() as u64;
                }
                None if is_last => return Err(NEVER_CLOSED.into()),
                None => return Ok(None),
            }
        }
        let (mut end, length) = match end {
            Some(end) => (end, end + format.line_delimiter.len()),
            None if is_last => (text.len(), text.len()),
            None => return Ok(None),
        };
        end -= usize::from(format.line_delimiter == b"\n" && text[..end].ends_with(b"\r"));
        let is_blank = |row: &[u8]| match format.dialect {
            Dialect::Spreadsheet => spreadsheet::is_blank(row, format),
            _ => row.is_empty(),
        };
        let content = match start {
            Some(start) if start > end || is_blank(&text[start..end]) => Content::Blank,
            Some(start) if !format.has_header => Content::Record(start..end),
            _ => {
                if let Some(start) = start {
                    self.check_header(&text[start..end])?;
                }
                let format = &mut self.scanner.format;
                (format.skip_lines, format.has_header) =
                    (format.skip_lines.saturating_sub(1), false);
                Content::Skipped
            }
        };
        Ok(Some(Frame {
            content,
            length,
            lines,
        }))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn both_ways_to_split_agree() {
        let scanner = Scanner::new(Csv {
            separator: b",".into(),
            ..Csv::new(Dialect::Plain)
        });
        let mut random = StdRng::seed_from_u64(1);
        let texts = |fields: Vec<Field>| Vec::from_iter(fields.into_iter().map(|it| it.text));
        for _ in 0..2000 {
            let bytes = Vec::from_iter((0..100).map(|_| b"abc,"[random.random_range(0..4)]));
            let start = random.random_range(0..=bytes.len());
            let record = start..random.random_range(start..=bytes.len());
            let (wanted, mut quick, mut general) = (random.random_range(1..30), vec![], vec![]);
            assert_eq!(
                Ok(split_bare(&bytes, &record, b',', wanted, &mut quick)),
                scanner.split(&bytes, record, wanted, &mut general)
            );
            assert_eq!(texts(quick), texts(general));
        }
    }
}

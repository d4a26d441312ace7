//! Decodes lines of separated fields straight into Arrow arrays.

use std::ops::Range;

use arrow::array::ArrayRef;
use freshet_common::schema::{Column, ColumnType};
use freshet_common::value::{ColumnBuilder, Misfit};
use memchr::memmem::Finder;
use memchr::{memchr, memchr_iter};

pub const ROW_BYTES_MAX: usize = 16 << 20;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Decoder {
    columns: Vec<Column>,
    separator: Finder<'static>,
}

/// The rows of one chunk.
pub struct Decoded {
    pub columns: Vec<ArrayRef>,
    pub rows: u64,
    /// Blank ones included.
    pub lines: u64,
}

pub struct BadRow {
    /// Counted from 1 at the start of its chunk.
    pub line: u64,
    /// The position of the field at fault, from 1.
    pub field: Option<usize>,
    pub cause: String,
}

impl Decoder {
    pub fn new(columns: Vec<Column>, separator: &[u8]) -> Self {
        Self {
            columns,
            separator: Finder::new(separator).into_owned(),
        }
    }

    /// Decodes every line of `chunk`, or stops at the first that is not a row of the table.
    pub fn decode(&self, mut chunk: &[u8], starts_file: bool) -> Result<Decoded, BadRow> {
        if starts_file {
            chunk = chunk.strip_prefix(BYTE_ORDER_MARK).unwrap_or(chunk);
        }
        // A row takes at least a byte for each column, which bounds what blank lines can reserve.
        let capacity = memchr_iter(b'\n', chunk)
            .count()
            .min(chunk.len() / self.columns.len())
            + 1;
        let builder = |column: &Column| ColumnBuilder::new(column.column_type, capacity);
        let mut builders: Vec<_> = self.columns.iter().map(builder).collect();
        // One check of the whole chunk is much quicker than one of each field.
        let checked = str::from_utf8(chunk).unwrap_or_default();
        let mut fields = Vec::with_capacity(self.columns.len());
        let (mut start, mut lines, mut rows) = (0, 0, 0);

        while start < chunk.len() {
            let end = memchr(b'\n', &chunk[start..]).map_or(chunk.len(), |length| start + length);
            let row = start..end - usize::from(chunk[start..end].ends_with(b"\r"));
            start = end + 1;
            lines += 1;
            if row.is_empty() {
                continue;
            }
            let bad_row = |field, cause| BadRow {
                line: lines,
                field,
                cause,
            };
            self.split(chunk, row, &mut fields)
                .map_err(|cause| bad_row(None, cause))?;
            for (index, (field, builder)) in fields.drain(..).zip(&mut builders).enumerate() {
                let column = &self.columns[index];
                let text = checked
                    .get(field.clone())
                    .or_else(|| str::from_utf8(&chunk[field]).ok());
                let bad_field = |cause| bad_row(Some(index + 1), cause);
                let text = text.ok_or_else(|| {
                    bad_field(format!(
                        "The value for column '{}' is not UTF-8 text",
                        column.name
                    ))
                })?;
                push(builder, column, text)
                    .map_err(|misfit| bad_field(misfit.error(column, text).message))?;
            }
            rows += 1;
        }
        let columns = builders.iter_mut().map(ColumnBuilder::finish).collect();
        Ok(Decoded {
            columns,
            rows,
            lines,
        })
    }

    /// Finds one field for each column in `row`, a range of `chunk`.
    fn split(
        &self,
        chunk: &[u8],
        row: Range<usize>,
        fields: &mut Vec<Range<usize>>,
    ) -> Result<(), String> {
        if row.len() > ROW_BYTES_MAX {
            return Err(format!(
                "The row is longer than the limit of {} MiB",
                ROW_BYTES_MAX >> 20
            ));
        }
        let separator = self.separator.needle();
        let expected = self.columns.len();
        let (mut start, mut found) = (row.start, 1);
        loop {
            let rest = &chunk[start..row.end];
            let length = match separator {
                [byte] => memchr(*byte, rest),
                _ => self.separator.find(rest),
            };
            let Some(length) = length else { break };
            if found < expected {
                fields.push(start..start + length);
            }
            found += 1;
            start += length + separator.len();
        }
        fields.push(start..row.end);
        if found == expected {
            return Ok(());
        }
        Err(format!(
            "The row has {found} field{} but the table has {expected} column{}; column_separator is `{}`",
            plural(found),
            plural(expected),
            separator.escape_ascii()
        ))
    }
}

#[inline]
fn push(builder: &mut ColumnBuilder, column: &Column, text: &str) -> Result<(), Misfit> {
    use ColumnType::{Char, String, Varchar};

    let holds_text = || matches!(column.column_type, Char { .. } | Varchar { .. } | String);
    let is_null = text == r"\N" || (text.is_empty() && !holds_text());
    if !is_null {
        return builder.push_text(text);
    }
    if !column.nullable {
        return Err(Misfit::NullValue);
    }
    builder.push_null();
    Ok(())
}

fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

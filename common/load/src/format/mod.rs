//! Describes a file's format, as a load's headers or its `LOAD DATA` statement give it.

mod json_path;

use freshet_types::{Result, bail};

pub use self::json_path::JsonPath;
pub(crate) use self::json_path::JsonPathStep;

#[derive(Clone, Debug)]
pub enum FileFormat {
    Csv(CsvFormat),
    Json(JsonFormat),
    Parquet,
    /// An IPC file, or IPC streams, which may be compressed as a whole.
    Arrow(Option<Compression>),
}

#[derive(Clone, Debug)]
pub struct CsvFormat {
    pub dialect: CsvDialect,
    /// Only [`CsvDialect::Spreadsheet`] uses these.
    pub conventions: CsvConventions,
    pub separator: Vec<u8>,
    pub line_delimiter: Vec<u8>,
    /// If not empty, a row starts after this, and a line without it is skipped.
    pub line_prefix: Vec<u8>,
    pub enclose: Option<u8>,
    pub escape: Option<u8>,
    pub skip_lines: u64,
    /// Whether the first row is a header rather than data.
    pub has_header: bool,
    pub compression: Option<Compression>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CsvDialect {
    /// `escape` protects only itself and the enclosing byte.
    Plain,
    /// A file from an unknown program and locale. A row of empty fields may be blank, and a value
    /// with two readings is refused unless the [`CsvConventions`] choose one.
    Spreadsheet,
    /// `escape` protects any byte, and turns some letters into control characters.
    MySql,
}

/// What the user has said about the program that wrote a file. `None` means unknown.
#[derive(Clone, Debug, Default)]
pub struct CsvConventions {
    /// An unquoted field with this text is NULL.
    pub null_text: Option<Vec<u8>>,
    /// Whether a backslash starts an escape, as in the text that MySQL and PostgreSQL export.
    pub has_escapes: Option<bool>,
    pub has_quotes: Option<bool>,
    pub decimal_mark: Option<char>,
    /// The order of day and month in a date that ends with its year.
    pub date_order: Option<DateOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Debug)]
pub struct JsonFormat {
    /// The bytes that end each object, or `None` if the objects are in an array.
    pub line_delimiter: Option<Vec<u8>>,
    /// One path for each source field. Without paths, fields are found by name.
    pub paths: Option<Vec<JsonPath>>,
    pub compression: Option<Compression>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Bzip2,
    /// LZ4's frame format.
    Lz4,
    Zstd,
    /// Deflate with zlib's header and checksum, as in HTTP.
    Deflate,
}

impl Compression {
    /// The values of the header `compress_type`.
    pub const NAMES: [(&str, Self); 5] = [
        ("gz", Self::Gzip),
        ("bz2", Self::Bzip2),
        ("lz4", Self::Lz4),
        ("zstd", Self::Zstd),
        ("deflate", Self::Deflate),
    ];
}

impl CsvFormat {
    /// Returns the default format: tabs between fields, a newline after each row, and no quoting.
    pub fn new(dialect: CsvDialect) -> Self {
        Self {
            dialect,
            conventions: CsvConventions::default(),
            separator: b"\t".to_vec(),
            line_delimiter: b"\n".to_vec(),
            line_prefix: Vec::new(),
            enclose: None,
            escape: None,
            skip_lines: 0,
            has_header: false,
            compression: None,
        }
    }

    /// Refuses a separator, line end, quote and escape that could not be told apart.
    pub(crate) fn check(&self) -> Result<()> {
        let (separator, delimiter) = (&self.separator, &self.line_delimiter);
        if separator.is_empty() || delimiter.is_empty() {
            bail!(
                Unsupported,
                "An empty separator or line end is not supported"
            );
        }
        if memchr::memmem::find(separator, delimiter).is_some() {
            bail!(Invalid, "The separator of fields cannot hold a line end");
        }
        for byte in self.enclose.iter().chain(&self.escape) {
            if separator.contains(byte) || delimiter.contains(byte) || !byte.is_ascii() {
                bail!(
                    Invalid,
                    "`{}` cannot enclose or escape: that takes an ASCII character that is not in \
                     the separator or the line end",
                    byte.escape_ascii()
                );
            }
        }
        Ok(())
    }
}

//! Cuts text into chunks of whole records, so that the chunks can be decoded in parallel. A record
//! here is the text of one row of a CSV or JSON file.

use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use freshet_env::memory;
use freshet_types::{Error, Result, error};

use super::input::unreadable;
use super::{RowPosition, check_row_bytes};

const READ_BYTES: usize = 1 << 20;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const UTF_16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

/// Finds where records end.
pub trait Framing {
    /// Returns the frame that `text` starts with. `text` is never empty. `None` asks for more text,
    /// and is not allowed if `is_last` is set. An error refuses the whole file.
    fn next(&mut self, text: &[u8], is_last: bool) -> Result<Option<TextFrame>, String>;

    /// Checks that the file may end here.
    fn finish(&self) -> Result<(), String> {
        Ok(())
    }
}

/// A stretch of text that is one record, one skipped line, or blank.
pub struct TextFrame {
    pub content: FrameContent,
    /// How many bytes the frame takes, which is at least one. `lines` counts the line ends among
    /// them.
    pub length: usize,
    pub lines: u64,
}

pub enum FrameContent {
    Record(Range<usize>),
    /// A line that the load asked to skip.
    Skipped,
    Blank,
}

pub struct RecordChunk {
    pub bytes: Bytes,
    pub records: Vec<Range<usize>>,
    /// Where each record starts in the file.
    pub places: Vec<RowPosition>,
    pub is_whole_file: bool,
    /// Whether the last skipped line starts with a double quote.
    pub has_quoted_header: bool,
}

pub struct RecordSplitter<R> {
    text: R,
    framing: Box<dyn Framing>,
    pending: Bytes,
    is_first: bool,
    is_last: bool,
    has_quoted_header: bool,
    line: u64,
    pub blank_lines: u64,
    /// The blank bytes since the last row. The limit for a row applies to them too, or else a
    /// compressed file could expand without end and hold no row.
    blank_bytes: usize,
    rows_max: usize,
    row_bytes_max: usize,
}

impl<R: Read> RecordSplitter<R> {
    pub fn new(
        text: R,
        framing: Box<dyn Framing>,
        rows_max: usize,
        row_bytes_max: usize,
    ) -> Result<Self> {
        let mut records = Self {
            text,
            framing,
            pending: Bytes::new(),
            is_first: true,
            is_last: false,
            has_quoted_header: false,
            line: 1,
            blank_lines: 0,
            blank_bytes: 0,
            rows_max,
            row_bytes_max,
        };
        records.read_more()?;
        let start = &records.pending;
        if UTF_16_MARKS.iter().any(|mark| start.starts_with(mark)) {
            return Err(records.refuse("The file is UTF-16, not UTF-8 text".into()));
        }
        if start.starts_with(BYTE_ORDER_MARK) {
            records.pending = start.slice(BYTE_ORDER_MARK.len()..);
        }
        Ok(records)
    }

    pub fn next_chunk(&mut self) -> Result<Option<RecordChunk>> {
        loop {
            let (mut records, mut places, mut at) = (Vec::new(), Vec::new(), 0);
            while at < self.pending.len() && records.len() < self.rows_max {
                let frame = match self.framing.next(&self.pending[at..], self.is_last) {
                    Ok(Some(frame)) => frame,
                    Err(cause) if records.is_empty() => return Err(self.refuse(cause)),
                    // An earlier row may be the real cause of an error, so decode those rows first.
                    // The next call finds the error again.
                    Ok(None) | Err(_) => break,
                };
                match frame.content {
                    FrameContent::Record(record) => {
                        self.check_length(record.len())?;
                        self.blank_bytes = 0;
                        records.push(at + record.start..at + record.end);
                        places.push(RowPosition::Line(self.line));
                    }
                    FrameContent::Skipped => self.has_quoted_header = self.pending[at] == b'"',
                    FrameContent::Blank => {
                        self.blank_bytes += frame.length;
                        self.blank_lines += frame.lines;
                    }
                }
                at += frame.length;
                self.line += frame.lines;
            }
            let bytes = self.pending.split_to(at);
            if !records.is_empty() {
                return Ok(Some(RecordChunk {
                    bytes,
                    records,
                    places,
                    has_quoted_header: self.has_quoted_header,
                    is_whole_file: std::mem::take(&mut self.is_first)
                        && self.is_last
                        && self.pending.is_empty(),
                }));
            }
            if self.is_last {
                self.framing.finish().map_err(|cause| self.refuse(cause))?;
                return Ok(None);
            }
            // Allow some slack, since the pending bytes may end in part of a line end, which does
            // not count towards the row.
            self.check_length(self.pending.len().saturating_sub(READ_BYTES / 2))?;
            self.read_more()?;
        }
    }

    fn read_more(&mut self) -> Result<()> {
        memory::check(self.pending.len(), self.pending.len() + READ_BYTES)?;
        let mut bytes = Vec::with_capacity(self.pending.len() + READ_BYTES);
        bytes.extend_from_slice(&self.pending);
        let mut more = self.text.by_ref().take(READ_BYTES as u64);
        self.is_last = more.read_to_end(&mut bytes).map_err(unreadable)? < READ_BYTES;
        self.pending = bytes.into();
        Ok(())
    }

    #[inline]
    fn check_length(&self, bytes: usize) -> Result<()> {
        let line = self.line;
        let row = format_args!("line {line}: The row");
        check_row_bytes(bytes, self.row_bytes_max, row)?;
        let blanks = format_args!("line {line}: The run of blank lines");
        check_row_bytes(self.blank_bytes, self.row_bytes_max, blanks)
    }

    fn refuse(&self, cause: String) -> Error {
        error!(BadValue, "line {}: {cause}", self.line)
    }
}

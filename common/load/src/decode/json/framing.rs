//! Finds the rows of a JSON file without holding the whole file. Rows are either the elements of
//! arrays, or objects one after another.

use memchr::{memchr_iter, memchr2};

use crate::decode::csv::LineFraming;
use crate::decode::records::{FrameContent, Framing, TextFrame};
use crate::{CsvDialect, CsvFormat};

const CUT_SHORT: &str = "The JSON array is never closed";

/// Finds the elements of top-level arrays. Each variant names the token that may come next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ArrayFraming {
    #[default]
    Array,
    ElementOrEnd,
    Element,
    CommaOrEnd,
}

impl Framing for ArrayFraming {
    fn next(&mut self, text: &[u8], is_last: bool) -> Result<Option<TextFrame>, String> {
        let (next, length) = match (*self, text[0]) {
            (_, byte) if byte.is_ascii_whitespace() => {
                (*self, text.len() - text.trim_ascii_start().len())
            }
            (Self::Array, b'[') => (Self::ElementOrEnd, 1),
            (Self::Array, _) => {
                return Err("strip_outer_array is set, but this is no JSON array".into());
            }
            (Self::ElementOrEnd | Self::CommaOrEnd, b']') => (Self::Array, 1),
            (Self::CommaOrEnd, b',') => (Self::Element, 1),
            (Self::CommaOrEnd, _) => return Err("The JSON array lacks a `,` or its `]`".into()),
            (_, b',' | b']' | b'}') => return Err("The JSON array lacks an element".into()),
            _ => {
                let Some(length) = element_length(text) else {
                    return if is_last {
                        Err(CUT_SHORT.into())
                    } else {
                        Ok(None)
                    };
                };
                *self = Self::CommaOrEnd;
                return Ok(Some(frame(
                    FrameContent::Record(0..length),
                    &text[..length],
                )));
            }
        };
        *self = next;
        Ok(Some(frame(FrameContent::Blank, &text[..length])))
    }

    fn finish(&self) -> Result<(), String> {
        match self {
            Self::Array => Ok(()),
            _ => Err(CUT_SHORT.into()),
        }
    }
}

/// Finds objects that follow one another. Each line is one object, so a malformed one spoils only
/// its own row. If the file starts with a brace alone on a line, as jq's output does, objects are
/// found by matching brackets instead.
pub struct ObjectFraming {
    lines: LineFraming,
    /// Whether objects span several lines. It is `None` until the first row shows it.
    is_indented: Option<bool>,
}

impl ObjectFraming {
    pub fn new(line_delimiter: Vec<u8>) -> Self {
        Self {
            is_indented: (line_delimiter != b"\n").then_some(false),
            lines: LineFraming::new(CsvFormat {
                line_delimiter,
                ..CsvFormat::new(CsvDialect::Plain)
            }),
        }
    }
}

impl Framing for ObjectFraming {
    fn next(&mut self, text: &[u8], is_last: bool) -> Result<Option<TextFrame>, String> {
        if self.is_indented == Some(false) {
            let mut line = self.lines.next(text, is_last)?;
            if let Some(TextFrame { content, .. }) = &mut line
                && matches!(content, FrameContent::Record(row) if text[row.clone()].trim_ascii_start().is_empty())
            {
                *content = FrameContent::Blank;
            }
            return Ok(line);
        }
        let blanks = text.len() - text.trim_ascii_start().len();
        if blanks > 0 {
            return Ok(Some(frame(FrameContent::Blank, &text[..blanks])));
        }
        let is_indented = || matches!(text, [b'{', b'\r' | b'\n', ..]);
        if !*self.is_indented.get_or_insert_with(is_indented) {
            return self.lines.next(text, is_last);
        }
        match element_length(text) {
            _ if text[0] != b'{' => {
                Err("Something other than a JSON object follows an object".into())
            }
            Some(length) => Ok(Some(frame(
                FrameContent::Record(0..length),
                &text[..length],
            ))),
            None if is_last => Err("The JSON object is never closed".into()),
            None => Ok(None),
        }
    }
}

fn frame(content: FrameContent, text: &[u8]) -> TextFrame {
    TextFrame {
        content,
        length: text.len(),
        lines: memchr_iter(b'\n', text).count() as u64,
    }
}

/// Returns the length of the value that `text` starts with, or `None` if it is incomplete. This
/// only matches brackets. The decoder finds out later whether the value is valid JSON.
fn element_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        match *text.get(at)? {
            b',' | b']' | b'}' if depth == 0 => return Some(at),
            b']' | b'}' if depth == 1 => return Some(at + 1),
            b']' | b'}' => depth -= 1,
            b'[' | b'{' => depth += 1,
            b'"' => loop {
                at += 1 + memchr2(b'"', b'\\', text.get(at + 1..)?)?;
                if text[at] == b'"' {
                    break;
                }
                at += 1;
            },
            _ => {}
        }
        at += 1;
    }
}

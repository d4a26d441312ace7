//! Finds the elements of a JSON array without holding the array. Further arrays may follow it.

use memchr::{memchr_iter, memchr2};

use super::records::{Content, Frame, Framing};

const CUT_SHORT: &str = "The JSON array is never closed";

/// What may come next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Elements {
    #[default]
    Array,
    ElementOrEnd,
    Element,
    CommaOrEnd,
}

impl Framing for Elements {
    fn next(&mut self, text: &[u8], is_last: bool) -> Result<Option<Frame>, String> {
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
                return Ok(Some(frame(Content::Record(0..length), &text[..length])));
            }
        };
        *self = next;
        Ok(Some(frame(Content::Blank, &text[..length])))
    }

    fn finish(&self) -> Result<(), String> {
        match self {
            Self::Array => Ok(()),
            _ => Err(CUT_SHORT.into()),
        }
    }
}

fn frame(content: Content, text: &[u8]) -> Frame {
    Frame {
        content,
        length: text.len(),
        lines: memchr_iter(b'\n', text).count() as u64,
    }
}

/// It only matches brackets. Whoever decodes the element finds out whether it is JSON.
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

//! Converts text between UTF-8 and a client's character set. Past this crate, all text is UTF-8.
//!
//! A set is supported only if encoding_rs gives its bytes the meaning that MySQL's clients do. In
//! every one, ASCII is itself and no other character contains the byte of `;`.

use std::borrow::Cow;

use encoding_rs::{
    DecoderResult, EUC_KR, Encoding, GB18030, GBK, IBM866, ISO_8859_2, ISO_8859_7, ISO_8859_8,
    ISO_8859_13, KOI8_R, KOI8_U, MACINTOSH, SHIFT_JIS, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252,
    WINDOWS_1256, WINDOWS_1257,
};
use freshet_engine::CharacterSet;
use freshet_types::{Error, Result, error};

use Repertoire::{Ascii, Legacy, Utf8};

/// The collation of UTF-8 text, which compares by bytes.
pub(crate) const UTF8MB4_BIN: u8 = 46;

#[derive(Debug, PartialEq, Eq)]
enum Repertoire {
    Utf8,
    Ascii,
    /// encoding_rs may have a vendor's variant of the set. Each pair is a character of that
    /// variant, and the one that has the same bytes in the set itself.
    Legacy(&'static Encoding, &'static [(char, char)]),
}

/// How a set's bytes are read, and the most bytes that one character takes.
#[rustfmt::skip]
fn repertoire(set: CharacterSet) -> (Repertoire, u32) {
    use CharacterSet as Set;
    match set {
        Set::Utf8mb4 => (Utf8, 4),
        Set::Utf8mb3 => (Utf8, 4),
        Set::Binary => (Utf8, 4),
        Set::Ascii => (Ascii, 1),
        Set::Cp1250 => (Legacy(WINDOWS_1250, &[]), 1),
        Set::Cp1251 => (Legacy(WINDOWS_1251, &[]), 1),
        Set::Cp1256 => (Legacy(WINDOWS_1256, &[]), 1),
        Set::Cp1257 => (Legacy(WINDOWS_1257, &[]), 1),
        Set::Cp866 => (Legacy(IBM866, &[]), 1),
        Set::Cp932 => (Legacy(SHIFT_JIS, &[]), 2),
        Set::Euckr => (Legacy(EUC_KR, &[]), 2),
        Set::Gb18030 => (Legacy(GB18030, &[]), 4),
        Set::Gb2312 => (Legacy(GBK, &[('\u{b7}', '\u{30fb}'), ('\u{2014}', '\u{2015}')]), 2),
        Set::Gbk => (Legacy(GBK, &[]), 2),
        Set::Greek => (Legacy(ISO_8859_7, &[]), 1),
        Set::Hebrew => (Legacy(ISO_8859_8, &[]), 1),
        Set::Koi8r => (Legacy(KOI8_R, &[]), 1),
        Set::Koi8u => (Legacy(KOI8_U, &[('\u{45e}', '\u{255d}'), ('\u{40e}', '\u{256c}')]), 1),
        Set::Latin1 => (Legacy(WINDOWS_1252, &[]), 1),
        Set::Latin2 => (Legacy(ISO_8859_2, &[]), 1),
        Set::Latin7 => (Legacy(ISO_8859_13, &[]), 1),
        Set::Macroman => (Legacy(MACINTOSH, &[]), 1),
        Set::Sjis => (Legacy(SHIFT_JIS, &[
            ('\u{ff5e}', '\u{301c}'), ('\u{2225}', '\u{2016}'), ('\u{ff0d}', '\u{2212}'),
            ('\u{ffe0}', '\u{a2}'), ('\u{ffe1}', '\u{a3}'), ('\u{ffe2}', '\u{ac}'),
        ]), 2),
    }
}

/// A character set as the wire uses it.
pub(crate) trait WireText {
    /// The collation id that a column definition gives for text in this set.
    fn collation(self) -> u16;

    fn character_bytes_max(self) -> u32;

    /// Decodes text from the client. An error message calls the text `what`.
    fn decode<'a>(self, bytes: &'a [u8], what: &str) -> Result<Cow<'a, str>>;

    /// The text before the first bytes that are not a character, and the bytes from there on.
    fn decode_valid(self, bytes: &[u8]) -> (Cow<'_, str>, &[u8]);

    fn invalid(self, what: &str, offset: usize) -> Error;

    /// The set's name in error messages.
    fn label(self) -> &'static str;

    /// Encodes text for the client, or returns `None` if the set lacks one of its characters.
    fn encode(self, text: &str) -> Option<Cow<'_, [u8]>>;

    /// As in MySQL, a character that the set lacks becomes `?`.
    fn encode_lossy(self, text: &str) -> Cow<'_, [u8]>;
}

impl WireText for CharacterSet {
    fn collation(self) -> u16 {
        match self.is_utf8() {
            true => UTF8MB4_BIN.into(),
            false => self.default_collation(),
        }
    }

    fn character_bytes_max(self) -> u32 {
        repertoire(self).1
    }

    fn decode<'a>(self, bytes: &'a [u8], what: &str) -> Result<Cow<'a, str>> {
        match self.decode_valid(bytes) {
            (text, []) => Ok(text),
            (_, rest) => Err(self.invalid(what, bytes.len() - rest.len())),
        }
    }

    fn decode_valid(self, bytes: &[u8]) -> (Cow<'_, str>, &[u8]) {
        let valid = match repertoire(self).0 {
            Utf8 => bytes,
            Legacy(encoding, variants) if !bytes.is_ascii() => {
                let (text, valid_bytes) = decode_legacy(encoding, bytes);
                let swapped = swap(&text, variants.iter().copied());
                return (swapped.unwrap_or(text).into(), &bytes[valid_bytes..]);
            }
            Ascii | Legacy(..) => &bytes[..Encoding::ascii_valid_up_to(bytes)],
        };
        let text = str::from_utf8(valid).unwrap_or_else(|error| {
            str::from_utf8(&valid[..error.valid_up_to()]).expect("this much is valid")
        });
        (text.into(), &bytes[text.len()..])
    }

    fn invalid(self, what: &str, offset: usize) -> Error {
        error!(
            BadValue,
            "The {what} is not valid {} at byte {offset}",
            self.label()
        )
    }

    fn label(self) -> &'static str {
        if self.is_utf8() { "UTF-8" } else { self.name() }
    }

    fn encode(self, text: &str) -> Option<Cow<'_, [u8]>> {
        if self.is_utf8() || text.is_ascii() {
            return Some(text.as_bytes().into());
        }
        match repertoire(self).0 {
            Legacy(encoding, variants) => {
                let swapped = swap(text, variants.iter().map(|(from, to)| (*to, *from)));
                let (bytes, ..) = encoding.encode(swapped.as_deref().unwrap_or(text));
                // An encoder puts a lookalike or an HTML escape where it has no character: `¥`
                // would become a backslash. Neither reads back as the text.
                (self.decode_valid(&bytes).0 == text).then(|| bytes.into_owned().into())
            }
            Utf8 | Ascii => None,
        }
    }

    fn encode_lossy(self, text: &str) -> Cow<'_, [u8]> {
        self.encode(text).unwrap_or_else(|| {
            let mut bytes = Vec::with_capacity(text.len());
            for character in text.split_inclusive(|_| true) {
                bytes.extend_from_slice(self.encode(character).as_deref().unwrap_or(b"?"));
            }
            bytes.into()
        })
    }
}

/// Decodes up to the first invalid bytes. Returns the text, and how many bytes were valid.
fn decode_legacy(encoding: &'static Encoding, bytes: &[u8]) -> (String, usize) {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.expect("a packet is far smaller than memory"));
    match decoder.decode_to_string_without_replacement(bytes, &mut text, true) {
        (DecoderResult::InputEmpty, read) => (text, read),
        (DecoderResult::Malformed(bad, after), read) => (text, read - usize::from(bad + after)),
        (DecoderResult::OutputFull, _) => unreachable!("there is room for the longest text"),
    }
}

/// The text with each pair's first character replaced by its second, or `None` if it has none.
fn swap(text: &str, pairs: impl Iterator<Item = (char, char)> + Clone) -> Option<String> {
    let other = |character| pairs.clone().find(|(from, _)| *from == character);
    let swapped = text.chars().map(|it| other(it).map_or(it, |(_, to)| to));
    let has_any = pairs.clone().any(|(from, _)| text.contains(from));
    has_any.then(|| swapped.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> CharacterSet {
        CharacterSet::named(name).unwrap()
    }

    #[test]
    fn text_has_the_bytes_that_mysql_gives_it() {
        for (name, text, bytes) in [
            ("latin1", "é€\u{81}", &b"\xe9\x80\x81"[..]),
            ("latin1", "ï»¿Ã©", b"\xef\xbb\xbf\xc3\xa9"),
            ("cp1251", "Яр", b"\xdf\xf0"),
            ("gbk", "中乗", b"\xd6\xd0\x81\x5c"),
            ("gb18030", "😀", b"\x94\x39\xfc\x36"),
            ("cp932", "表～", b"\x95\x5c\x81\x60"),
            ("sjis", "表〜", b"\x95\x5c\x81\x60"),
        ] {
            assert_eq!(named(name).decode(bytes, "text").unwrap(), text);
            assert_eq!(named(name).encode(text).unwrap(), bytes);
        }
    }

    #[test]
    fn a_missing_character_becomes_no_other() {
        for (name, text, bytes) in [
            ("latin1", "é中!", &b"\xe9?!"[..]),
            ("ascii", "é!", b"?!"),
            ("cp932", "¥‾", b"??"),
            ("sjis", "～", b"?"),
        ] {
            assert_eq!(named(name).encode(text), None);
            assert_eq!(named(name).encode_lossy(text), bytes);
        }
    }

    #[test]
    fn bad_bytes_are_located() {
        for (name, bytes, message) in [
            ("utf8", &b"a\xe9"[..], "UTF-8 at byte 1"),
            ("ascii", b"ab\xc3\xa9", "ascii at byte 2"),
            ("gbk", b"\xd6\xd0\xd6'", "gbk at byte 2"),
            ("gb18030", b"a\x81\x30\x81", "gb18030 at byte 1"),
        ] {
            let error = named(name).decode(bytes, "text").unwrap_err();
            assert!(error.message.ends_with(message), "{error}");
        }
    }

    #[test]
    fn no_character_hides_a_semicolon() {
        let sets = (0..=u8::MAX.into()).filter_map(|id| CharacterSet::of_collation(id).ok());
        for set in sets {
            for first in 0x80..=0xff {
                if let Ok(text) = set.decode(&[first, b';'], "text") {
                    assert!(text.ends_with(';'), "{} {first:x}", set.name());
                }
            }
        }
    }
}

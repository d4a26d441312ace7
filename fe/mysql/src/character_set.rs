//! The character sets in which a client can send and read text. Past this crate, all text is UTF-8.
//!
//! A set is supported only if encoding_rs gives its bytes the meaning that MySQL's clients do. In
//! every one, ASCII is itself and no other character contains the byte of `;`.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use encoding_rs::{
    DecoderResult, EUC_KR, Encoding, GB18030, GBK, IBM866, ISO_8859_2, ISO_8859_7, ISO_8859_8,
    ISO_8859_13, KOI8_R, KOI8_U, MACINTOSH, SHIFT_JIS, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252,
    WINDOWS_1256, WINDOWS_1257,
};
use freshet_types::{Error, Result, error};

use Repertoire::{Ascii, Legacy, Utf8};

/// The collation of UTF-8 text, which compares by bytes.
pub(crate) const UTF8MB4_BIN: u8 = 46;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CharacterSet(&'static Definition);

/// Those that a session reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CharacterSets {
    pub client: CharacterSet,
    pub results: CharacterSet,
}

#[derive(Debug, PartialEq, Eq)]
struct Definition {
    name: &'static str,
    repertoire: Repertoire,
    character_bytes_max: u32,
    /// MySQL's ids, with the default one first. A login names its set by one of them.
    collations: &'static [u16],
}

#[derive(Debug, PartialEq, Eq)]
enum Repertoire {
    Utf8,
    Ascii,
    /// encoding_rs may have a vendor's variant of the set. Each pair is a character of that variant,
    /// and the one that has the same bytes in the set itself.
    Legacy(&'static Encoding, &'static [(char, char)]),
}

const fn set(
    name: &'static str,
    repertoire: Repertoire,
    character_bytes_max: u32,
    collations: &'static [u16],
) -> Definition {
    Definition {
        name,
        repertoire,
        character_bytes_max,
        collations,
    }
}

#[rustfmt::skip]
static SUPPORTED: [Definition; 23] = [
    set("utf8mb4", Utf8, 4, &[45, 46]),
    // These two carry any UTF-8, which loses nothing.
    set("utf8mb3", Utf8, 4, &[33, 76, 83, 223]),
    set("binary", Utf8, 4, &[63]),
    set("ascii", Ascii, 1, &[11, 65]),
    set("cp1250", Legacy(WINDOWS_1250, &[]), 1, &[26, 34, 44, 66, 99]),
    set("cp1251", Legacy(WINDOWS_1251, &[]), 1, &[51, 14, 23, 50, 52]),
    set("cp1256", Legacy(WINDOWS_1256, &[]), 1, &[57, 67]),
    set("cp1257", Legacy(WINDOWS_1257, &[]), 1, &[59, 29, 58]),
    set("cp866", Legacy(IBM866, &[]), 1, &[36, 68]),
    set("cp932", Legacy(SHIFT_JIS, &[]), 2, &[95, 96]),
    set("euckr", Legacy(EUC_KR, &[]), 2, &[19, 85]),
    set("gb18030", Legacy(GB18030, &[]), 4, &[248, 249, 250]),
    set("gb2312", Legacy(GBK, &[('\u{b7}', '\u{30fb}'), ('\u{2014}', '\u{2015}')]), 2, &[24, 86]),
    set("gbk", Legacy(GBK, &[]), 2, &[28, 87]),
    set("greek", Legacy(ISO_8859_7, &[]), 1, &[25, 70]),
    set("hebrew", Legacy(ISO_8859_8, &[]), 1, &[16, 71]),
    set("koi8r", Legacy(KOI8_R, &[]), 1, &[7, 74]),
    set("koi8u", Legacy(KOI8_U, &[('\u{45e}', '\u{255d}'), ('\u{40e}', '\u{256c}')]), 1, &[22, 75]),
    set("latin1", Legacy(WINDOWS_1252, &[]), 1, &[8, 5, 15, 31, 47, 48, 49, 94]),
    set("latin2", Legacy(ISO_8859_2, &[]), 1, &[9, 2, 21, 27, 77]),
    set("latin7", Legacy(ISO_8859_13, &[]), 1, &[41, 20, 42, 79]),
    set("macroman", Legacy(MACINTOSH, &[]), 1, &[39, 53]),
    set("sjis", Legacy(SHIFT_JIS, &[
        ('\u{ff5e}', '\u{301c}'), ('\u{2225}', '\u{2016}'), ('\u{ff0d}', '\u{2212}'),
        ('\u{ffe0}', '\u{a2}'), ('\u{ffe1}', '\u{a3}'), ('\u{ffe2}', '\u{ac}'),
    ]), 2, &[13, 88]),
];

/// The collations for single languages, and the newer ones, each with its set.
const COLLATION_RANGES: [(RangeInclusive<u16>, &str); 3] = [
    (192..=215, "utf8mb3"),
    (224..=247, "utf8mb4"),
    (255..=323, "utf8mb4"),
];

/// The default collations of the other sets, so that the refusal of a login can name them.
#[rustfmt::skip]
const UNSUPPORTED: [(u16, &str); 18] = [
    (1, "big5"), (3, "dec8"), (4, "cp850"), (6, "hp8"), (10, "swe7"), (12, "ujis"), (18, "tis620"),
    (30, "latin5"), (32, "armscii8"), (35, "ucs2"), (37, "keybcs2"), (38, "macce"), (40, "cp852"),
    (54, "utf16"), (56, "utf16le"), (60, "utf32"), (92, "geostd8"), (97, "eucjpms"),
];

impl CharacterSet {
    pub const UTF8MB4: Self = Self(&SUPPORTED[0]);

    /// As in MySQL, the id of a collation also names its set.
    pub fn named(name: &str) -> Result<Self> {
        if let Ok(collation) = name.parse() {
            return Self::of_collation(collation);
        }
        let name = match name.eq_ignore_ascii_case("utf8") {
            true => "utf8mb3",
            false => name,
        };
        let found = SUPPORTED
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case(name));
        found
            .map(Self)
            .ok_or_else(|| unsupported(&format!("Character set '{name:.64}'")))
    }

    pub(crate) fn of_collation(id: u16) -> Result<Self> {
        if let Some(found) = SUPPORTED.iter().find(|it| it.collations.contains(&id)) {
            return Ok(Self(found));
        }
        let in_range = COLLATION_RANGES.iter().find(|(ids, _)| ids.contains(&id));
        let other = UNSUPPORTED.iter().find(|(default, _)| *default == id);
        match in_range.map(|it| it.1).or(other.map(|it| it.1)) {
            Some(name) => Self::named(name),
            None => Err(unsupported(&format!("The character set of collation {id}"))),
        }
    }

    pub fn name(self) -> &'static str {
        self.0.name
    }

    pub fn is_utf8(self) -> bool {
        self.0.repertoire == Utf8
    }

    /// What a column definition says of text in this set.
    pub(crate) fn collation(self) -> u16 {
        match self.is_utf8() {
            true => UTF8MB4_BIN.into(),
            false => self.0.collations[0],
        }
    }

    pub(crate) fn character_bytes_max(self) -> u32 {
        self.0.character_bytes_max
    }

    /// `what` is the error's name for the text.
    pub(crate) fn decode<'a>(self, bytes: &'a [u8], what: &str) -> Result<Cow<'a, str>> {
        match self.decode_valid(bytes) {
            (text, []) => Ok(text),
            (_, rest) => Err(self.invalid(what, bytes.len() - rest.len())),
        }
    }

    /// The text before the first bytes that are not a character, and the bytes from there on.
    pub(crate) fn decode_valid(self, bytes: &[u8]) -> (Cow<'_, str>, &[u8]) {
        let valid = match self.0.repertoire {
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

    pub(crate) fn invalid(self, what: &str, offset: usize) -> Error {
        error!(
            BadValue,
            "The {what} is not valid {} at byte {offset}",
            self.label()
        )
    }

    /// Its name in messages.
    pub(crate) fn label(self) -> &'static str {
        if self.is_utf8() { "UTF-8" } else { self.name() }
    }

    /// `None` if the set lacks one of the characters.
    pub(crate) fn encode(self, text: &str) -> Option<Cow<'_, [u8]>> {
        match self.0.repertoire {
            _ if self.is_utf8() || text.is_ascii() => Some(text.as_bytes().into()),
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

    /// As in MySQL, a character that the set lacks becomes `?`.
    pub(crate) fn encode_lossy(self, text: &str) -> Cow<'_, [u8]> {
        self.encode(text).unwrap_or_else(|| {
            let mut bytes = Vec::with_capacity(text.len());
            for character in text.split_inclusive(|_| true) {
                bytes.extend_from_slice(self.encode(character).as_deref().unwrap_or(b"?"));
            }
            bytes.into()
        })
    }
}

/// Also gives how many of the bytes were valid.
fn decode_legacy(encoding: &'static Encoding, bytes: &[u8]) -> (String, usize) {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(room.expect("a packet is far smaller than memory"));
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

fn unsupported(subject: &str) -> Error {
    error!(
        Unsupported,
        "{subject} is not supported; use utf8mb4, as with --default-character-set=utf8mb4"
    )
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
        for set in SUPPORTED.iter().map(CharacterSet) {
            for first in 0x80..=0xff {
                if let Ok(text) = set.decode(&[first, b';'], "text") {
                    assert!(text.ends_with(';'), "{} {first:x}", set.name());
                }
            }
        }
    }
}

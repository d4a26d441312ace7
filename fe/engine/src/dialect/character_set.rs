//! The character sets that SET NAMES and a login can choose.
//!
//! The engine only records the choice, since all of its text is UTF-8. The protocol server converts
//! what the client sends and reads.

use std::ops::RangeInclusive;

use freshet_types::{Error, Result, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CharacterSet {
    Utf8mb4,
    Utf8mb3,
    Binary,
    Ascii,
    Cp1250,
    Cp1251,
    Cp1256,
    Cp1257,
    Cp866,
    Cp932,
    Euckr,
    Gb18030,
    Gb2312,
    Gbk,
    Greek,
    Hebrew,
    Koi8r,
    Koi8u,
    Latin1,
    Latin2,
    Latin7,
    Macroman,
    Sjis,
}

/// The character sets of the text that a client sends, and of the results that it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CharacterSets {
    pub client: CharacterSet,
    pub results: CharacterSet,
}

/// Each set with its name, and MySQL's ids of its collations. The default collation is first.
#[rustfmt::skip]
static SUPPORTED: [(CharacterSet, &str, &[u16]); 23] = [
    (CharacterSet::Utf8mb4, "utf8mb4", &[45, 46]),
    (CharacterSet::Utf8mb3, "utf8mb3", &[33, 76, 83, 223]),
    (CharacterSet::Binary, "binary", &[63]),
    (CharacterSet::Ascii, "ascii", &[11, 65]),
    (CharacterSet::Cp1250, "cp1250", &[26, 34, 44, 66, 99]),
    (CharacterSet::Cp1251, "cp1251", &[51, 14, 23, 50, 52]),
    (CharacterSet::Cp1256, "cp1256", &[57, 67]),
    (CharacterSet::Cp1257, "cp1257", &[59, 29, 58]),
    (CharacterSet::Cp866, "cp866", &[36, 68]),
    (CharacterSet::Cp932, "cp932", &[95, 96]),
    (CharacterSet::Euckr, "euckr", &[19, 85]),
    (CharacterSet::Gb18030, "gb18030", &[248, 249, 250]),
    (CharacterSet::Gb2312, "gb2312", &[24, 86]),
    (CharacterSet::Gbk, "gbk", &[28, 87]),
    (CharacterSet::Greek, "greek", &[25, 70]),
    (CharacterSet::Hebrew, "hebrew", &[16, 71]),
    (CharacterSet::Koi8r, "koi8r", &[7, 74]),
    (CharacterSet::Koi8u, "koi8u", &[22, 75]),
    (CharacterSet::Latin1, "latin1", &[8, 5, 15, 31, 47, 48, 49, 94]),
    (CharacterSet::Latin2, "latin2", &[9, 2, 21, 27, 77]),
    (CharacterSet::Latin7, "latin7", &[41, 20, 42, 79]),
    (CharacterSet::Macroman, "macroman", &[39, 53]),
    (CharacterSet::Sjis, "sjis", &[13, 88]),
];

/// The id ranges of MySQL's language-specific and newer collations, each with its character set.
const COLLATION_RANGES: [(RangeInclusive<u16>, &str); 3] = [
    (192..=215, "utf8mb3"),
    (224..=247, "utf8mb4"),
    (255..=323, "utf8mb4"),
];

/// The default collations of unsupported character sets, so that a login's error can name the set.
#[rustfmt::skip]
const UNSUPPORTED: [(u16, &str); 18] = [
    (1, "big5"), (3, "dec8"), (4, "cp850"), (6, "hp8"), (10, "swe7"), (12, "ujis"), (18, "tis620"),
    (30, "latin5"), (32, "armscii8"), (35, "ucs2"), (37, "keybcs2"), (38, "macce"), (40, "cp852"),
    (54, "utf16"), (56, "utf16le"), (60, "utf32"), (92, "geostd8"), (97, "eucjpms"),
];

impl CharacterSet {
    /// Finds a character set by name. As in MySQL, the id of one of its collations also works.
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
            .find(|(_, known, _)| known.eq_ignore_ascii_case(name));
        found
            .map(|(set, ..)| *set)
            .ok_or_else(|| unsupported(&format!("Character set '{name:.64}'")))
    }

    pub fn of_collation(id: u16) -> Result<Self> {
        if let Some((set, ..)) = SUPPORTED.iter().find(|(.., ids)| ids.contains(&id)) {
            return Ok(*set);
        }
        let in_range = COLLATION_RANGES.iter().find(|(ids, _)| ids.contains(&id));
        let other = UNSUPPORTED.iter().find(|(default, _)| *default == id);
        match in_range.map(|it| it.1).or(other.map(|it| it.1)) {
            Some(name) => Self::named(name),
            None => Err(unsupported(&format!("The character set of collation {id}"))),
        }
    }

    pub fn name(self) -> &'static str {
        self.definition().0
    }

    pub fn default_collation(self) -> u16 {
        self.definition().1[0]
    }

    /// Whether text passes unconverted. `utf8mb3` and `binary` count as UTF-8, so no character is
    /// lost.
    pub fn is_utf8(self) -> bool {
        matches!(self, Self::Utf8mb4 | Self::Utf8mb3 | Self::Binary)
    }

    fn definition(self) -> (&'static str, &'static [u16]) {
        let found = SUPPORTED.iter().find(|(set, ..)| *set == self);
        let (_, name, collations) = found.expect("every set is listed");
        (name, collations)
    }
}

fn unsupported(subject: &str) -> Error {
    error!(
        Unsupported,
        "{subject} is not supported; use utf8mb4, as with --default-character-set=utf8mb4"
    )
}

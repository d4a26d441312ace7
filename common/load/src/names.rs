//! Compares a name in a file with a column's, where the two are not simply equal.
//!
//! A field that matches no column is ignored, and a column that no field matches takes its default.
//! Together, those rules would turn a small difference in spelling into a column of NULLs. So a
//! load takes a field whose name is equivalent to a column's, and refuses one that is merely
//! similar.

/// Among shorter names, one changed letter usually makes another word.
const TYPO_LETTERS_MIN: usize = 5;
/// In names shorter than this, only some kinds of edit are more likely a typing error than another
/// word.
const ANY_TYPO_LETTERS_MIN: usize = 7;
/// Units of measure. Adding one to a name does not change which value it means.
const UNITS: [&str; 32] = [
    "usd", "eur", "gbp", "jpy", "cny", "chf", "cad", "aud", "inr", "brl", "sek", "nok", "dkk",
    "pln", "cents", "pct", "percent", "pcs", "g", "kg", "lb", "lbs", "mm", "cm", "m", "km", "ms",
    "sec", "seconds", "bytes", "mb", "utc",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Similarity {
    /// Only letter case and the marks between words differ: `Unit Price`, `unitPrice`,
    /// `unit_price`.
    Equivalent,
    /// The names also differ in other marks, brackets, a last word, accents, a plural or one typing
    /// error.
    Similar,
}

/// A name, normalized for comparison.
#[derive(Clone, Debug)]
pub struct NameKey {
    /// The name in lower case, with nothing between its words.
    joined: String,
    /// Only the letters and digits, up to any bracket.
    stem: String,
    /// The letters and digits of each part after the first bracket. For `sum(t.price)`, these are
    /// `t` and `price`.
    bracketed: Vec<String>,
    /// Where each word starts in `stem`.
    words: Vec<usize>,
}

impl NameKey {
    pub fn new(name: &str) -> Self {
        let lower = name.trim().trim_start_matches('\u{feff}').to_lowercase();
        let is_gap = |c: char| c.is_whitespace() || matches!(c, '_' | '-' | '.');
        // Leading underscores mark a field that the writer added, such as `_id` or `__op`.
        let mut joined: String = lower.chars().take_while(|c| *c == '_').collect();
        for word in lower.split(is_gap) {
            // `q1_1` is not `q11`.
            if joined.ends_with(char::is_numeric) && word.starts_with(char::is_numeric) {
                joined.push('_');
            }
            joined.push_str(word);
        }
        let (head, rest) = name.split_once(['(', '[', '{']).unwrap_or((name, ""));
        let parts = rest.split(['(', ')', '[', ']', '{', '}', ',', '.']);
        let (mut stem, mut words, mut last) = (String::new(), Vec::new(), ' ');
        for next in head.chars() {
            if next.is_alphanumeric() {
                if !last.is_alphanumeric() || (last.is_lowercase() && next.is_uppercase()) {
                    words.push(stem.len());
                }
                stem.extend(next.to_lowercase());
            }
            last = next;
        }
        Self {
            joined,
            stem,
            bracketed: parts.map(letters).filter(|it| !it.is_empty()).collect(),
            words,
        }
    }

    /// Compares a field of this name with the column `other`. Returns `None` if they are unrelated.
    pub fn compare(&self, other: &Self) -> Option<Similarity> {
        if self.joined == other.joined {
            return Some(Similarity::Equivalent);
        }
        let mut parts = self.bracketed.iter().chain([&self.stem]);
        let is_similar = parts.any(|part| is_variant(part, &other.stem))
            || self.has_same_letters(other)
            || self.extends(other, other.words.len() > 1)
            || other.extends(self, false);
        is_similar.then_some(Similarity::Similar)
    }

    /// Whether both names have the same letters and digits, as `Price (EUR)` and `price_eur` do.
    pub fn has_same_letters(&self, other: &Self) -> bool {
        self.letters().next().is_some() && self.letters().eq(other.letters())
    }

    /// Whether a path that ends in the key `last` could spell this name.
    pub fn ends_with(&self, last: &Self) -> bool {
        !last.stem.is_empty()
            && (self.stem.trim_end_matches('s')).ends_with(last.stem.trim_end_matches('s'))
    }

    fn letters(&self) -> impl Iterator<Item = char> {
        (self.stem.chars()).chain(self.bracketed.iter().flat_map(|part| part.chars()))
    }

    /// Whether this name is `other` followed by a unit. If `other` `is_specific`, another last word
    /// counts too. So `city_code` does not extend `city`. A number or `id` always makes a different
    /// name.
    fn extends(&self, other: &Self, is_specific: bool) -> bool {
        let (rest, last) = self.stem.split_at(self.words.last().copied().unwrap_or(0));
        let is_remark = || last != "id" && !last.contains(char::is_numeric);
        !rest.is_empty()
            && rest == other.stem
            && (UNITS.contains(&last) || (is_specific && is_remark()))
    }
}

fn letters(text: &str) -> String {
    let kept = text.chars().filter(|c| c.is_alphanumeric());
    kept.flat_map(char::to_lowercase).collect()
}

fn is_variant(one: &str, other: &str) -> bool {
    let is_plural = |long: &str, short: &str| {
        matches!(long.strip_prefix(short), Some("s" | "es"))
            || (long.strip_suffix("ies")).is_some_and(|it| Some(it) == short.strip_suffix('y'))
    };
    !one.is_empty()
        && !other.is_empty()
        && (one == other
            || is_plural(one, other)
            || is_plural(other, one)
            || is_typo(one, other)
            || differs_in_accents(one, other))
}

/// Whether names differ only in accents, as `année` and `annee` do. Most of the letters must be the
/// same.
fn differs_in_accents(one: &str, other: &str) -> bool {
    let (length, pairs) = (one.chars().count(), one.chars().zip(other.chars()));
    let mut differing = pairs.filter(|(one, other)| one != other);
    length == other.chars().count()
        && differing.clone().count() * 2 < length
        && differing.all(|(one, other)| {
            one.is_ascii_alphabetic() != other.is_ascii_alphabetic()
                && one.is_ascii() != other.is_ascii()
        })
}

/// Whether names differ by one typing error. Names that differ in a number, as `line1` and `line2`
/// do, are meant to differ.
fn is_typo(one: &str, other: &str) -> bool {
    let lengths = [one, other].map(|name| name.chars().count());
    let digits = |name| str::chars(name).filter(|c| c.is_numeric());
    lengths[0].abs_diff(lengths[1]) <= 1
        && lengths[0].max(lengths[1]) >= TYPO_LETTERS_MIN
        && digits(one).eq(digits(other))
        && strsim::osa_distance(one, other) == 1
        && (lengths[0].max(lengths[1]) >= ANY_TYPO_LETTERS_MIN || is_slip(one, other))
}

/// Whether two names that are one edit apart look like a typo: they differ by swapped letters, an
/// inner letter, or a letter that sounds the same. Other edits tend to make a different word, as
/// with `count` and `county`, or `state` and `stage`.
fn is_slip(one: &str, other: &str) -> bool {
    let mut names = [one, other].map(|name| Vec::from_iter(name.chars()));
    names.sort_by_key(Vec::len);
    let [short, long] = names;
    if short.len() < long.len() {
        let leaves_short = |at: usize| long[..at] == short[..at] && long[at + 1..] == short[at..];
        return (1..short.len()).any(leaves_short);
    }
    let mut changes = short.iter().zip(&long).filter(|(one, other)| one != other);
    let sounds_alike = |(one, other): (&char, &char)| {
        let sounds = ["cs", "ck", "sz", "iy"];
        (sounds.iter()).any(|it| it.contains(*one) && it.contains(*other))
    };
    changes.clone().count() == 2 || changes.all(sounds_alike)
}

#[cfg(test)]
mod tests {
    use super::Similarity::{Equivalent, Similar};
    use super::*;

    #[test]
    fn names_are_equivalent_similar_or_unrelated() {
        for (field, column, expected) in [
            (" Unit Price ", "unit_price", Some(Equivalent)),
            ("unitPrice", "unit_price", Some(Equivalent)),
            ("unit-price", "UnitPrice", Some(Equivalent)),
            ("Line 1", "line1", Some(Equivalent)),
            ("Unit Price (EUR)", "unit_price", Some(Similar)),
            ("discount %", "discount", Some(Similar)),
            ("_id", "id", Some(Similar)),
            ("q1_1", "q11", Some(Similar)),
            ("tags", "tag", Some(Similar)),
            ("city", "cities", Some(Similar)),
            ("adress", "address", Some(Similar)),
            ("café", "cafe", Some(Similar)),
            ("[Unit Price]", "unit_price", Some(Similar)),
            ("Sales[Unit Price]", "unit_price", Some(Similar)),
            ("round(sum(t.unit_price), 2)", "unit_price", Some(Similar)),
            ("Unit Price EUR", "unit_price", Some(Similar)),
            ("unit_price_x", "unit_price", Some(Similar)),
            ("priceUSD", "price", Some(Similar)),
            ("weight", "weight_kg", Some(Similar)),
            ("emial", "email", Some(Similar)),
            ("amout", "amount", Some(Similar)),
            ("prise", "price", Some(Similar)),
            ("county", "count", None),
            ("stage", "state", None),
            ("city_code", "city", None),
            ("order_item_id", "order_item", None),
            ("address_line_2", "address_line", None),
            ("price_usd", "price_eur", None),
            ("line1", "line2", None),
            ("data", "date", None),
            ("min_price", "max_price", None),
            ("%", "#", None),
        ] {
            let similarity = NameKey::new(field).compare(&NameKey::new(column));
            assert_eq!(similarity, expected, "{field} and {column}");
        }
    }
}

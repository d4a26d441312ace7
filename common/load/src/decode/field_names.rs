//! Matches the named fields of JSON, Parquet and Arrow files to the load's slots.

use std::collections::HashMap;

use crate::{LoadMapping, NameKey, Similarity};

/// How many levels of a nested value are searched for a column's name.
pub const NESTING_MAX: usize = 16;

pub struct FieldNames {
    /// The slots that have each name, in lower case. The name of a column that the load omits maps
    /// to no slots.
    exact: HashMap<String, Vec<usize>>,
    /// The normalized name of each slot that the load uses.
    keys: Vec<(usize, NameKey)>,
    /// The names of the other slots, in lower case. One may be the path of a nested field.
    skipped: Vec<String>,
}

/// A field whose name is not exactly a column's, but that may be meant for a slot.
#[derive(Clone, PartialEq, Eq)]
pub struct SlotCandidate {
    pub slot: usize,
    pub similarity: Similarity,
    /// The field's name, or its dotted path if it is nested.
    pub path: String,
    pub is_nested: bool,
}

impl FieldNames {
    pub fn new(mapping: &LoadMapping) -> Self {
        let omitted = mapping.omitted_columns.iter();
        let mut exact: HashMap<_, _> = omitted.map(|it| (it.to_lowercase(), Vec::new())).collect();
        let (mut keys, mut skipped) = (Vec::new(), Vec::new());
        for (index, slot) in mapping.fields().iter().enumerate() {
            let name = &slot.column.name;
            exact.entry(name.to_lowercase()).or_default().push(index);
            match slot.is_used() {
                true => keys.push((index, NameKey::new(name))),
                false => skipped.push(name.to_lowercase()),
            }
        }
        Self {
            exact,
            keys,
            skipped,
        }
    }

    /// Returns a copy that searches for only some slots, or `None` if no slot is wanted.
    pub fn only(&self, is_wanted: impl Fn(usize) -> bool) -> Option<Self> {
        let keys = self.keys.iter().filter(|(slot, _)| is_wanted(*slot));
        let keys: Vec<_> = keys.cloned().collect();
        (!keys.is_empty()).then(|| Self {
            exact: HashMap::new(),
            keys,
            skipped: self.skipped.clone(),
        })
    }

    /// Whether the load skips the nested field at `path`, or a field that contains it.
    pub fn is_skipped(&self, path: &str) -> bool {
        let path = path.to_lowercase();
        let mut rests = self.skipped.iter().filter_map(|it| path.strip_prefix(it));
        rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Returns the slots with this name in any letter case, or `None` if neither the load nor its
    /// table has the name.
    #[inline]
    pub fn exact(&self, name: &str) -> Option<&[usize]> {
        let is_lower = || {
            name.bytes()
                .all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase())
        };
        match self.exact.get(name) {
            None if !is_lower() => self.exact.get(&name.to_lowercase()).map(Vec::as_slice),
            slots => slots.map(Vec::as_slice),
        }
    }

    /// Returns the slots whose names resemble a field's. If the name is equivalent to several, it
    /// counts as only similar to each, so none of them takes the field.
    pub fn candidates(&self, name: &str) -> Vec<SlotCandidate> {
        let key = NameKey::new(name);
        let candidate = |(slot, other): &(usize, NameKey)| {
            let (slot, similarity) = (*slot, key.compare(other)?);
            Some(SlotCandidate {
                slot,
                similarity,
                path: name.to_owned(),
                is_nested: false,
            })
        };
        let mut found: Vec<_> = self.keys.iter().filter_map(candidate).collect();
        let is_equivalent = |it: &SlotCandidate| it.similarity == Similarity::Equivalent;
        match found.iter().filter(|it| is_equivalent(it)).count() {
            1 => found.retain(is_equivalent),
            _ => found
                .iter_mut()
                .for_each(|it| it.similarity = Similarity::Similar),
        }
        // Flattened JSON has such names as `address.city`.
        if let Some((_, last)) = name.rsplit_once('.').filter(|_| found.is_empty()) {
            return self.nested_candidates(last, || name.to_owned());
        }
        found
    }

    /// Returns the slots that are named after a nested field, as `city` and `address_city` are
    /// after `address.city`. A nested field is never loaded by name, so these are only similar.
    pub fn nested_candidates(&self, name: &str, path: impl Fn() -> String) -> Vec<SlotCandidate> {
        let key = NameKey::new(name);
        let is_named = |column: &NameKey| {
            key.compare(column).is_some()
                || (column.ends_with(&key) && NameKey::new(&path()).compare(column).is_some())
        };
        let named = self.keys.iter().filter(|(_, column)| is_named(column));
        let candidate = |(slot, _): &(usize, _)| SlotCandidate {
            slot: *slot,
            similarity: Similarity::Similar,
            path: path(),
            is_nested: true,
        };
        named
            .map(candidate)
            .filter(|it| !self.is_skipped(&it.path))
            .collect()
    }
}

impl SlotCandidate {
    /// Explains why the load cannot leave `column`, the candidate's slot, empty.
    pub fn refusal(&self, column: &str) -> String {
        format!(
            "Column '{column}' is not in the file, but '{:.200}' is. If they are the same, rename \
             it, or map it with Stream Load's `columns` or `jsonpaths`. If not, skip it with \
             --skip-field, or by listing it in `columns`",
            self.path
        )
    }
}

/// Chooses the field for a slot that has no exact match, or `None` if there are no candidates. Only
/// a single equivalent name is accepted, and any other choice is an error. All `candidates` are for
/// that slot, and each comes with its field.
pub fn choose<'a, T>(
    column: &str,
    candidates: impl Iterator<Item = (&'a SlotCandidate, T)>,
) -> Result<Option<T>, String> {
    let (mut equivalent, similar): (Vec<_>, Vec<_>) =
        candidates.partition(|(it, _)| it.similarity == Similarity::Equivalent);
    match (&equivalent[..], &similar[..]) {
        ([(one, _), (other, _), ..], _) => Err(format!(
            "Both '{:.100}' and '{:.100}' could be column '{column}'; rename or skip one of them",
            one.path, other.path
        )),
        ([], [(similar, _), ..]) => Err(similar.refusal(column)),
        _ => Ok(equivalent.pop().map(|(_, field)| field)),
    }
}

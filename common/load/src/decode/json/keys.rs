//! Decides whether a JSON key that names no column is meant for a column that its object lacks.
//!
//! JSON has no schema, so this is decided for each row, and the answers are cached for one piece of
//! the file. It costs nothing for an object that has every column, or that has no other keys.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::members::{JsonMember, members};
use crate::MappingSlot;
use crate::decode::field_names;
use crate::decode::field_names::{FieldNames, SlotCandidate};
use crate::decode::records::RecordChunk;

/// How many rows of a piece are searched for one that has both a key and the column that it
/// resembles.
const ROW_SAMPLES_MAX: usize = 256;

pub struct UnmatchedKeys<'a> {
    names: &'a FieldNames,
    slots: &'a [MappingSlot],
    chunk: &'a RecordChunk,
    known: HashMap<String, Vec<SlotCandidate>>,
}

impl<'a> UnmatchedKeys<'a> {
    pub fn new(names: &'a FieldNames, slots: &'a [MappingSlot], chunk: &'a RecordChunk) -> Self {
        Self {
            names,
            slots,
            chunk,
            known: HashMap::new(),
        }
    }

    /// Fills absent `values` from the members whose names are equivalent to their slots'. Fails if
    /// a value stays absent although a member has a similar name.
    pub fn fill<'r>(
        &mut self,
        unmatched: &[JsonMember<'r>],
        values: &mut [Option<&'r RawValue>],
    ) -> Result<(), String> {
        if unmatched.is_empty() || values.iter().all(Option::is_some) {
            return Ok(());
        }
        let mut has_candidates = false;
        for (key, _) in unmatched {
            has_candidates |= self.learn(key);
        }
        if !has_candidates {
            return Ok(());
        }
        let mut matches = Vec::new();
        for (key, value) in unmatched {
            let candidates = self.known[&**key].iter();
            let open = candidates.filter(|it| values[it.slot].is_none());
            matches.extend(open.map(|candidate| (candidate, *value)));
        }
        matches.sort_by_key(|(candidate, _)| candidate.slot);
        for same_slot in matches.chunk_by(|one, other| one.0.slot == other.0.slot) {
            let slot = same_slot[0].0.slot;
            values[slot] =
                field_names::choose(&self.slots[slot].column.name, same_slot.iter().copied())?;
        }
        Ok(())
    }

    /// Caches the key's candidates, and returns whether it has any.
    fn learn(&mut self, key: &str) -> bool {
        if let Some(known) = self.known.get(key) {
            return !known.is_empty();
        }
        let mut found = self.names.candidates(key);
        found.retain(|candidate| !candidate.is_nested);
        if !found.is_empty() {
            let distinct = self.slots_beside(key);
            found.retain(|candidate| !distinct[candidate.slot]);
        }
        !self.known.entry(key.to_owned()).or_insert(found).is_empty()
    }

    /// Marks the slots whose exact names occur in some row together with `key`. Such a row shows
    /// that the writer treats them as different fields. Other rows may still lack one of them,
    /// since writers often omit a key whose value is null.
    fn slots_beside(&self, key: &str) -> Vec<bool> {
        let mut is_beside = vec![false; self.slots.len()];
        for record in self.chunk.records.iter().take(ROW_SAMPLES_MAX) {
            let row =
                members(str::from_utf8(&self.chunk.bytes[record.clone()]).unwrap_or_default());
            if row.iter().any(|(name, _)| name == key) {
                let slots = row.iter().filter_map(|(name, _)| self.names.exact(name));
                slots.flatten().for_each(|slot| is_beside[*slot] = true);
            }
        }
        is_beside
    }
}

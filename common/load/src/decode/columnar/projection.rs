//! Decides which columns of a Parquet or Arrow file a load reads, and which slots they fill.

use arrow::array::{Array, AsArray, RecordBatch, make_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use freshet_types::{Result, bail, error};
use itertools::Itertools;

use crate::LoadMapping;
use crate::decode::field_names;
use crate::decode::field_names::{FieldNames, NESTING_MAX, SlotCandidate};

pub struct FileProjection {
    /// The positions in the file of the columns that are read, in order.
    pub columns: Vec<usize>,
    /// For each of the load's fields, its index in `columns`, or `None` if it is not read.
    pub sources: Vec<Option<usize>>,
    /// The slots that the file has no column for.
    absent: Option<FieldNames>,
    /// The indexes in `columns` of those that are read only to check their map keys, which the
    /// schema does not list.
    searched: Vec<usize>,
}

impl FileProjection {
    pub fn new(schema: &Schema, mapping: &LoadMapping) -> Result<Self> {
        let (names, slots) = (FieldNames::new(mapping), mapping.fields());
        let (mut positions, mut candidates) = (vec![None; slots.len()], Vec::new());
        let mut with_maps = Vec::new();
        for (position, field) in schema.fields().iter().enumerate() {
            let name = field.name();
            let Some(named) = names.exact(name) else {
                let mut found = names.candidates(name);
                if find_nested(&names, name, field.data_type(), NESTING_MAX, &mut found) {
                    with_maps.push(position);
                }
                candidates.extend(found.into_iter().map(|candidate| (candidate, position)));
                continue;
            };
            for slot in named {
                if positions[*slot].replace(position).is_some() {
                    bail!(
                        AmbiguousColumn,
                        "The file has several columns named '{name}'"
                    );
                }
            }
        }
        for (index, slot) in slots.iter().enumerate() {
            if positions[index].is_none() {
                let own = candidates.iter().filter(|(it, _)| it.slot == index);
                let chosen = field_names::choose(&slot.column.name, own.map(|(it, at)| (it, *at)));
                positions[index] = chosen.map_err(|cause| error!(AmbiguousColumn, "{cause}"))?;
            }
        }
        if positions.iter().all(Option::is_none) {
            let names = schema.fields().iter().map(|it| it.name()).join(", ");
            bail!(
                UnknownColumn,
                "None of the file's columns is one of the load's. It has: {names:.500}"
            );
        }
        let used = positions
            .iter()
            .zip(slots)
            .map(|(at, slot)| at.filter(|_| slot.is_used()));
        let absent = names.only(|slot| positions[slot].is_none());
        with_maps.retain(|at| absent.is_some() && !positions.contains(&Some(*at)));
        let read = used.clone().flatten().chain(with_maps.iter().copied());
        let columns: Vec<_> = read.sorted().dedup().collect();
        let place = |at: usize| columns.binary_search(&at).ok();
        Ok(Self {
            sources: used.map(|at| place(at?)).collect(),
            searched: with_maps.into_iter().filter_map(place).collect(),
            absent,
            columns,
        })
    }

    /// Fails if a map that is not loaded has a key named like a column that the file lacks.
    pub fn check_map_keys(&self, batch: &RecordBatch, mapping: &LoadMapping) -> Result<()> {
        let Some(absent) = &self.absent else {
            return Ok(());
        };
        for at in &self.searched {
            let name = batch.schema_ref().field(*at).name();
            if let Some(key) = find_map_key(absent, name, batch.column(*at)) {
                let cause = key.refusal(&mapping.slots[key.slot].column.name);
                bail!(AmbiguousColumn, "{cause}");
            }
        }
        Ok(())
    }
}

/// Adds the struct members that are named like a slot to `found`. Returns whether the type also has
/// maps, whose keys must be searched.
fn find_nested(
    names: &FieldNames,
    path: &str,
    data_type: &DataType,
    depth: usize,
    found: &mut Vec<SlotCandidate>,
) -> bool {
    use DataType::*;
    match data_type {
        _ if depth == 0 || names.is_skipped(path) => false,
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item) => find_nested(names, path, item.data_type(), depth, found),
        Map(entries, _) => {
            if let Struct(pair) = entries.data_type()
                && let Some(value) = pair.last()
            {
                find_nested(names, path, value.data_type(), depth - 1, found);
            }
            true
        }
        Struct(members) => {
            let mut has_maps = false;
            for member in members {
                let path = format!("{path}.{}", member.name());
                found.extend(names.nested_candidates(member.name(), || path.clone()));
                has_maps |= find_nested(names, &path, member.data_type(), depth - 1, found);
            }
            has_maps
        }
        _ => false,
    }
}

fn find_map_key(names: &FieldNames, path: &str, values: &dyn Array) -> Option<SlotCandidate> {
    match values.data_type() {
        DataType::Map(..) => {
            let maps = values.as_map();
            let keys = cast(maps.keys(), &DataType::LargeUtf8).ok()?;
            let mut keys = keys.as_string::<i64>().iter().flatten().unique();
            keys.find_map(|key| {
                names
                    .nested_candidates(key, || format!("{path}.{key}"))
                    .pop()
            })
            .or_else(|| find_map_key(names, path, maps.values()))
        }
        DataType::Struct(members) => {
            let mut members = members.iter().zip(values.as_struct().columns());
            members.find_map(|(member, values)| {
                find_map_key(names, &format!("{path}.{}", member.name()), values)
            })
        }
        // Each kind of list has its items as its one child.
        other if other.is_nested() => {
            let items = values.to_data().child_data().first()?.clone();
            find_map_key(names, path, &make_array(items))
        }
        _ => None,
    }
}

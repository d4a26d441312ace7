//! JSON objects. Values are never parsed into a tree, so a number keeps all of its digits.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use freshet_common::schema::ColumnType;
use freshet_common::{Result, bail};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::JsonPath;
use super::cells::Cells;
use super::records::Chunk;
use super::rows::{Batch, Mapper};
use crate::{Json, Slot};

pub fn check_paths(format: &Json, fields: &[Slot]) -> Result<()> {
    match format.paths.as_ref().map(Vec::len) {
        Some(paths) if paths != fields.len() => bail!(
            Invalid,
            "jsonpaths has {paths} path(s) for {} source field(s); `columns` names one for each",
            fields.len()
        ),
        _ => Ok(()),
    }
}

pub struct Objects {
    paths: Option<Vec<JsonPath>>,
    /// The fields that have each name, in lower case.
    fields: HashMap<String, Vec<usize>>,
}

impl Objects {
    pub fn new(format: &Json, slots: &[Slot]) -> Self {
        let mut fields = HashMap::<_, Vec<_>>::new();
        for (index, slot) in slots.iter().enumerate() {
            let name = slot.column.name.to_lowercase();
            fields.entry(name).or_default().push(index);
        }
        let paths = format.paths.clone();
        Self { paths, fields }
    }

    pub fn decode(&self, chunk: &Chunk, mapper: &Mapper) -> Result<Batch> {
        let slots = mapper.mapping.fields();
        let mut cells = Cells::new(mapper, chunk.records.len());
        let mut values = vec![None; slots.len()];
        for (row, record) in chunk.records.iter().enumerate() {
            if let Err(cause) = self.find_values(&chunk.bytes[record.clone()], &mut values) {
                cells.refuse_row(row, cause);
                continue;
            }
            for (index, (value, slot)) in values.iter().zip(slots).enumerate() {
                match value.map(RawValue::get) {
                    None => cells.push_default(row, index),
                    Some("null") => cells.push_null(index),
                    Some(raw) => match text_of(raw, slot) {
                        Some(text) => cells.push_text(row, index, &text),
                        None => cells.push_undecodable(row, index),
                    },
                }
            }
        }
        cells.finish(&chunk.places)
    }

    fn find_values<'a>(
        &self,
        record: &'a [u8],
        values: &mut [Option<&'a RawValue>],
    ) -> Result<(), String> {
        let text = str::from_utf8(record).map_err(|_| "The row is not UTF-8 text")?;
        if text.trim_ascii_start().starts_with('[') {
            return Err(
                "The row is an array; for an array of objects, set strip_outer_array".into(),
            );
        }
        values.fill(None);
        let mut members = 0;
        let read = each_member(text, |key, value| {
            members += 1;
            let Some(paths) = &self.paths else {
                let fields = self.fields.get(key);
                let fields = fields.or_else(|| self.fields.get(&key.to_lowercase()));
                return (fields.into_iter().flatten())
                    .for_each(|field| values[*field] = Some(value));
            };
            for (path, found) in paths.iter().zip(&mut *values) {
                if path.starts_with(key) {
                    *found = path.follow_from_member(value);
                }
            }
        });
        read.map_err(|cause| {
            let message = cause.to_string();
            let (reason, _) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
            format!("The row is not a JSON object: {reason:.200}")
        })?;
        for (path, found) in self.paths.iter().flatten().zip(&mut *values) {
            if path.is_root() {
                *found = serde_json::from_str(text).ok();
            }
        }
        match members > 0 && values.iter().all(Option::is_none) {
            true => Err("None of the object's keys matches a column".into()),
            false => Ok(()),
        }
    }
}

/// `None` for a string with half of a surrogate pair.
fn text_of<'a>(raw: &'a str, slot: &Slot) -> Option<Cow<'a, str>> {
    let column_type = slot.column.column_type;
    let keeps_words = slot.is_stored && column_type.bytes_max().is_some();
    Some(match raw {
        "true" if !keeps_words => "1".into(),
        "false" if !keeps_words => "0".into(),
        _ if !raw.starts_with('"') => raw.into(),
        _ => {
            let Text(text) = serde_json::from_str(raw).ok()?;
            // Connectors send a JSON column's document as a string.
            let is_document =
                || text.starts_with(['{', '[']) && serde_json::from_str::<&RawValue>(&text).is_ok();
            match column_type == ColumnType::Json && !is_document() {
                true => raw.into(),
                false => text,
            }
        }
    })
}

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Visits the members of the object that is all of `text`. It does not recurse into them.
pub fn each_member<'a>(
    text: &'a str,
    visit: impl FnMut(&str, &'a RawValue),
) -> serde_json::Result<()> {
    struct Members<F>(F);

    impl<'a, F: FnMut(&str, &'a RawValue)> Visitor<'a> for Members<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
            while let Some((Text(key), value)) = members.next_entry()? {
                (self.0)(&key, value);
            }
            Ok(())
        }
    }

    let mut reader = serde_json::Deserializer::from_str(text);
    reader.deserialize_map(Members(visit))?;
    reader.end()
}

//! Reads the members of a JSON object without parsing their values.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

pub type JsonMember<'a> = (Cow<'a, str>, &'a RawValue);

#[derive(serde::Deserialize)]
pub struct BorrowedStr<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// Returns the members of `text`, or an empty list if it is not an object.
pub fn members(text: &str) -> Vec<JsonMember<'_>> {
    let mut members = Vec::new();
    let read = each_member(text, |key, value| members.push((key, value)));
    read.map_or(Vec::new(), |()| members)
}

/// Visits the members of `text`, which must be exactly one object. It does not recurse into them.
pub fn each_member<'a>(
    text: &'a str,
    visit: impl FnMut(Cow<'a, str>, &'a RawValue),
) -> serde_json::Result<()> {
    struct Members<F>(F);

    impl<'a, F: FnMut(Cow<'a, str>, &'a RawValue)> Visitor<'a> for Members<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
            while let Some((BorrowedStr(key), value)) = members.next_entry()? {
                (self.0)(key, value);
            }
            Ok(())
        }
    }

    let mut reader = serde_json::Deserializer::from_str(text);
    reader.deserialize_map(Members(visit))?;
    reader.end()
}

//! DESC and SHOW COLUMNS.

use freshet_meta::Object;
use freshet_syntax::Name;
use freshet_types::Result;

use super::listing::{Listing, cells};
use super::{statement, system};
use crate::context::Context;
use crate::read;
use crate::session::COLLATION;

/// As in Doris, the two statements spell their flags differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Describe,
    Show { full: bool },
}

/// The columns of `SELECT *`, with what the table beneath says about each.
pub fn columns(context: &mut Context<'_>, name: &Name, layout: Layout) -> Result<Listing> {
    let full = layout == Layout::Show { full: true };
    let (null_words, key_words) = match layout {
        Layout::Describe => (["No", "Yes"], ["false", "true"]),
        Layout::Show { .. } => (["NO", "YES"], ["NO", "YES"]),
    };
    let results = read::columns_of(context, name)?;
    let names = context.names();
    let schema = match names.object(name) {
        Ok(Object::Table(id)) => Some(context.state.table(*id)?.schema()),
        Ok(Object::Stream(id)) => Some(names.base_table(context.state.stream(*id)?)?.schema()),
        _ => None,
    };
    let mut listing = Listing::of_text(match full {
        true => &[
            "Field",
            "Type",
            "Collation",
            "Null",
            "Key",
            "Default",
            "Extra",
            "Privileges",
            "Comment",
        ],
        false => &["Field", "Type", "Null", "Key", "Default", "Extra"],
    });
    for result in results {
        let stored =
            schema.and_then(|schema| Some((schema, schema.position_of_name(&result.name)?)));
        let is_key = stored.is_some_and(|(schema, position)| position < schema.key_count);
        let column = stored
            .map(|(schema, position)| schema.columns[position].clone())
            .unwrap_or_else(|| system::column_for(result));
        let mut row = cells![
            column.name,
            column.column_type,
            null_words[usize::from(column.nullable)],
            key_words[usize::from(is_key)]
        ];
        row.push(statement::default_value(&column.default));
        row.extend(cells![if is_key { "" } else { "NONE" }]);
        if full {
            row.insert(
                2,
                column.column_type.bytes_max().map(|_| COLLATION.to_owned()),
            );
            row.extend(cells!["", column.comment]);
        }
        listing.push(row);
    }
    Ok(listing)
}

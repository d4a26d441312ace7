//! DESC and SHOW COLUMNS.

use freshet_meta::CatalogObject;
use freshet_syntax::QualifiedName;

use crate::catalog::create_statement;
use crate::context::StatementContext;
use crate::dialect::COLLATION;
use crate::listing::{Listing, cells};
use crate::read::AttemptResult;
use crate::{read, system_tables};

/// As in Doris, the two statements spell their flags differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ColumnsFormat {
    Describe,
    Show { full: bool },
}

/// Lists the columns of `SELECT *`. Keys, defaults and comments come from the table, or from a
/// stream's base table.
pub fn columns(
    context: &StatementContext<'_>,
    name: &QualifiedName,
    format: ColumnsFormat,
) -> AttemptResult<Listing> {
    let full = format == ColumnsFormat::Show { full: true };
    let (null_words, key_words) = match format {
        ColumnsFormat::Describe => (["No", "Yes"], ["false", "true"]),
        ColumnsFormat::Show { .. } => (["NO", "YES"], ["NO", "YES"]),
    };
    let results = read::columns_of(context, name)?;
    let names = context.names();
    let schema = match names.object(name) {
        Ok(CatalogObject::Table(id)) => Some(context.state.table(*id)?.schema()),
        Ok(CatalogObject::Stream(id)) => {
            Some(names.base_table(context.state.stream(*id)?)?.schema())
        }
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
            .unwrap_or_else(|| system_tables::column_for(result));
        let mut row = cells![
            column.name,
            column.column_type,
            null_words[usize::from(column.nullable)],
            key_words[usize::from(is_key)]
        ];
        row.push(create_statement::default_value(&column.default));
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

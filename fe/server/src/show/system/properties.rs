//! The system tables that list the properties of databases and tables.

use freshet_types::Result;

use crate::context::Context;
use crate::ddl::properties_of;
use crate::show::listing::{Listing, cells};
use crate::show::visible;

/// These tables are Doris's, so they name its catalog and not MySQL's.
const CATALOG: &str = "internal";

pub fn of_databases(context: &mut Context<'_>, listing: &mut Listing) -> Result<()> {
    for name in visible::databases(context) {
        // `information_schema` has no id, and no properties.
        let Ok(id) = context.state.database(name) else {
            continue;
        };
        for (key, value) in context.state.database_properties(id) {
            listing.push(cells![CATALOG, name, key, value]);
        }
    }
    Ok(())
}

pub fn of_tables(context: &mut Context<'_>, listing: &mut Listing) -> Result<()> {
    for (database, table) in visible::tables(context)? {
        for (key, value) in properties_of(&table.definition) {
            listing.push(cells![CATALOG, database, table.name, key, value]);
        }
    }
    Ok(())
}

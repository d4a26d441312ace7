//! The system tables that list streams and their progress.

use freshet_common::{Result, Tso};
use freshet_meta::Offset;

use crate::context::Context;
use crate::show::listing::{Listing, cells};
use crate::show::visible;

const NOT_APPLICABLE: &str = "N/A";

pub fn streams(context: &mut Context<'_>, listing: &mut Listing) -> Result<()> {
    let state = &context.state;
    for (database, stream) in visible::streams(context)? {
        let mut row = cells![
            database,
            stream.name,
            stream.id,
            "OLAP_TABLE_STREAM",
            stream.mode.name(),
            stream.comment
        ];
        row.extend(match state.table(stream.table) {
            Ok(table) => {
                cells![
                    table.name,
                    state.database_name(table.database)?,
                    "internal",
                    "OLAP",
                    true,
                    false,
                    NOT_APPLICABLE
                ]
            }
            Err(_) => {
                let unknown = NOT_APPLICABLE;
                cells![
                    unknown,
                    unknown,
                    unknown,
                    unknown,
                    false,
                    true,
                    "The base table was dropped"
                ]
            }
        });
        listing.push(row);
    }
    Ok(())
}

pub fn consumption(context: &mut Context<'_>, listing: &mut Listing) -> Result<()> {
    let state = &context.state;
    let text =
        |number: Option<i64>| number.map_or(NOT_APPLICABLE.to_owned(), |number| number.to_string());
    for (database, stream) in visible::streams(context)? {
        for partition in state
            .table(stream.table)
            .iter()
            .flat_map(|table| &table.partitions)
        {
            let Offset {
                position,
                consumed_by,
            } = state.offset(stream.id, partition.id);
            let offset = position.tso().map(|tso| tso.0);
            let lag = match state.head(partition) {
                Some(head) => offset.map(|offset| head.0 - offset),
                None => Some(0),
            };
            let time = consumed_by.map_or(-1, Tso::unix_ms);
            listing.push(cells![
                database,
                stream.name,
                stream.id,
                partition.name,
                text(offset),
                text(lag),
                time
            ]);
        }
    }
    Ok(())
}

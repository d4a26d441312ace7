//! The tables of `information_schema`.

use freshet_common::schema::ColumnType::{self, BigInt, Boolean};
use freshet_common::{Result, Tso, bail};
use freshet_meta::{Offset, State};

use super::listing::{Listing, cells};
use crate::names::SYSTEM_DATABASE;

pub const SYSTEM_TABLES: [&str; 2] = [CONSUMPTION, STREAMS];

const CONSUMPTION: &str = "table_stream_consumption";
const STREAMS: &str = "table_streams";
const NAME: ColumnType = ColumnType::Varchar { bytes: 64 };
const NOT_APPLICABLE: &str = "N/A";

pub fn system_table(state: &State, name: &str) -> Result<Listing> {
    match name.to_ascii_lowercase().as_str() {
        STREAMS => streams(state),
        CONSUMPTION => consumption(state),
        _ => bail!(UnknownTable, "Unknown table '{SYSTEM_DATABASE}.{name}'"),
    }
}

fn streams(state: &State) -> Result<Listing> {
    let mut listing = Listing::new(&[
        ("DB_NAME", NAME),
        ("STREAM_NAME", NAME),
        ("STREAM_ID", BigInt),
        ("STREAM_TYPE", NAME),
        ("CONSUME_TYPE", NAME),
        ("STREAM_COMMENT", ColumnType::String),
        ("BASE_TABLE_NAME", NAME),
        ("BASE_TABLE_DB", NAME),
        ("BASE_TABLE_CTL", NAME),
        ("BASE_TABLE_TYPE", NAME),
        ("ENABLED", Boolean),
        ("IS_STALE", Boolean),
        ("STALE_REASON", ColumnType::String),
    ]);
    for stream in state.streams() {
        let database = state.database_name(stream.database)?;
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
    Ok(listing)
}

fn consumption(state: &State) -> Result<Listing> {
    let mut listing = Listing::new(&[
        ("DB_NAME", NAME),
        ("STREAM_NAME", NAME),
        ("STREAM_ID", BigInt),
        ("UNIT", NAME),
        ("CONSUMPTION_STATUS", NAME),
        ("LAG", NAME),
        ("LAST_CONSUMPTION_TIME", BigInt),
    ]);
    let text =
        |number: Option<i64>| number.map_or(NOT_APPLICABLE.to_owned(), |number| number.to_string());
    for stream in state.streams() {
        let database = state.database_name(stream.database)?;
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
    Ok(listing)
}

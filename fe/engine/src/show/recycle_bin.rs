//! SHOW CATALOG RECYCLE BIN. The first columns are Doris's.

use chrono::DateTime;
use freshet_meta::RecycledObject;
use freshet_types::schema::ColumnType;
use freshet_types::schema::ColumnType::BigInt;

use crate::context::StatementContext;
use crate::listing::{Listing, cells};

const TEXT: ColumnType = ColumnType::String;

/// Lists the entries that the account may see, oldest first.
pub fn recycle_bin(context: &StatementContext<'_>) -> Listing {
    let mut listing = Listing::new(&[
        ("Type", TEXT),
        ("Name", TEXT),
        ("DbId", BigInt),
        ("TableId", BigInt),
        ("PartitionId", BigInt),
        ("DropTime", ColumnType::DateTime { precision: 0 }),
        ("DbName", TEXT),
        ("TableName", TEXT),
    ]);
    for recycled in context.state.recycle_bin() {
        let (database, table) = context.state.recycled_path(recycled);
        let is_seen = match table {
            Some(table) => context.privileges.sees(database, table),
            None => context.privileges.sees_database(database),
        };
        let (kind, table_id, partition_id) = match &recycled.object {
            RecycledObject::Database(_) => ("Database", None, None),
            RecycledObject::Table(id) => ("Table", Some(id), None),
            RecycledObject::Partition(id, partition) => ("Partition", Some(id), Some(partition.id)),
        };
        let dropped = DateTime::from_timestamp(recycled.dropped.unix_ms() / 1000, 0);
        let dropped = dropped.map(|instant| context.environment.time_zone.local(instant));
        if is_seen {
            listing.push(cells![
                kind,
                recycled.name,
                recycled.database,
                table_id,
                partition_id,
                dropped,
                database,
                table
            ]);
        }
    }
    listing
}

//! `freshet tail`: an ordinary outside consumer, over the MySQL protocol.
//!
//! Unless `--at-most-once` is given, a batch is committed only after all of it has been delivered.
//! So whenever this is killed, what it has not delivered is still in the stream.

mod delivery;
mod print;

use std::env;

use anyhow::{Context, Result};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use crate::cli::{Tail, TailFormat};
use crate::load::PASSWORD_VARIABLE;
use crate::sql;
use delivery::{Delivery, standard_output};
use print::{Base, Printer};

const VIRTUAL_COLUMNS: [(&str, &str); 3] = [
    ("__DORIS_STREAM_CHANGE_TYPE_COL__", "change"),
    ("__DORIS_STREAM_SEQUENCE_COL__", "tso"),
    ("__DORIS_STREAM_LSN_COL__", "lsn"),
];
/// A frontend that has lost its cluster says so when a wait ends.
const WAIT_MS: u32 = 10_000;

pub async fn run(tail: &Tail) -> Result<()> {
    let delivery = tail.consume.then(|| Delivery::choose(tail)).transpose()?;
    let password = env::var(PASSWORD_VARIABLE).ok();
    let mut connection = sql::connect(&tail.login, tail.query_port, password).await?;
    let quoted = |name: &str| format!("`{}`", name.replace('`', "``"));
    let stream = format!(
        "{}.{}",
        quoted(&tail.stream.database),
        quoted(&tail.stream.table)
    );
    let base = describe(&mut connection, tail, &stream).await?;
    if let Some(delivery) = &delivery {
        consume(&mut connection, tail, &stream, &base, delivery).await?;
    } else {
        let out = standard_output()?;
        let printer = Printer::new(tail.format, &base, &out);
        let printed = print(&mut connection, &select(tail, &stream), printer).await;
        if let Err(error) = printed {
            return sql::unless_reader_left(error);
        }
    }
    Ok(connection.disconnect().await?)
}

async fn describe(connection: &mut Conn, tail: &Tail, stream: &str) -> Result<Base> {
    let columns: Vec<Row> = connection.query(format!("DESC {stream}")).await?;
    let is_key = |column: &&Row| {
        column
            .get::<String, _>("Key")
            .is_some_and(|key| key == "true")
    };
    let listed = "SELECT BASE_TABLE_DB, BASE_TABLE_NAME
        FROM information_schema.table_streams WHERE DB_NAME = ? AND STREAM_NAME = ?";
    let name = (&tail.stream.database, &tail.stream.table);
    let base = connection.exec_first(listed, name).await?;
    let (database, table) = base.with_context(|| format!("{stream} is not a stream"))?;
    Ok(Base {
        database,
        table,
        key_count: columns.iter().filter(is_key).count(),
    })
}

async fn consume(
    connection: &mut Conn,
    tail: &Tail,
    stream: &str,
    base: &Base,
    delivery: &Delivery,
) -> Result<()> {
    let wait_ms = if tail.follow { WAIT_MS } else { 0 };
    let next = format!(
        "{stream}@next('max_rows' = '{}', 'wait_ms' = '{wait_ms}')",
        tail.max_rows
    );
    let fetch = format!("{} FOR UPDATE", select(tail, &next));
    // A local time can stand for two instants.
    connection.query_drop("SET time_zone = '+00:00'").await?;
    let started: Option<i64> = connection.query_first("SELECT time_to_tso(NOW(3))").await?;
    loop {
        connection.query_drop("BEGIN").await?;
        let mut batch = delivery.open_batch()?;
        let printer = Printer::new(tail.format, base, &batch);
        if print(connection, &fetch, printer).await? > 0 {
            delivery.before_commit(&mut batch).await?;
        }
        let committed = connection.query_drop("COMMIT").await;
        committed.context(match delivery {
            Delivery::AtMostOnce => "the last batch was not printed, and may be acknowledged",
            _ => "the last batch may not be acknowledged, so it may be delivered again",
        })?;
        delivery.after_commit(batch)?;
        if !tail.follow && !is_behind(connection, tail, started).await? {
            return Ok(());
        }
    }
}

/// Whether changes from before `started` may be left. An empty batch does not tell, since its records
/// may have cancelled out.
async fn is_behind(connection: &mut Conn, tail: &Tail, started: Option<i64>) -> Result<bool> {
    let behind = "SELECT 1 FROM information_schema.table_stream_consumption
        WHERE DB_NAME = ? AND STREAM_NAME = ? AND NOT PENDING_RECORDS <=> 0
        AND CAST(REPLACE(CONSUMPTION_STATUS, 'N/A', '0') AS BIGINT) < ? LIMIT 1";
    let values = (&tail.stream.database, &tail.stream.table, started);
    Ok(connection
        .exec_first::<Row, _, _>(behind, values)
        .await?
        .is_some())
}

/// The stream's columns and then the virtual ones, in the order of events.
fn select(tail: &Tail, from: &str) -> String {
    let virtual_columns = VIRTUAL_COLUMNS.map(|(name, short)| match tail.format {
        TailFormat::Table => format!("{name} AS `{short}`"),
        TailFormat::Json | TailFormat::Debezium => name.to_owned(),
    });
    let [_, (tso, _), (lsn, _)] = VIRTUAL_COLUMNS;
    format!(
        "SELECT *, {} FROM {from} ORDER BY {tso}, {lsn}",
        virtual_columns.join(", ")
    )
}

/// Returns the number of rows.
async fn print(connection: &mut Conn, query: &str, mut printer: Printer<'_>) -> Result<u64> {
    let (mut rows, mut count) = (connection.query_iter(query).await?, 0);
    while let Some(row) = rows.next().await? {
        printer.print(row)?;
        count += 1;
    }
    printer.finish().map(|()| count)
}

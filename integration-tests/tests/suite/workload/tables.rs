//! Creates the workload's tables, and reads back their final state for the checkers.

use anyhow::{Context, Result};
use freshet_integration_tests::Client;
use itertools::Itertools;

use super::history::{ACCOUNTS, FinalState, SETUP, WorkloadRow, WorkloadTable};

/// The number of tablets in all the tables together.
pub const TABLETS: usize = 12;
/// The number of rows in the table `source`, which large copies read.
pub const SOURCE_ROWS: usize = 20_000;

pub fn names() -> Vec<String> {
    let recorded = WorkloadTable::ALL.into_iter().map(WorkloadTable::name);
    recorded.chain(["source".to_owned()]).collect()
}

pub fn create(client: &mut Client, replicas: usize) -> Result<()> {
    for (table, model, buckets) in [
        ("events", "UNIQUE", 3),
        ("accounts", "UNIQUE", 2),
        ("registers", "UNIQUE", 2),
        ("delivered", "DUPLICATE", 1),
        ("mirror", "UNIQUE", 1),
        ("source", "DUPLICATE", 3),
    ] {
        let has_before_images = model == "UNIQUE";
        client.execute(&format!(
            r#"CREATE TABLE {table} (k BIGINT, op BIGINT, v BIGINT, INDEX (v)) {model} KEY (k)
            DISTRIBUTED BY HASH (k) BUCKETS {buckets} PROPERTIES ("replication_num" = "{replicas}",
            "binlog.enable" = "true", "binlog.format" = "ROW",
            "binlog.need_historical_value" = "{has_before_images}")"#
        ))?;
    }
    client.execute(r#"CREATE STREAM news ON TABLE events PROPERTIES ("type" = "detail")"#)?;
    client.execute("CREATE STREAM changes ON TABLE registers")?;
    let mut accounts = (0..ACCOUNTS).map(|k| format!("({k}, {SETUP}, 0)"));
    let accounts = accounts.join(", ");
    client.execute(&format!("INSERT INTO accounts VALUES {accounts}"))?;
    Ok(())
}

/// Fills `source` in several commits, so that a scan has several batches and can be interrupted.
pub fn fill_source(client: &mut Client) -> Result<()> {
    let step = SOURCE_ROWS / 4;
    for start in (0..SOURCE_ROWS).step_by(step) {
        client.execute(&format!(
            r#"INSERT INTO source SELECT {start} + number, {SETUP}, 0 FROM numbers("number" = "{step}")"#
        ))?;
    }
    Ok(())
}

/// A count of binlog records that increases with every commit except a consumer's.
pub fn records_written(client: &mut Client) -> Result<i64> {
    client.number(
        r#"SELECT COUNT(*) FROM (SELECT k FROM binlog("table" = "events")
        UNION ALL SELECT k FROM binlog("table" = "registers")) written"#,
    )
}

pub fn read_final_state(client: &mut Client) -> Result<FinalState> {
    let mut final_state = FinalState::default();
    for table in WorkloadTable::ALL {
        let name = table.name();
        let rows = numbers(client, &format!("SELECT k, op, v FROM {name}"))?;
        let rows = rows.into_iter().map(|[k, op, v]| WorkloadRow { k, op, v });
        final_state.rows.insert(table, rows.collect());

        let sql =
            format!(r#"SELECT __DORIS_BINLOG_TSO__, k, op, v FROM binlog("table" = "{name}")"#);
        let records = numbers(client, &sql)?.into_iter().sorted();
        let records = records.map(|[tso, k, op, v]| (tso, WorkloadRow { k, op, v }));
        final_state.records.insert(table, records.collect());
    }
    for listing in ["SHOW TABLES", "DESC registers"] {
        let rows = client.query(listing)?.into_iter();
        let names = rows.map(|mut row| row.swap_remove(0));
        final_state.objects.extend(names);
    }
    Ok(final_state)
}

pub fn numbers<const N: usize>(client: &mut Client, sql: &str) -> Result<Vec<[i64; N]>> {
    let parse = |row: Vec<String>| {
        let cells = row.iter().filter_map(|cell| cell.parse().ok());
        let cells = cells.collect_array();
        cells.with_context(|| format!("{sql}: {row:?} is not {N} numbers"))
    };
    client.query(sql)?.into_iter().map(parse).collect()
}

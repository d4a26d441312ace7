//! Common mistakes get the code and SQLSTATE that MySQL gives them, name their cause and write
//! nothing.

mod internal;
mod warnings;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Database, SqlError, Topology};
use itertools::Itertools;
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::SharedCluster;

/// The code, the SQLSTATE, a part of the message, and the statement.
type ErrorCase = (u16, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const ERROR_CASES: &[ErrorCase] = &[
    (1064, "42000", "SELEKT", "SELEKT 1"),
    (1064, "42000", "", "INSERT INTO pets VALUES (3, 'cy', 3"),
    (1064, "42000", "", "SELECT 'unfinished"),
    (1049, "42000", "nowhere", "USE nowhere"),
    (1049, "42000", "nowhere", "CREATE TABLE nowhere.t (k INT)"),
    (1146, "42S02", "ghosts", "SELECT * FROM ghosts"),
    (1146, "42S02", "ghosts", "INSERT INTO ghosts VALUES (1)"),
    (1146, "42S02", "ghosts", "INSERT INTO pets SELECT * FROM ghosts"),
    (1146, "42S02", "ghosts", "DESCRIBE ghosts"),
    (1051, "42S02", "ghosts", "DROP TABLE ghosts"),
    (1051, "42S02", "ghosts", "DROP VIEW nowhere.ghosts"),
    (1008, "HY000", "nowhere", "DROP DATABASE nowhere"),
    (1094, "HY000", "2147483648", "KILL 2147483648"),
    (1054, "42S22", "colour", "SELECT colour FROM pets"),
    (1054, "42S22", "colour", "INSERT INTO pets (id, colour) VALUES (3, 1)"),
    (1054, "42S22", "colour", "UPDATE pets SET colour = 1"),
    (1054, "42S22", "colour", "DELETE FROM pets WHERE colour = 1"),
    (1052, "23000", "legs", "SELECT legs FROM pets a JOIN pets b ON a.id = b.id"),
    (1066, "42000", "twin", "SELECT 1 FROM pets twin, pets twin"),
    (1735, "HY000", "p9", "SELECT * FROM pets PARTITION (p9)"),
    (1305, "42000", "frobnicate", "SELECT frobnicate(1)"),
    (1193, "HY000", "no_such_setting", "SET no_such_setting = 1"),
    (1231, "42000", "autocommit", "SET autocommit = 'perhaps'"),
    (1007, "HY000", "{db}", "CREATE DATABASE {db}"),
    (1050, "42S01", "pets", "CREATE TABLE pets (k INT)"),
    (1060, "42S21", "twice", "CREATE TABLE t (twice INT, TWICE INT)"),
    (1067, "42000", "size", "CREATE TABLE t (k INT, size INT DEFAULT 'big')"),
    (1136, "21S01", "", "INSERT INTO pets VALUES (3, 'cy')"),
    (1136, "21S01", "", "INSERT INTO pets SELECT id FROM pets"),
    (1048, "23000", "legs", "INSERT INTO pets VALUES (3, 'cy', 4, NULL), (4, 'di', NULL, NULL)"),
    (1048, "23000", "legs", "UPDATE pets SET legs = NULLIF(legs, 2) + 1"),
    (1364, "HY000", "legs", "INSERT INTO pets (id) VALUES (3)"),
    (1366, "HY000", "legs", "INSERT INTO pets VALUES (3, 'cy', 'four', NULL)"),
    (1264, "22003", "legs", "INSERT INTO pets VALUES (3, 'cy', 1000, NULL)"),
    (1264, "22003", "legs", "UPDATE pets SET legs = legs * 40"),
    (1406, "22001", "nickname", "INSERT INTO pets VALUES (3, 'bartholomew', 4, NULL)"),
    (1292, "22007", "born", "INSERT INTO pets VALUES (3, 'cy', 4, '2026-02-30')"),
    (1292, "22007", "Truncated incorrect DOUBLE value: 'bo'", "DELETE FROM pets WHERE nickname = 0 AND id = 2"),
    (1292, "22007", "Incorrect datetime value: 'abe'", "UPDATE pets SET born = DATE(nickname) WHERE id = 1"),
    (1365, "22012", "Division by 0", "UPDATE pets SET legs = 8 DIV (legs - 2)"),
    (1305, "42000", "raise_error", "SELECT raise_error(1, 'only the planner calls this')"),
    (1526, "HY000", "no partition", "INSERT INTO pets VALUES (3, 'cy', 4, NULL), (100, 'di', 4, NULL)"),
    (1690, "22003", "BIGINT", "SELECT 9223372036854775807 + id FROM pets"),
    (1242, "21000", "more than", "SELECT (SELECT id FROM pets)"),
    (1235, "42000", "not supported", "CREATE TABLE t (k INT, v INT SUM) AGGREGATE KEY(k)"),
];

/// Words of the implementation, which mean nothing to someone who wrote SQL.
const JARGON: &[&str] = &[
    "DataFusion",
    "Arrow",
    "Utf8",
    "Int64",
    "Int32",
    "internal error",
];

pub fn trials(cluster: &SharedCluster) -> Vec<Trial> {
    let mut trials = cluster.database_trials(
        "errors",
        &[
            ("common_mistakes", common_mistakes),
            ("no_database", no_database),
            ("write_conflict", write_conflict),
            ("warnings_are_counted", warnings::warnings_are_counted),
        ],
    );
    trials.extend(internal::trials(cluster.topology));
    if cluster.topology != Topology::Standalone {
        trials.push(warnings::trial_in_stages());
    }
    trials
}

fn common_mistakes(database: &Database) -> Result<()> {
    let mut client = pets(database)?;
    let wrong = ERROR_CASES.iter().filter_map(|&(code, state, text, sql)| {
        let [text, sql] = [text, sql].map(|text| text.replace("{db}", &database.name));
        expect_code(&mut client, code, state, &text, &sql).err()
    });
    let wrong = wrong.map(|error| format!("{error:#}")).join("\n");
    ensure!(wrong.is_empty(), "{wrong}");
    client.expect_rows("SELECT id, legs FROM pets ORDER BY id", &["1 | 4", "2 | 2"])?;
    client.expect_rows(r#"SELECT COUNT(*) FROM binlog("table" = "pets")"#, &["2"])?;
    client.expect_rows("SHOW TABLES", &["pets"])
}

fn no_database(database: &Database) -> Result<()> {
    let mut client = database.cluster.connect()?;
    expect_code(&mut client, 1046, "3D000", "database", "SELECT * FROM pets")?;
    expect_code(
        &mut client,
        1046,
        "3D000",
        "database",
        "CREATE TABLE pets (k INT)",
    )?;

    let missing = Database {
        cluster: database.cluster,
        name: "nowhere".to_owned(),
    };
    let refusal = missing.connect().err();
    let code = refusal
        .as_ref()
        .and_then(|error| error.downcast_ref::<SqlError>()?.code());
    ensure!(
        code == Some(1049),
        "logging in to a missing database gave {refusal:?}"
    );
    Ok(())
}

fn write_conflict(database: &Database) -> Result<()> {
    let mut client = pets(database)?;
    client.execute("BEGIN")?;
    client.execute("UPDATE pets SET legs = legs + 1")?;
    database
        .connect()?
        .execute("UPDATE pets SET legs = 8 WHERE id = 2")?;
    expect_code(&mut client, 1213, "40001", "", "COMMIT")?;
    client.expect_rows("SELECT id, legs FROM pets ORDER BY id", &["1 | 4", "2 | 8"])
}

fn pets(database: &Database) -> Result<Client> {
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE pets (id INT NOT NULL, nickname VARCHAR(6), legs TINYINT NOT NULL, born DATE)
         UNIQUE KEY(id) PARTITION BY RANGE(id) (PARTITION p1 VALUES LESS THAN (100)) {FULL_BINLOG}"
    ))?;
    client.execute("INSERT INTO pets VALUES (1, 'abe', 4, NULL), (2, 'bo', 2, '2020-05-06')")?;
    Ok(client)
}

fn expect_code(client: &mut Client, code: u16, state: &str, text: &str, sql: &str) -> Result<()> {
    let error = client.expect_error(sql, text)?;
    ensure!(
        matches!(&error, SqlError::Server { code: c, state: s, .. } if *c == code && s == state),
        "{sql}: expected {code} ({state}), got {error}"
    );
    ensure!(
        !JARGON.iter().any(|word| error.mentions(word)),
        "{sql}: the message shows internals: {error}"
    );
    Ok(())
}

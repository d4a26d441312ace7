//! What SHOW CREATE prints recreates the object. A script cannot check that, since it cannot run a
//! result's second cell.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::Database;
use libtest_mimic::Trial;

use crate::servers::SharedCluster;

/// An object's kind and name, and the statements that make it.
type RecreatedObject = (&'static str, &'static str, &'static [&'static str]);

#[rustfmt::skip]
const OBJECTS: &[RecreatedObject] = &[
    ("TABLE", "`odd ``name`", &[
        r#"CREATE TABLE `odd ``name` (
            `a b` LARGEINT NOT NULL COMMENT 'it''s \\ "quoted"\n', flag BOOLEAN DEFAULT TRUE,
            c CHAR(3) DEFAULT '', m DECIMAL(5, 2) DEFAULT -1.5, j JSON DEFAULT '{"a": "b\\"c"}', s STRING,
            day DATE DEFAULT CURRENT_DATE, at DATETIME(3) DEFAULT CURRENT_TIMESTAMP(3), f FLOAT DEFAULT 1e3
        ) COMMENT 'no key' PROPERTIES ("compression" = "zstd")"#,
    ]),
    ("TABLE", "ranges", &[
        r#"CREATE TABLE ranges (day DATE, k INT, v INT) UNIQUE KEY(day, k) PARTITION BY RANGE(day, k) (
            PARTITION a VALUES LESS THAN ("2026-01-01", -5), PARTITION b VALUES LESS THAN ("2026-02-01"),
            PARTITION c VALUES LESS THAN ("2026-03-01", MAXVALUE), PARTITION d VALUES LESS THAN MAXVALUE
        ) DISTRIBUTED BY HASH(k) BUCKETS 2
        PROPERTIES ("changelog.enable" = "true", "function_column.sequence_type" = "datetime(3)")"#,
        "ALTER TABLE ranges DROP PARTITION b, ADD COLUMN w VARCHAR(4) DEFAULT 'x' AFTER k",
    ]),
    ("TABLE", "hourly", &[
        r#"CREATE TABLE hourly (at DATETIME(6)) AUTO PARTITION BY RANGE (date_trunc(at, 'hour'))
        (FROM ("2026-01-01 22") TO ("2026-01-02 01") INTERVAL 1 HOUR)"#,
        "INSERT INTO hourly VALUES ('0000-01-01'), ('9999-12-31 23:59:59.999999')",
    ]),
    ("TABLE", "lists", &[
        r#"CREATE TABLE lists (c VARCHAR(8), b BOOLEAN, seq INT) UNIQUE KEY(c, b) AUTO PARTITION BY LIST(c, b) ()
        PROPERTIES ("function_column.sequence_col" = "seq")"#,
        r#"INSERT INTO lists VALUES (NULL, NULL, 1), ('NULL', 0, 1), ('', 1, 1), ('"\\%', 1, 1)"#,
        "ALTER TABLE lists RENAME COLUMN seq version",
    ]),
    ("STREAM", "changes", &[
        "CREATE STREAM changes ON TABLE ranges COMMENT 'it''s' PROPERTIES ('type' = 'append_only')",
    ]),
    ("MATERIALIZED VIEW", "`by ``day`", &[
        r#"CREATE MATERIALIZED VIEW `by ``day` (n COMMENT 'it''s', day) BUILD DEFERRED
        REFRESH AUTO ON SCHEDULE EVERY 2 DAY STARTS '2200-01-01 00:00:00' KEY (day) COMMENT 'daily'
        PARTITION BY (date_trunc(day, 'year')) DISTRIBUTED BY HASH (day) BUCKETS 2
        PROPERTIES ("grace_period" = "5") AS SELECT COUNT(*), day FROM ranges GROUP BY day"#,
    ]),
    ("VIEW", "counted", &["CREATE VIEW counted (n) COMMENT 'one row' AS SELECT COUNT(*) FROM changes"]),
];

pub fn trials(cluster: &SharedCluster) -> Vec<Trial> {
    cluster.database_trials("recreate", &[("from_show_create", from_show_create)])
}

fn from_show_create(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    for (kind, name, statements) in OBJECTS {
        for sql in *statements {
            client.execute(sql)?;
        }
        let (show, describe) = (format!("SHOW CREATE {kind} {name}"), format!("DESC {name}"));
        let before = (client.query(&show)?, client.query(&describe)?);
        client.execute(&format!("DROP {kind} {name}"))?;
        client.execute(&before.0.first().context("SHOW CREATE gave no row")?[1])?;
        let after = (client.query(&show)?, client.query(&describe)?);
        ensure!(before == after, "{before:?} came back as {after:?}");
    }
    Ok(())
}

//! A query counts its lossy conversions as warnings, whether it runs on a frontend or on backends.

use anyhow::{Result, ensure};
use freshet_integration_tests::Database;
use libtest_mimic::Trial;

use crate::servers::{ALWAYS_IN_STAGES, SEPARATE, private_trial};

pub fn trial_in_stages() -> Trial {
    private_trial(
        "errors",
        "warnings_come_from_backends",
        SEPARATE,
        ALWAYS_IN_STAGES,
        |cluster| {
            let database = cluster.create_database()?;
            warnings_are_counted(&database)?;
            let plan = database
                .connect()?
                .query("EXPLAIN SELECT SUM(code) FROM t")?;
            ensure!(plan.concat().concat().contains("Stage"), "{plan:?}");
            Ok(())
        },
    )
}

pub fn warnings_are_counted(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute("CREATE TABLE t (k BIGINT, code STRING) DISTRIBUTED BY HASH(k) BUCKETS 4")?;
    client.execute(
        r#"INSERT INTO t SELECT number, CONCAT(number, IF(number < 100, ' pcs', ''))
           FROM numbers("number" = "1000")"#,
    )?;
    for (sql, count, code) in [
        ("SELECT SUM(code) FROM t", 100, "1292"),
        ("SELECT k FROM t WHERE code = -1", 100, "1292"),
        ("SELECT 1 / (k % 100) FROM t", 10, "1365"),
        ("SELECT code + 0 FROM t ORDER BY 1 LIMIT 1", 100, "1292"),
        (
            "SELECT IF(k < 100, 0, code + 0), TRY_CAST(code AS INT) FROM t",
            0,
            "",
        ),
    ] {
        client.query(sql)?;
        let told = client.warning_count();
        ensure!(told == count, "{sql}: {told} warnings");
        let shown = client.query("SHOW WARNINGS")?;
        ensure!(
            shown.len() == usize::from(count.min(64)) && shown.iter().all(|row| row[1] == code),
            "{sql}: {shown:?}"
        );
    }
    client.prepared("SELECT ? + 1", vec!["2 pcs".into()])?;
    ensure!(client.warning_count() == 1);
    Ok(())
}

//! Work that needs more than `mem_limit` spills or fails, and other clients go on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology};
use libtest_mimic::Trial;

use crate::servers::private_trial;

/// About 200 MB.
const WIDE: &str =
    r#"(SELECT number n, REPEAT(MD5(number), 12) s FROM numbers("number" = "500000")) AS wide"#;

pub fn trials() -> Vec<Trial> {
    vec![private_trial(
        "memory",
        "large_work_spills_or_fails",
        Topology::Standalone,
        "mem_limit = 192M",
        large_work_spills_or_fails,
    )]
}

fn large_work_spills_or_fails(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let (mut greedy, mut modest) = (database.connect()?, database.connect()?);
    modest.execute("CREATE TABLE t (k INT, v INT) UNIQUE KEY(k)")?;
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let served = scope.spawn(|| {
            for value in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                modest.execute(&format!("INSERT INTO t VALUES (1, {value}), (2, 0)"))?;
                ensure!(
                    modest.number("SELECT SUM(v) FROM t GROUP BY k ORDER BY k LIMIT 1")? == value
                );
            }
            Ok(())
        });
        let outcome = overreach(&mut greedy);
        is_over.store(true, Ordering::Relaxed);
        outcome.and(served.join().expect("the client does not panic"))
    })
}

fn overreach(client: &mut Client) -> Result<()> {
    for query in [
        format!("SELECT MAX(s), MAX(c) FROM (SELECT s, COUNT(*) OVER () c FROM {WIDE}) AS counted"),
        format!("SELECT LENGTH(GROUP_CONCAT(s)) FROM {WIDE}"),
        format!("WITH w AS (SELECT * FROM {WIDE}) SELECT COUNT(*) FROM w a JOIN w b ON a.s = b.s"),
        r#"SELECT MAX(REPEAT(number, 100000)) FROM numbers("number" = "8000")"#.to_owned(),
        format!("INSERT INTO t VALUES {}(1,1)", "(1,1),".repeat(1_500_000)),
    ] {
        let error = client.expect_error(&query, "mem_limit")?;
        ensure!(error.code() == Some(1037), "{error}");
    }
    let (mut rows, mut last) = (0, String::new());
    client.for_each_row(&format!("SELECT s FROM {WIDE} ORDER BY s"), |mut row| {
        rows += usize::from(row[0] > last);
        last = row.remove(0);
    })?;
    ensure!(rows == 500_000, "{rows} rows came in order");
    Ok(())
}

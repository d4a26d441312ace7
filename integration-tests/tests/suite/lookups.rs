//! Tests that a statement which touches a few rows of a large table reads only those. They count
//! rows with EXPLAIN ANALYZE, and time nothing.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const ORDERS: u64 = 40_000;
/// A scan of all the orders runs on the backends, if there are several.
const SETTINGS: &str = "distributed_rows_min = 10000";

pub fn trials() -> Vec<Trial> {
    let topologies = [Topology::Standalone, Topology::Separate { backends: 3 }];
    let trial = |topology| {
        let name = "joins_read_only_their_keys";
        private_trial(
            "lookups",
            name,
            topology,
            SETTINGS,
            joins_read_only_their_keys,
        )
    };
    let nulls = private_trial(
        "lookups",
        "null_is_looked_up",
        Topology::Standalone,
        "",
        null_is_looked_up,
    );
    topologies.map(trial).into_iter().chain([nulls]).collect()
}

fn joins_read_only_their_keys(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    for sql in [
        "CREATE TABLE orders (id BIGINT, customer INT, amount INT) UNIQUE KEY (id)
        DISTRIBUTED BY HASH (id) BUCKETS 4",
        "CREATE TABLE items (id BIGINT, line INT) UNIQUE KEY (id, line)
        DISTRIBUTED BY HASH (id) BUCKETS 4",
        &format!("CREATE TABLE picks (id INT) UNIQUE KEY (id) {FULL_BINLOG}"),
        &format!(
            r#"INSERT INTO orders SELECT number, number % 10000, 1 FROM numbers("number" = "{ORDERS}")"#
        ),
        "INSERT INTO items SELECT id DIV 2, id % 2 FROM orders",
        "CREATE INDEX by_customer ON orders (customer)",
        "INSERT INTO picks SELECT id FROM orders",
        "DELETE FROM picks WHERE id % 500 > 0 OR id >= 5000",
        "CREATE STREAM picked ON TABLE picks",
        "UPDATE orders SET amount = 2 WHERE id < 1000",
    ] {
        client.execute(sql)?;
    }
    let merge = "MERGE INTO orders o USING picks p ON o.id = p.id
        WHEN MATCHED THEN UPDATE SET amount = 0 WHEN NOT MATCHED THEN INSERT (id) VALUES (p.id)";
    for (sql, rows) in [
        ("SELECT * FROM orders JOIN picks USING (id)", 10),
        ("SELECT * FROM picks JOIN orders USING (id)", 10),
        ("SELECT * FROM picks LEFT JOIN orders USING (id)", 10),
        ("SELECT * FROM orders RIGHT JOIN picks USING (id)", 10),
        ("SELECT * FROM orders o JOIN picks p ON o.id = p.id + 1", 10),
        (
            "SELECT * FROM orders WHERE id IN (SELECT id FROM picks)",
            10,
        ),
        (
            "SELECT * FROM orders o WHERE EXISTS (SELECT 1 FROM picks p WHERE p.id = o.id)",
            10,
        ),
        (
            "SELECT * FROM picks p WHERE NOT EXISTS (SELECT 1 FROM orders o WHERE o.id = p.id)",
            10,
        ),
        (
            "SELECT (SELECT amount FROM orders o WHERE o.id = p.id) FROM picks p",
            10,
        ),
        (
            "SELECT * FROM orders JOIN items USING (id) JOIN picks USING (id)",
            10,
        ),
        (
            "SELECT * FROM orders o JOIN picks p ON o.customer = p.id",
            40,
        ),
        (
            "SELECT (SELECT SUM(amount) FROM orders WHERE customer = p.id) FROM picks p",
            40,
        ),
        ("SELECT * FROM orders WHERE customer BETWEEN 7 AND 9", 12),
        (
            "UPDATE orders SET amount = 0 FROM picks WHERE orders.id = picks.id",
            10,
        ),
        (
            "DELETE FROM orders USING picks WHERE orders.id = picks.id",
            10,
        ),
        ("DELETE FROM orders WHERE id IN (SELECT id FROM picks)", 10),
        (merge, 10),
    ] {
        let plan = analyze(&mut client, sql)?;
        ensure!(scanned(&plan, "orders")? == rows, "{sql}:\n{plan}");
        ensure!(
            !plan.contains("Stage") && !plan.contains("Network"),
            "{sql}:\n{plan}"
        );
    }

    // A stream counts as its pending changes, and EXPLAIN ANALYZE consumes none of them.
    client.execute("INSERT INTO picks VALUES (7), (8)")?;
    let consume = "INSERT INTO items SELECT id, 5 FROM orders JOIN picked USING (id)";
    let plan = analyze(&mut client, consume)?;
    ensure!(scanned(&plan, "orders")? == 2, "{plan}");
    client.expect_rows(
        "SELECT COUNT(*), SUM(amount) FROM orders",
        &["40000 | 41000"],
    )?;
    ensure!(client.execute(consume)? == 2);

    // The rows of an operator are summed over the backends that run it.
    let large = "SELECT line, SUM(amount) FROM orders JOIN items USING (id) GROUP BY line";
    let plan = analyze(&mut client, large)?;
    ensure!(
        plan.contains("Network") == (cluster.node_count() > 1),
        "{plan}"
    );
    ensure!(scanned(&plan, "items")? == ORDERS + 2, "{plan}");
    let join = plan.lines().find(|line| line.contains("HashJoinExec"));
    ensure!(
        join.is_some_and(|it| it.contains("(rows=40002, time=")),
        "{plan}"
    );
    Ok(())
}

fn null_is_looked_up(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    let numbers = format!(r#"numbers("number" = "{ORDERS}")"#);
    for sql in [
        "CREATE TABLE orders (id BIGINT, customer INT, INDEX by_customer (customer)) UNIQUE KEY (id)
        PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (100),
        PARTITION high VALUES LESS THAN MAXVALUE) DISTRIBUTED BY HASH (id) BUCKETS 4",
        "CREATE TABLE picks (id BIGINT, customer INT) DUPLICATE KEY (id)",
        &format!("INSERT INTO orders SELECT NULLIF(number, 3), NULLIF(number % 10000, 5) FROM {numbers}"),
        "INSERT INTO picks VALUES (NULL, NULL), (200, 7), (201, 7)",
    ] {
        client.execute(sql)?;
    }
    for (tables, scanned_rows, rows) in [
        ("orders WHERE id IS NULL", 1, 1),
        ("orders WHERE id IS NULL OR id > 39997", 4, 3),
        ("orders WHERE id IS NULL OR id IN (1, 500)", 3, 3),
        ("orders WHERE customer IS NULL", 4, 4),
        ("orders o JOIN picks p ON o.id <=> p.id", 3, 3),
        ("orders o JOIN picks p ON o.id = p.id", 2, 2),
        ("orders o JOIN picks p ON o.customer <=> p.customer", 8, 12),
    ] {
        let plan = analyze(&mut client, &format!("SELECT * FROM {tables}"))?;
        ensure!(
            scanned(&plan, "orders")? == scanned_rows,
            "{tables}:\n{plan}"
        );
        client.expect_rows(
            &format!("SELECT COUNT(*) FROM {tables}"),
            &[&rows.to_string()],
        )?;
    }

    // If the padded side were pruned, its NULLs would match.
    let padded = "SELECT COUNT(*) FROM orders a LEFT JOIN orders b ON b.id = a.id
        JOIN picks p ON b.customer <=> p.customer";
    client.expect_rows(padded, &["13"])
}

fn analyze(client: &mut Client, sql: &str) -> Result<String> {
    let lines = client.query(&format!("EXPLAIN ANALYZE {sql}"))?;
    Ok(lines.concat().join("\n"))
}

/// The rows that a plan's scan of a table gave.
fn scanned(plan: &str, table: &str) -> Result<u64> {
    let scan = plan
        .lines()
        .find(|it| it.contains(&format!("Scan: {table},")));
    let rows = scan.and_then(|line| line.split_once("(rows=")?.1.split_once(','));
    Ok(rows
        .with_context(|| format!("no rows for {table} in\n{plan}"))?
        .0
        .parse()?)
}

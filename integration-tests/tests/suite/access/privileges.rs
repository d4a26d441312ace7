//! Each statement and HTTP route needs exactly the privileges that the manual lists for it.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Database, HttpLoad, wait_until};
use itertools::Itertools;

use super::{AccountFixture, PASSWORD};

const PRIVILEGES: [&str; 8] = [
    "SELECT", "INSERT", "UPDATE", "DELETE", "ALTER", "CREATE", "DROP", "SHOW",
];

/// Pairs of the privileges that a statement needs and the statement, in an order in which all can
/// succeed. An object is named within the test's database, `*` is that database, and `*.*` is the
/// cluster.
#[rustfmt::skip]
const NEEDS: &[(&str, &str)] = &[
    ("SELECT t", "SELECT * FROM t"),
    ("SELECT t", "SELECT 1 WHERE EXISTS (SELECT * FROM t LIMIT 0)"),
    ("SELECT t", "WITH c AS (SELECT * FROM t) SELECT * FROM c"),
    ("SELECT t", "SELECT * FROM t@incr()"),
    ("SELECT t", "SELECT * FROM t FOR VERSION AS OF {version}"),
    ("SELECT t", r#"SELECT * FROM binlog("table" = "t")"#),
    ("SELECT t", "SET @most = (SELECT MAX(v) FROM t)"),
    ("SELECT t", "EXPLAIN SELECT * FROM t"),
    ("SELECT t", "EXPLAIN ANALYZE SELECT * FROM t"),
    // The second of these finds the plan that the first has left.
    ("SELECT t", "SELECT v FROM t WHERE k = 1"),
    ("SELECT t", "SELECT v FROM t WHERE k = 2"),
    ("SELECT v", "SELECT * FROM v"),
    ("SELECT v, SELECT t", "SELECT * FROM v JOIN t USING (k)"),
    ("SELECT s", "SELECT * FROM s"),
    ("SELECT s", "SELECT * FROM s@snapshot()"),
    ("SELECT s", "SELECT * FROM s@next()"),
    ("SHOW t", "DESCRIBE t"),
    ("SHOW t", "SHOW FULL COLUMNS FROM t"),
    ("SHOW t", "SHOW CREATE TABLE t"),
    ("SHOW t", "SHOW INDEX FROM t"),
    ("SELECT mysql.user", "SELECT user, host FROM mysql.user"),
    ("SHOW t", "SHOW PARTITIONS FROM t"),
    ("SHOW t", "SHOW TABLETS FROM t"),
    ("SHOW v", "SHOW CREATE VIEW v"),
    ("SHOW s", "SHOW CREATE STREAM s"),
    ("INSERT u", "INSERT INTO u VALUES (1, 1)"),
    ("INSERT u", "INSERT INTO u VALUES (1, 2)"),
    ("INSERT u", "EXPLAIN INSERT INTO u VALUES (1, 1)"),
    ("INSERT u, SELECT t", "INSERT INTO u VALUES (2, (SELECT MAX(v) FROM t))"),
    ("INSERT u, SELECT s", "INSERT INTO u SELECT k, v FROM s"),
    ("INSERT u, DELETE u", "INSERT INTO u (k, __DORIS_DELETE_SIGN__) VALUES (1, 1)"),
    ("INSERT u, DELETE u", "INSERT INTO u (k, `__doris_delete_sign__`) SELECT 1, 1"),
    ("INSERT u, DELETE u, SELECT t", "INSERT OVERWRITE TABLE u SELECT * FROM t"),
    ("INSERT u", "LOAD DATA LOCAL INFILE 'rows' INTO TABLE u"),
    ("INSERT u, DELETE u", "LOAD DATA LOCAL INFILE 'rows' INTO TABLE u (k, __DORIS_DELETE_SIGN__)"),
    ("INSERT u, DELETE u", "LOAD DATA LOCAL INFILE 'rows' INTO TABLE u (k, v) SET __doris_delete_sign__ = 1"),
    ("UPDATE u, SELECT u", "UPDATE u SET v = 2"),
    ("DELETE u, SELECT u", "DELETE FROM u WHERE k = 2"),
    ("DELETE u, SELECT u, SELECT t", "MERGE INTO u USING t ON u.k = t.k WHEN MATCHED THEN DELETE"),
    ("UPDATE u, SELECT u, SELECT t", "MERGE INTO u USING t ON u.k = t.k WHEN MATCHED THEN UPDATE SET v = 3"),
    ("INSERT u, UPDATE u, SELECT u, SELECT t",
     "MERGE INTO u USING t ON u.k = t.k WHEN MATCHED THEN UPDATE SET v = 3 WHEN NOT MATCHED THEN INSERT VALUES (t.k, 0)"),
    ("INSERT u, DELETE u, SELECT u, SELECT t",
     "MERGE INTO u USING t ON FALSE WHEN NOT MATCHED THEN INSERT (k, __DORIS_DELETE_SIGN__) VALUES (t.k, 1)"),
    ("CREATE a", "CREATE TABLE a (k INT)"),
    ("CREATE b, SHOW t", "CREATE TABLE b LIKE t"),
    ("CREATE c, INSERT c, SELECT t", "CREATE TABLE c AS SELECT * FROM t"),
    ("UPDATE c, SELECT c", "UPDATE c SET k = 2"),
    ("UPDATE c, SELECT c, SELECT t", "UPDATE t JOIN c USING (v) SET c.k = t.k"),
    ("CREATE w, SELECT t", "CREATE VIEW w AS SELECT * FROM t"),
    ("CREATE w, DROP w", "CREATE OR REPLACE VIEW w AS SELECT 1"),
    ("ALTER w, SELECT t", "ALTER VIEW w AS SELECT k FROM t"),
    ("ALTER w", "ALTER VIEW w MODIFY COMMENT 'new'"),
    ("CREATE m, SELECT t", "CREATE MATERIALIZED VIEW m REFRESH COMPLETE AS SELECT k FROM t"),
    ("CREATE n, SELECT c, ALTER c", "CREATE MATERIALIZED VIEW n AS SELECT k FROM c"),
    ("SELECT m, SELECT t", "SELECT * FROM m"),
    ("SHOW m", "SHOW CREATE MATERIALIZED VIEW m"),
    ("ALTER m, SELECT t", "REFRESH MATERIALIZED VIEW m COMPLETE"),
    ("ALTER m, SELECT t", "EXPLAIN REFRESH MATERIALIZED VIEW m"),
    ("ALTER m", "PAUSE MATERIALIZED VIEW JOB ON m"),
    ("ALTER m, ALTER o", "ALTER MATERIALIZED VIEW m RENAME o"),
    ("DROP o", "DROP MATERIALIZED VIEW o"),
    ("ALTER *", r#"ALTER DATABASE {db} SET PROPERTIES ("binlog.ttl_seconds" = "600")"#),
    ("CREATE *, SELECT t", "CREATE STREAM r ON TABLE t"),
    ("ALTER u", "ALTER TABLE u ADD COLUMN n INT"),
    ("ALTER u", "CREATE INDEX i ON u (v)"),
    ("ALTER u", "BUILD INDEX i ON u"),
    ("ALTER u", "DROP INDEX i ON u"),
    ("ALTER a, ALTER d", "ALTER TABLE a RENAME d"),
    ("ALTER d, ALTER b", "ALTER TABLE d REPLACE WITH TABLE b"),
    ("ALTER d, ALTER b, DROP d, DROP b", r#"ALTER TABLE d REPLACE WITH TABLE b PROPERTIES ("swap" = "false")"#),
    ("ALTER r", "ALTER STREAM r SET COMMENT 'new'"),
    ("ALTER r", "ALTER STREAM r SEEK TO EARLIEST"),
    ("CREATE *, SELECT r, INSERT u", "CREATE JOB {other} ON STREAM r DO INSERT INTO u (k) SELECT k FROM r"),
    ("ADMIN *", "PAUSE JOB {db}"),
    ("ADMIN *", "RESUME JOB {db}"),
    ("ADMIN *", "CREATE OR REPLACE JOB {db} ON SCHEDULE EVERY 1 WEEK DO DELETE FROM u WHERE k = 0"),
    ("ADMIN *", "DROP JOB {db}_2"),
    ("DROP r", "DROP STREAM r"),
    ("DROP w", "DROP VIEW w"),
    ("DROP d", "DROP TABLE d"),
    ("DROP missing", "DROP TABLE IF EXISTS missing"),
    ("ADMIN t", "ADMIN CHECK TABLE t"),
    ("ADMIN t", "ADMIN COMPACT TABLE t"),
    ("ADMIN t", "GRANT SELECT ON t TO {other}"),
    ("ADMIN *", "GRANT SELECT ON {db}.* TO {other}"),
    ("ADMIN t", "REVOKE SELECT ON t FROM {other}"),
    ("ADMIN *.*", "CREATE USER {other}_2"),
    ("ADMIN *.*", "SHOW GRANTS FOR {other}"),
    ("ADMIN *.*", "SHOW ALL GRANTS"),
    ("ADMIN *.*", "ALTER USER {other} IDENTIFIED BY 'new'"),
    ("ADMIN *.*", "SET PASSWORD FOR {other} = PASSWORD('newer')"),
    ("ADMIN *.*", "DROP USER {other}_2"),
    ("ADMIN *.*", "FLUSH TABLES"),
    ("ADMIN *.*", "SHOW FRONTENDS"),
    ("ADMIN *.*", "SHOW BACKENDS"),
    ("DROP *", "DROP DATABASE {db}"),
    ("CREATE *", "CREATE DATABASE {db}"),
];

/// A reader of a materialized view needs nothing on its tables, however the view is read.
pub fn materialized_views_read_as_their_definer(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    fixture
        .root
        .execute("CREATE MATERIALIZED VIEW m AS SELECT k, v * 1000000000000000000 AS v FROM u")?;
    fixture.root.execute("PAUSE MATERIALIZED VIEW JOB ON m")?;
    fixture.root.execute("INSERT INTO u VALUES (1, 0)")?;
    fixture.with_grants(&["SELECT m".into(), "INSERT u".into()], |fixture| {
        fixture.user.execute("BEGIN")?;
        fixture.user.expect_rows("SELECT k FROM m", &["1"])?;
        fixture.user.execute("INSERT INTO u VALUES (2, 0)")?;
        fixture
            .user
            .expect_rows("SELECT k FROM m ORDER BY k", &["1", "2"])?;
        fixture.user.execute("ROLLBACK").map(drop)
    })?;

    let own = ["CREATE low", "SELECT u", "ALTER u"].map(String::from);
    fixture.with_grants(&own, |fixture| {
        fixture
            .user
            .execute("CREATE MATERIALIZED VIEW low AS SELECT k FROM u")?;
        fixture
            .root
            .execute("CREATE MATERIALIZED VIEW high AS SELECT k FROM low")?;
        fixture.root.expect_rows("SELECT k FROM high", &["1"])
    })?;
    fixture.root.expect_error("SELECT k FROM high", "denied")?;
    fixture.root.execute("DROP MATERIALIZED VIEW high")?;
    fixture.root.execute("DROP MATERIALIZED VIEW low")?;

    fixture.root.execute("INSERT INTO u VALUES (3, 777)")?;
    fixture
        .root
        .expect_error("REFRESH MATERIALIZED VIEW m", "out of range")?;
    let errors =
        "SELECT LAST_ERROR LIKE '%out of range%' FROM information_schema.materialized_views";
    fixture.user.expect_rows(errors, &[])?;
    fixture.with_grants(&["SHOW m".into()], |it| it.user.expect_rows(errors, &["0"]))?;
    fixture.with_grants(&["SELECT m".into()], |it| {
        it.user.expect_rows(errors, &["1"])
    })
}

/// A statement is denied if any one of its privileges is missing, whatever else is granted on that
/// object. It succeeds with only those privileges.
pub fn each_statement(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    let other = format!("{}_other", database.name);
    fixture.root.execute(&format!("CREATE USER {other}"))?;
    for job in [database.name.clone(), format!("{}_2", database.name)] {
        let sql = format!("CREATE JOB {job} ON SCHEDULE EVERY 1 WEEK DO DELETE FROM u WHERE k = 0");
        fixture.root.execute(&sql)?;
    }
    let version = r#"SELECT MAX(__DORIS_BINLOG_TSO__) FROM binlog("table" = "t")"#;
    let version = fixture.root.number(version)?.to_string();
    for (needs, sql) in NEEDS {
        fixture.user.offer_file("7\t1\n");
        let sql = sql.replace("{db}", &database.name);
        let sql = sql
            .replace("{other}", &other)
            .replace("{version}", &version);
        let needs: Vec<_> = needs.split(", ").map(str::to_owned).collect();
        for missing in &needs {
            let (privilege, object) = missing.split_once(' ').context("no object")?;
            let others = PRIVILEGES
                .iter()
                .filter(|other| ![privilege, *other].contains(&"SHOW"));
            let others = others.map(|other| format!("{other} {object}"));
            let mut held: Vec<_> = needs.iter().cloned().chain(others).collect();
            held.retain(|grant| grant != missing);
            fixture.with_grants(&held, |fixture| fixture.expect_denied(&sql))?;
        }
        fixture.with_grants(&needs, |fixture| fixture.user.execute(&sql).map(drop))?;
    }
    fixture.expect_denied("ALTER SYSTEM DROP FOLLOWER '127.0.0.1:1'")?;
    fixture.expect_denied("ALTER SYSTEM DECOMMISSION BACKEND '127.0.0.1:1'")
}

pub fn each_route(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    let (cluster, name) = (database.cluster, &database.name);
    let schema = format!("/api/{name}/u/_schema");
    for node in [0, cluster.node_count() - 1] {
        let label = format!("at{node}");
        let root = || HttpLoad::new(cluster.ports(node).http, name, "u").header("label", &label);
        let prepared = root().header("two_phase_commit", "true");
        let prepared = prepared
            .header("max_filter_ratio", "1")
            .send("1\t1\nbad\t2")?;
        let bad_rows = prepared.json["ErrorURL"].as_str().context("no ErrorURL")?;
        let statuses = |load: HttpLoad| -> Result<_> {
            let replies = [
                load.send("2\t2")?,
                load.get(bad_rows)?,
                load.decide("commit")?,
                load.decide_in_database("commit")?,
                load.at(cluster.ports(0).http).look_up(&schema)?,
            ];
            // A load that sent a login is refused with HTTP 200 and a failure in the body.
            let is_denied = replies[0].status() == "Fail";
            ensure!(is_denied == (replies[1].http_status != 200), "{replies:?}");
            Ok(replies.map(|reply| reply.http_status))
        };
        let user = || root().login(name, PASSWORD);
        ensure!(statuses(root().without_header("authorization"))? == [401; 5]);
        ensure!(statuses(root().login(name, "wrong"))? == [200, 401, 401, 401, 401]);
        ensure!(statuses(user())? == [200, 403, 403, 403, 403]);
        fixture.with_grants(&["SELECT u".into(), "LOAD t".into()], |fixture| {
            ensure!(statuses(user())? == [200, 403, 403, 403, 200]);
            fixture.root.expect_rows("SELECT * FROM u", &[])
        })?;
        fixture.with_grants(&["INSERT u".into()], |fixture| {
            ensure!(statuses(user())? == [200; 5]);
            fixture.root.expect_rows("SELECT * FROM u", &["1 | 1"])
        })?;
        fixture.root.execute("TRUNCATE TABLE u")?;
    }
    let stranger = HttpLoad::new(cluster.ports(0).http, name, "u").login(name, "wrong");
    ensure!(stranger.look_up("/api/backends")?.http_status == 401);
    Ok(())
}

pub fn truncating(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    for grant in ["SELECT u", "INSERT u", "UPDATE u", "ALTER u"] {
        fixture.change("GRANT", grant)?;
    }
    for grant in ["DELETE u", "DROP u", "LOAD *"] {
        fixture.user.execute("INSERT INTO u VALUES (1, 1)")?;
        fixture.expect_denied("TRUNCATE TABLE u")?;
        fixture.with_grants(&[grant.into()], |fixture| {
            fixture.user.execute("TRUNCATE TABLE u").map(drop)
        })?;
        fixture.user.expect_rows("SELECT * FROM u", &[])?;
    }
    Ok(())
}

pub fn deleting_loads(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    let (cluster, name) = (database.cluster, &database.name);
    let port = cluster.ports(cluster.node_count() - 1).http;
    let load = || database.load("u").at(port).login(name, PASSWORD);
    fixture.change("GRANT", "INSERT u")?;
    for (deleting, row) in [
        (load().header("merge_type", "DELETE"), "1,1"),
        (
            (load().header("merge_type", "MERGE")).header("delete", "v = 1"),
            "1,1",
        ),
        (load().header("columns", "k,__doris_delete_sign__"), "1,1"),
        (
            load().header("columns", "k,v,__DORIS_DELETE_SIGN__=1"),
            "1,1",
        ),
        (
            load().header("hidden_columns", "__DORIS_DELETE_SIGN__"),
            "1,1,1",
        ),
    ] {
        load().send("1,1")?.expect("Success", &[])?;
        deleting.send(row)?.expect("Fail", &["Access denied"])?;
        fixture.root.expect_rows("SELECT * FROM u", &["1 | 1"])?;
        fixture.with_grants(&["DELETE u".into()], |_| {
            deleting.send(row)?.expect("Success", &[])
        })?;
        fixture.root.expect_rows("SELECT * FROM u", &[])?;
    }
    Ok(())
}

pub fn a_reader_cannot_consume(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    let name = &database.name;
    fixture
        .root
        .execute("CREATE VIEW w AS SELECT k, v FROM s")?;
    for grant in [
        "SELECT *.*",
        "SELECT w",
        "SHOW s",
        "INSERT *",
        "CREATE *",
        "LOAD u",
    ] {
        fixture.change("GRANT", grant)?;
    }
    let job = format!("CREATE JOB {name} ON STREAM s DO INSERT INTO u SELECT k, v FROM s");
    for sql in [
        "INSERT INTO u SELECT k, v FROM s",
        "INSERT INTO u SELECT k, v FROM s@reset()",
        "INSERT INTO u SELECT k, v FROM s@next()",
        "INSERT INTO u SELECT * FROM w",
        "INSERT INTO u VALUES (1, (SELECT MAX(v) FROM s))",
        "DELETE FROM u WHERE k IN (SELECT k FROM s)",
        "MERGE INTO u USING s ON u.k = s.k WHEN MATCHED THEN DELETE",
        &job,
    ] {
        fixture.expect_denied(sql)?;
    }
    for source in ["s", "s@reset()", "w"] {
        fixture.user.execute("BEGIN")?;
        fixture.expect_denied(&format!("SELECT * FROM {source} FOR UPDATE"))?;
        fixture.user.execute("ROLLBACK")?;
    }
    (fixture.user).execute("INSERT INTO u SELECT * FROM s@snapshot()")?;
    fixture.user.expect_rows("SELECT k FROM s", &["1"])?;

    for (key, grants) in (2..).zip([
        &["SELECT s"][..],
        &["LOAD *"],
        &["INSERT *.*", "UPDATE *", "DELETE s"],
    ]) {
        let grants = grants.iter().map(ToString::to_string).collect_vec();
        fixture.with_grants(&grants, |fixture| {
            ensure!(fixture.user.execute("INSERT INTO u SELECT * FROM w")? == 1);
            fixture.user.expect_rows("SELECT k FROM s", &[])
        })?;
        (fixture.root).execute(&format!("INSERT INTO t VALUES ({key}, 0)"))?;
    }

    // A job's privileges are checked at each run.
    fixture.with_grants(&["SELECT s".into()], |fixture| {
        fixture.user.execute(&job)?;
        wait_until("the job has run", || {
            Ok(fixture.root.number("SELECT COUNT(*) FROM s")? == 0)
        })
    })?;
    fixture.root.execute("INSERT INTO t VALUES (9, 0)")?;
    let refused =
        "SELECT COUNT(*) FROM information_schema.jobs WHERE LAST_ERROR LIKE '%to consume%'";
    wait_until(
        "a run is refused",
        || Ok(fixture.user.number(refused)? == 1),
    )?;
    fixture.user.execute(&format!("DROP JOB {name}"))?;
    fixture.user.expect_rows("SELECT k FROM s", &["9"])
}

pub fn renaming_gains_nothing(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    for grant in ["ALTER *", "SELECT public", "SELECT u"] {
        fixture.change("GRANT", grant)?;
    }
    fixture.expect_denied("ALTER TABLE t RENAME public")?;
    fixture.expect_denied("ALTER TABLE t REPLACE WITH TABLE u")?;
    fixture.expect_denied("ALTER TABLE u REPLACE WITH TABLE t")?;
    for grant in ["INSERT t", "INSERT other", "DELETE other"] {
        fixture.change("GRANT", grant)?;
    }
    fixture.expect_denied("ALTER TABLE t RENAME other")?;
    fixture
        .user
        .execute("ALTER TABLE u RENAME public")
        .map(drop)
}

pub fn views_read_as_their_definer(database: &Database) -> Result<()> {
    let mut fixture = AccountFixture::new(database)?;
    for grant in ["CREATE own", "SELECT own", "SELECT t"] {
        fixture.change("GRANT", grant)?;
    }
    fixture.user.execute("CREATE VIEW own AS SELECT v FROM t")?;
    fixture.user.expect_rows("SELECT * FROM own", &["10"])?;
    fixture.change("REVOKE", "SELECT t")?;
    fixture.expect_denied("SELECT * FROM own")?;
    fixture
        .root
        .execute(&format!("DROP USER {}", database.name))?;
    let read = fixture
        .root
        .expect_error("SELECT * FROM own", "has been dropped");
    read.map(drop)
}

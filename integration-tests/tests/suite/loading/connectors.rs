//! Tests of what all of Doris's connectors use: lookups, statements over HTTP, the redirect, labels
//! and two-phase commit.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Database, HttpLoad, Topology, wait_until};
use serde_json::{Value, json};

use super::{ALL_ROWS, ROW_COUNT, books};

pub fn look_ups_lead_to_a_backend(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let load = || database.load("books");
    let schema = load().look_up(&format!("/api/{}/books/_schema", database.name))?;
    let expected = json!({"code": 0, "msg": "success", "data": {
        "status": 200, "keysType": "UNIQUE_KEYS", "properties": [
            {"name": "id", "type": "INT", "comment": ""},
            {"name": "title", "type": "VARCHAR", "comment": ""},
            {"name": "price", "type": "DECIMAL", "comment": "", "precision": 10, "scale": 2},
        ],
    }});
    ensure!(schema.json == expected, "{schema:?}");
    let path = "/api/backends?is_alive=true";
    ensure!(load().login("stranger", "").look_up(path)?.http_status == 401);
    let listed = load().look_up(path)?.json;
    let port = listed["data"]["backends"][0]["http_port"].as_u64();
    let port = u16::try_from(port.with_context(|| listed.to_string())?)?;

    let stranger = load().at(port).login("root", "guess");
    stranger.send("")?.expect("Fail", &["Access denied"])?;
    let mapped = load()
        .at(port)
        .header("columns", "id, title, price = id * 2");
    mapped.send("1,Emma\n")?.expect("Success", &[])?;
    client.expect_rows(ALL_ROWS, &["1 | Emma | 2.00"])
}

pub fn spark_finds_every_frontend(database: &Database) -> Result<()> {
    let (cluster, path) = (database.cluster, "/rest/v2/manager/node/frontends");
    ensure!(
        database
            .load("")
            .login("stranger", "")
            .look_up(path)?
            .http_status
            == 401
    );
    let mut expected = Vec::new();
    for ports in cluster
        .frontends()
        .into_iter()
        .map(|node| cluster.ports(node))
    {
        let query = ports.query.context("a frontend has no query port")?;
        expected.push([
            "127.0.0.1".to_owned(),
            ports.http.to_string(),
            query.to_string(),
        ]);
    }
    expected.sort();
    wait_until("every frontend has been heard from", || {
        let data = database.load("").look_up(path)?.json["data"].take();
        ensure!(
            data["columnNames"] == json!(["Host", "HttpPort", "QueryPort"]),
            "{data}"
        );
        let mut rows: Vec<[String; 3]> = serde_json::from_value(data["rows"].clone())?;
        rows.sort();
        Ok(rows == expected)
    })?;
    // Flink's catalog asks in SQL.
    let shown = database.connect()?.query("SHOW FRONTENDS")?;
    let mut shown: Vec<_> = shown
        .iter()
        .map(|row| [1, 7, 8].map(|at| row[at].clone()))
        .collect();
    shown.sort();
    ensure!(shown == expected, "{shown:?}");
    Ok(())
}

/// Sends a statement as the connectors' `SchemaChangeManager` does, and returns the reply.
pub fn post_statement(caller: HttpLoad, database: &str, sql: &str) -> Result<Value> {
    let caller = caller.header("content-type", "application/json;charset=UTF-8");
    let path = format!("/api/query/default_cluster/{database}");
    Ok(caller
        .request("POST", &path, &json!({"stmt": sql}).to_string())?
        .json)
}

pub fn a_statement_runs_over_http(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let name = &database.name;
    let run = |sql: &str| post_statement(database.load(""), name, sql);
    ensure!(run("INSERT INTO books VALUES (1, 'Émile', 7.5), (2, NULL, 0)")?["code"] == 0);
    let data = run(ALL_ROWS)?["data"].take();
    let meta = json!([
        {"name": "id", "type": "INT"},
        {"name": "title", "type": "VARCHAR"},
        {"name": "price", "type": "DECIMAL"},
    ]);
    let rows = json!([[1, "Émile", "7.50"], [2, null, "0.00"]]);
    ensure!(data["meta"] == meta && data["data"] == rows, "{data}");

    let is_refused = |reply: Value, cause: &str| {
        let message = reply["msg"].as_str().unwrap_or_default();
        ensure!(
            reply["code"] == 1 && message.contains(cause),
            "{cause}: {reply}"
        );
        Ok(())
    };
    for (sql, cause) in [
        ("SELECT nothing FROM books", "Unknown column"),
        ("BEGIN", "need a MySQL connection"),
        ("DELETE FROM books WHERE id = 1; SELECT 1", "SELECT 1"),
        (
            r#"SELECT REPEAT('x', 1000000) FROM numbers("number" = "40")"#,
            "add a LIMIT",
        ),
    ] {
        is_refused(run(sql)?, cause)?;
    }
    client.execute(&format!("CREATE USER {name} IDENTIFIED BY 'secret'"))?;
    client.execute(&format!("GRANT SELECT_PRIV ON {name}.books TO {name}"))?;
    let as_user =
        |password, sql| post_statement(database.load("").login(name, password), name, sql);
    ensure!(as_user("secret", ROW_COUNT)?["data"]["data"] == json!([[2]]));
    is_refused(as_user("guess", ROW_COUNT)?, "Access denied")?;
    is_refused(as_user("secret", "DROP TABLE books")?, "DROP_PRIV")?;
    // A form on another web site can send text/plain, so that content type must be refused.
    let form = database.load("").header("content-type", "text/plain");
    let path = format!("/api/query/default_cluster/{name}");
    let reply = form.request("POST", &path, r#"{"stmt": "DROP TABLE books"}"#)?;
    is_refused(reply.json, "application/json")?;
    client.expect_rows(ROW_COUNT, &["2"])
}

pub fn a_client_that_waits_is_redirected(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute(
        "CREATE TABLE t (day DATE) DUPLICATE KEY(day) AUTO PARTITION BY RANGE (date_trunc(day, 'month')) ()",
    )?;
    let load = || database.load("t").header("expect", "100-continue");
    let mut reply = load().send("2026-01-31\n2026-02-01\n")?;
    if database.cluster.topology != Topology::Standalone {
        let path = format!("/api/{}/t/_stream_load", database.name);
        let location = reply.location.as_deref().unwrap_or_default();
        let port = location.strip_prefix("http://127.0.0.1:");
        let port = port.and_then(|rest| rest.strip_suffix(&path)?.parse().ok());
        let port = port.filter(|_| reply.http_status == 307);
        let port = port.with_context(|| format!("no redirect: {reply:?}"))?;
        reply = load().at(port).send("2026-01-31\n2026-02-01\n")?;
    }
    reply.expect("Success", &[])?;
    client.expect_rows("SELECT COUNT(*) FROM t", &["2"])
}

pub fn a_running_load_has_its_label(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let cluster = database.cluster;
    let last = cluster.ports(cluster.node_count() - 1).http;
    let load = || database.load("books").header("label", "slow");
    let slow = load().at(last).header("expect", "100-continue");
    let mut socket = slow
        .header("content-length", "9")
        .header("connection", "close")
        .start("")?;
    // The server asks for the body once it has the label.
    socket.read_exact(&mut [0; 12])?;
    for node in 0..cluster.node_count() {
        let reply = load().at(cluster.ports(node).http).send("2,Kim,8\n")?;
        reply.expect_label("RUNNING")?;
    }
    client.expect_error(
        "INSERT INTO books WITH LABEL slow VALUES (3, 'Ada', 9)",
        "already been used",
    )?;
    socket.write_all(b"1,Emma,7\n")?;
    socket.read_to_end(&mut Vec::new())?;
    load().send("2,Kim,8\n")?.expect_label("FINISHED")?;
    client.expect_rows(ALL_ROWS, &["1 | Emma | 7.00"])
}

pub fn a_prepared_load_waits_for_its_decision(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let last = database
        .cluster
        .ports(database.cluster.node_count() - 1)
        .http;
    let load =
        |label| (database.load("books").header("two_phase_commit", "true")).header("label", label);
    let first = load("a").at(last).send("1,first,1\n")?;
    first.expect("Success", &[])?;
    ensure!(first.json["TwoPhaseCommit"] == "true", "{first:?}");
    load("b").send("2,never,2\n")?.expect("Success", &[])?;
    load("a").send("")?.expect_label("PRECOMMITTED")?;
    client.expect_rows(ROW_COUNT, &["0"])?;
    // The load commits when it is decided, so it overwrites this later INSERT.
    client.execute("INSERT INTO books VALUES (1, 'overwritten', 0)")?;

    let id = first.json["TxnId"].to_string();
    let by_id = |id: &str| database.load("books").header("txn_id", id);
    ensure!(
        by_id(&id)
            .login("stranger", "")
            .decide("commit")?
            .http_status
            == 401
    );
    let done = format!("transaction [{id}] commit successfully.");
    by_id(&id).decide("commit")?.expect("Success", &[&done])?;
    let visible = format!(
        "errCode = 2, detailMessage = transaction [{id}] is already visible, not pre-committed."
    );
    for operation in ["commit", "abort"] {
        by_id(&id)
            .at(last)
            .decide(operation)?
            .expect("Fail", &[&visible])?;
    }
    by_id("12")
        .decide("commit")?
        .expect("Fail", &["transaction [12] not found"])?;
    load("b")
        .at(last)
        .decide("abort")?
        .expect("Success", &["abort successfully."])?;
    load("b")
        .decide("commit")?
        .expect("Fail", &["is already aborted"])?;
    load("a").send("")?.expect_label("FINISHED")?;

    load("b")
        .header("timeout", "2")
        .send("3,late,3\n")?
        .expect("Success", &[])?;
    let mut prepared = || Ok(load("b").send("4,second,4\n")?.status() == "Success");
    wait_until("the undecided load has timed out", &mut prepared)?;
    load("b").decide("commit")?.expect("Success", &[])?;
    client.expect_rows(ALL_ROWS, &["1 | first | 1.00", "4 | second | 4.00"])
}

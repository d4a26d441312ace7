//! The requests of Doris's Kafka connector, in its order and with its headers.

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Database, HttpLoad};

use super::{ROW_COUNT, books};

/// Builds the request for one batch, which the connector sends straight to a backend.
fn batch(database: &Database, label: &str) -> HttpLoad {
    let cluster = database.cluster;
    let load = database
        .load("books")
        .at(cluster.ports(cluster.node_count() - 1).http);
    (load
        .without_header("column_separator")
        .header("label", label))
    .header("expect", "100-continue")
    .header("two_phase_commit", "true")
    .header("format", "json")
    .header("read_json_by_line", "true")
}

fn create_user(database: &Database, root: &mut Client) -> Result<()> {
    let name = &database.name;
    root.execute(&format!("CREATE USER {name} IDENTIFIED BY 'secret'"))
        .map(drop)
}

/// A refusal must be an HTTP 200 with the failure in its body. After any other status, the
/// connector goes on to the next batch.
pub fn a_refused_batch_is_reported_in_the_body(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    create_user(database, &mut client)?;
    for (password, cause) in [("guess", "Access denied for user"), ("secret", "LOAD_PRIV")] {
        let load = batch(database, "first").login(&database.name, password);
        load.send(r#"{"id": 1}"#)?.expect("Fail", &[cause])?;
    }
    client.expect_rows(ROW_COUNT, &["0"])
}

pub fn a_restarted_task_finds_its_offset(database: &Database) -> Result<()> {
    let mut root = books(database)?;
    let name = &database.name;
    create_user(database, &mut root)?;
    root.execute(&format!("GRANT LOAD_PRIV ON {name}.books TO {name}"))?;
    root.execute("CREATE TABLE other (id INT)")?;
    root.execute("INSERT INTO other WITH LABEL by_insert VALUES (1)")?;
    let other = database.load("other").header("label", "by_load");
    other.send("2")?.expect("Success", &[])?;

    let mut ids = Vec::new();
    let label = |partition, offset| format!("sink__KC_books__KC_{partition}__KC_{offset}__KC_1767");
    let as_user = |label: &str| batch(database, label).login(name, "secret");
    for (partition, offset, decision) in [
        (0, 10, Some("commit")),
        (0, 20, Some("abort")),
        (0, 30, None),
        (1, 40, Some("commit")),
    ] {
        let load = as_user(&label(partition, offset));
        let reply = load.send(&format!(r#"{{"id": {offset}}}"#))?;
        reply.expect("Success", &[])?;
        ids.push(reply.json["TxnId"].to_string());
        if let Some(decision) = decision {
            let by_id = load
                .without_header("label")
                .header("txn_id", &ids[ids.len() - 1]);
            by_id.decide_in_database(decision)?.expect("Success", &[])?;
        }
    }

    let mut user = Client::log_in(
        database.cluster.ports(0).query.unwrap_or_default(),
        name,
        "secret",
        None,
    )?;
    let show = |condition: &str| format!("SHOW TRANSACTION FROM {name} WHERE {condition}");
    let row = |offset, id: &str, status| {
        [
            label(0, offset),
            id.into(),
            String::from(status),
            "books".into(),
        ]
    };
    let rows = user.query(&show("LABEL LIKE 'sink__KC_books__KC_0__KC_%'"))?;
    let expected = [
        row(10, &ids[0], "VISIBLE"),
        row(20, &ids[1], "ABORTED"),
        row(30, &ids[2], "PRECOMMITTED"),
    ];
    ensure!(rows.iter().map(|row| &row[..4]).eq(&expected), "{rows:?}");
    // The undecided load outlasts any ordinary outage of its connector.
    let waiting = format!(
        "id = {} AND status = 'precommitted' AND ExpireTime > NOW() + INTERVAL 3 DAY",
        ids[2]
    );
    ensure!(user.query(&show(&waiting))?.len() == 1, "{rows:?}");

    let others = show("label LIKE 'by%' AND status = 'VISIBLE'");
    ensure!(root.query(&others)?.len() == 2);
    user.expect_rows(&others, &[])?;
    root.expect_rows("SELECT id FROM books ORDER BY id", &["10", "40"])
}

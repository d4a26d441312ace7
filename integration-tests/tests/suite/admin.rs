//! Tests of `freshet admin`, and of the gRPC service behind it.

use anyhow::{Context, Result, bail, ensure};
use freshet_integration_tests::{Cluster, Topology};
use libtest_mimic::Trial;
use serde_json::json;
use tonic::transport::Endpoint;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::FULL_BINLOG;
use crate::servers::{SEPARATE, private_trial};

pub fn trials() -> Vec<Trial> {
    let standalone = |name, test| private_trial("admin", name, Topology::Standalone, "", test);
    vec![
        private_trial(
            "admin",
            "a_backend_is_checked_and_drained",
            SEPARATE,
            "",
            a_backend_is_checked_and_drained,
        ),
        standalone("streams_show_their_backlog", streams_show_their_backlog),
        standalone("the_service_describes_itself", the_service_describes_itself),
    ]
}

fn a_backend_is_checked_and_drained(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute(
        r#"CREATE TABLE t (k INT) DUPLICATE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2
        PROPERTIES ("replication_num" = "1")"#,
    )?;
    client.execute("INSERT INTO t VALUES (1), (2), (3), (4), (5)")?;
    let table = format!("{}.t", database.name);
    let expect_failure = |arguments: &[&str], text: &str| {
        let exit = cluster.admin(arguments)?;
        let says_so = exit.stdout.contains(text) || exit.stderr.contains(text);
        ensure!(!exit.status.success() && says_so, "{arguments:?}: {exit:?}");
        Ok(())
    };
    let (leaving, staying) = (cluster.address(1), cluster.address(2));
    expect_failure(&["tablets", "t"], "name the database")?;
    expect_failure(&["check", "nowhere.t"], "Unknown table")?;
    expect_failure(&["status", "--frontends", &leaving], "not a frontend")?;
    expect_failure(&["decommission", "nowhere:1"], "No backend")?;

    let last = cluster.admin_json(&["decommission", &leaving])?;
    ensure!(
        last == json!({"replicas_left": 0, "removed": true}),
        "{last}"
    );
    expect_failure(&["decommission", &staying], "too few backends")?;
    ensure!(
        cluster.admin_json(&["check", &table])? == json!({"problems": []}),
        "problems"
    );
    let shown = cluster.admin_json(&["tablets", &table])?;
    let replicas = shown["replicas"].as_array().context("no replicas")?;
    let rows: u64 = replicas
        .iter()
        .filter_map(|replica| replica["rows"].as_u64())
        .sum();
    let have_moved = replicas.iter().all(|replica| replica["backend"] == staying);
    ensure!(replicas.len() == 2 && rows == 5 && have_moved, "{shown}");

    cluster.kill(2);
    expect_failure(&["check", &table], &staying)
}

fn streams_show_their_backlog(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    for table in ["t", "copy"] {
        client.execute(&format!(
            "CREATE TABLE {table} (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}"
        ))?;
    }
    for (sql, has_backlog) in [
        ("CREATE STREAM orders ON TABLE t", false),
        ("INSERT INTO t VALUES (1, 1)", true),
        ("INSERT INTO copy SELECT k, v FROM orders", false),
    ] {
        client.execute(sql)?;
        let offset = &cluster.admin_json(&["streams"])?["offsets"][0];
        let shown = json!([offset["database"], offset["stream"], offset["has_backlog"]]);
        ensure!(
            shown == json!([database.name, "orders", has_backlog]),
            "after {sql}: {offset}"
        );
    }
    let text = cluster.admin(&["streams"])?.stdout;
    ensure!(
        text.contains("HAS_BACKLOG") && text.contains(" orders "),
        "{text}"
    );
    Ok(())
}

fn the_service_describes_itself(cluster: &Cluster) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("http://{}", cluster.address(0)))?;
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let reply = tokio::runtime::Runtime::new()?.block_on(async {
        let mut client = ServerReflectionClient::new(endpoint.connect().await?);
        let replies = client.server_reflection_info(tokio_stream::once(request));
        replies
            .await?
            .into_inner()
            .message()
            .await?
            .context("no reply")
    })?;
    let Some(MessageResponse::ListServicesResponse(list)) = reply.message_response else {
        bail!("{reply:?}");
    };
    let mut names = list.service.iter().map(|service| &service.name);
    ensure!(names.any(|name| name == "freshet.admin.Admin"), "{list:?}");
    Ok(())
}

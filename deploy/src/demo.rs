//! `freshet demo`: plays `demo.sql` on a temporary server, over a real MySQL connection.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::presets::ASCII_FULL_CONDENSED;
use comfy_table::{CellAlignment, Table, TableComponent};
use mysql_async::prelude::Queryable;
use mysql_async::{Column, Conn, OptsBuilder, Row};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::cli::{FrontendPorts, LOOPBACK, NodeFlags, Role};
use crate::nodes::Server;

/// Each statement ends a line with its semicolon, and its comments come before it.
const SCRIPT: &str = include_str!("../demo.sql");

pub async fn run(directory: &Path, shutdown: CancellationToken) -> Result<()> {
    let role = Role::Standalone {
        ports: FrontendPorts {
            query_port: Some(0),
            http_port: Some(0),
            rpc_port: Some(0),
        },
        node: NodeFlags {
            data_dir: directory.to_owned(),
            config: None,
            bind: LOOPBACK,
            advertise: None,
        },
    };
    let server = Server::claim(role, None).await?;
    let address = server
        .query_address()
        .expect("a standalone server has a query port");
    let (ready, readiness) = oneshot::channel();
    let on_ready = move || ready.send(()).unwrap_or_default();
    let client = async {
        let _stop_server = shutdown.drop_guard_ref();
        let playing = async {
            readiness.await?;
            play(address).await
        };
        shutdown
            .run_until_cancelled(playing)
            .await
            .unwrap_or(Ok(()))
    };
    let (served, played) = tokio::join!(server.run(on_ready, shutdown.clone()), client);
    let reader_left = |error: &anyhow::Error| {
        error
            .downcast_ref::<io::Error>()
            .is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
    };
    served.and(played.or_else(|error| {
        if reader_left(&error) {
            Ok(())
        } else {
            Err(error)
        }
    }))
}

async fn play(address: SocketAddr) -> Result<()> {
    let options = OptsBuilder::default()
        .ip_or_hostname(address.ip().to_string())
        .tcp_port(address.port())
        .user(Some("root"))
        .prefer_socket(false);
    let mut connection = Conn::new(options)
        .await
        .context("cannot connect to the demo's server")?;
    let mut out = io::stdout();
    let mut statement = String::new();
    for line in SCRIPT.lines().filter(|line| !line.is_empty()) {
        if line.starts_with("--") {
            writeln!(out, "{line}")?;
            continue;
        }
        let prompt = if statement.is_empty() {
            "freshet>"
        } else {
            "      ->"
        };
        writeln!(out, "{prompt} {line}")?;
        statement.extend([line, "\n"]);
        if line.ends_with(';') {
            let answer = execute(&mut connection, &std::mem::take(&mut statement)).await?;
            writeln!(out, "{answer}\n")?;
        }
    }
    Ok(connection.disconnect().await?)
}

/// The statement's answer, as the mysql shell would show it.
async fn execute(connection: &mut Conn, statement: &str) -> Result<String> {
    let result = connection.query_iter(statement).await?;
    let columns = result.columns_ref().to_vec();
    let rows: Vec<Row> = result.collect_and_drop().await?;
    let counted = |count: u64| format!("{count} row{}", if count == 1 { "" } else { "s" });
    Ok(
        match (columns.len(), rows.len(), connection.affected_rows()) {
            (0, _, 0) => "OK".to_owned(),
            (0, _, affected) => format!("OK, {} affected", counted(affected)),
            (_, 0, _) => "Empty set".to_owned(),
            (_, count, _) => format!("{}\n{}", table(&columns, rows), counted(count as u64)),
        },
    )
}

fn table(columns: &[Column], rows: Vec<Row>) -> Table {
    let mut table = Table::new();
    table
        .load_preset(ASCII_FULL_CONDENSED)
        .set_style(TableComponent::MiddleHeaderIntersections, '+');
    table.set_header(columns.iter().map(Column::name_str));
    for row in rows {
        let cell = |index| {
            row.get::<Option<String>, _>(index)
                .flatten()
                .unwrap_or_else(|| "NULL".to_owned())
        };
        table.add_row((0..columns.len()).map(cell));
    }
    for (shown, column) in table.column_iter_mut().zip(columns) {
        if column.column_type().is_numeric_type() {
            shown.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}

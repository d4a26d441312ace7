//! `freshet admin`: calls the admin service, and prints its reply as tables or as JSON.

mod args;

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow, bail};
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use freshet_env::tls::CertificateAuthority;
use freshet_proto::LocateRequest;
use freshet_proto::admin::admin_client::AdminClient;
use freshet_proto::admin::{NodeAddress, StatusRequest, StreamsRequest};
use freshet_proto::group_client::GroupClient;
use freshet_rpc::{ClusterCredentials, RpcChannel};
use futures::future::select_ok;
use serde::Serialize;
use serde_json::Value;
use tonic::{Code, Response, Status};

use crate::tools::backup;
pub use args::AdminArgs;
use args::AdminCommand;

pub async fn run(admin: AdminArgs) -> Result<()> {
    let mut credentials = ClusterCredentials::from_environment()?;
    if let Some(path) = &admin.tls_ca {
        credentials = credentials.trusting(CertificateAuthority::read(path)?);
    }
    let (address, channel) = choose_frontend(&admin.frontends, &credentials).await?;
    let mut client =
        AdminClient::new(channel).max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX);
    let printer = ReplyPrinter {
        frontend: format!("frontend {address}"),
        json: admin.json,
    };
    match admin.command {
        AdminCommand::Status => {
            let status = printer.print(client.status(StatusRequest {}).await)?;
            if status.unavailable.is_some() {
                bail!("the cluster cannot take statements through {address}");
            }
        }
        AdminCommand::Tablets { table } => _ = printer.print(client.tablets(table).await)?,
        AdminCommand::Compact { table } => _ = printer.print(client.compact(table).await)?,
        AdminCommand::Streams => _ = printer.print(client.streams(StreamsRequest {}).await)?,
        AdminCommand::TransferLeader { address } => {
            printer.print(client.transfer_leader(NodeAddress { address }).await)?;
        }
        AdminCommand::RemoveFrontend { address } => {
            printer.print(client.remove_frontend(NodeAddress { address }).await)?;
        }
        AdminCommand::Decommission { address } => {
            let failed = |status| printer.error(&status);
            let started = client.decommission(NodeAddress { address }).await;
            let mut progress = started.map_err(failed)?.into_inner();
            while let Some(step) = (progress.message().await.map_err(failed))
                .context("the backend goes on draining, but its progress cannot be followed")?
            {
                let text = match step.removed {
                    true => "The backend was removed, and can be stopped".to_owned(),
                    false => format!("replicas left: {}", step.replicas_left),
                };
                printer.write(&serde_json::to_value(step)?, |_| text + "\n")?;
            }
        }
        AdminCommand::Backup { url } => {
            let saved = backup::save(client, &url, |status| printer.error(&status)).await;
            printer.show(&saved.with_context(|| format!("no backup was made in {url}"))?)?;
        }
        AdminCommand::Restore { url, only } => {
            let failed = |status| printer.error(&status);
            let restored = backup::restore(client, &url, only.selection(), failed).await;
            printer.show(&restored.with_context(|| format!("cannot restore {url}"))?)?;
        }
        AdminCommand::Check { table } => {
            if !printer
                .print(client.check(table).await)?
                .problems
                .is_empty()
            {
                bail!("the table failed its check");
            }
        }
    }
    Ok(())
}

/// Connects to the first frontend that answers, even if it only says that it has no majority.
async fn choose_frontend<'a>(
    addresses: &'a [String],
    credentials: &ClusterCredentials,
) -> Result<(&'a str, RpcChannel)> {
    let mut probes = Vec::new();
    for address in addresses {
        let channel = credentials.channel(address)?;
        if addresses.len() == 1 {
            return Ok((address, channel));
        }
        probes.push(Box::pin(async move {
            match GroupClient::new(channel.clone())
                .locate(LocateRequest {})
                .await
            {
                Err(status) if status.code() != Code::Aborted => Err(freshet_rpc::error_from(
                    &format!("frontend {address}"),
                    &status,
                )),
                _ => Ok((address.as_str(), channel)),
            }
        }));
    }
    Ok(select_ok(probes).await?.0)
}

struct ReplyPrinter {
    frontend: String,
    json: bool,
}

impl ReplyPrinter {
    fn print<T: Serialize>(&self, reply: Result<Response<T>, Status>) -> Result<T> {
        let reply = reply.map_err(|status| self.error(&status))?.into_inner();
        self.show(&reply).map(|()| reply)
    }

    fn show(&self, message: &impl Serialize) -> Result<()> {
        self.write(&serde_json::to_value(message)?, as_text)
    }

    fn write(&self, message: &Value, as_text: impl FnOnce(&Value) -> String) -> Result<()> {
        let text = match self.json {
            true => format!("{message}\n"),
            false => as_text(message),
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
            _ => Ok(()),
        }
    }

    fn error(&self, status: &Status) -> anyhow::Error {
        match status.code() {
            Code::Unimplemented => anyhow!("{} is not a frontend's RPC port", self.frontend),
            _ => freshet_rpc::error_from(&self.frontend, status).into(),
        }
    }
}

/// Formats a reply as text: a table for each list, and a line for each other field that is set.
fn as_text(message: &Value) -> String {
    let fields = message.as_object().into_iter().flatten();
    let parts = fields.filter_map(|(name, value)| {
        let name = name.replace('_', " ");
        match value {
            Value::Null => None,
            Value::Array(rows) if rows.is_empty() => Some(format!("{name}: none\n")),
            Value::Array(rows) => Some(format!("{name}:\n{}\n", table(rows).trim_fmt())),
            value => Some(format!("{name}: {}\n", cell(value))),
        }
    });
    parts.collect::<Vec<_>>().join("\n")
}

fn table(rows: &[Value]) -> Table {
    let mut table = Table::new();
    table.load_preset(NOTHING);
    for row in rows {
        match row {
            Value::Object(fields) => table
                .set_header(fields.keys().map(|name| name.to_uppercase()))
                .add_row(fields.values().map(cell)),
            value => table.add_row([cell(value)]),
        };
    }
    table
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        value => value.to_string(),
    }
}

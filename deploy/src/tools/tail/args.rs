//! The arguments of `freshet tail`. The doc comments are its help text.

use clap::{Args, ValueEnum};
use freshet_proto::admin::TableName;

use crate::tools::args::{LoginArgs, table_name};

#[derive(Args)]
pub struct TailArgs {
    /// The stream to read
    #[arg(value_name = "DB.STREAM", value_parser = table_name)]
    pub stream: TableName,
    /// Consume the changes: acknowledge each batch once it has been synced to a file, shown on a
    /// terminal, or accepted by --exec
    #[arg(long)]
    pub consume: bool,
    /// Run this shell command for each batch, with the batch on its standard input. Exit code 0
    /// acknowledges the batch
    #[arg(long, value_name = "COMMAND", requires = "consume", value_parser = shell_command)]
    pub exec: Option<String>,
    /// Acknowledge each batch before printing it. This allows output to a pipe, but a crash can
    /// lose changes
    #[arg(long, requires = "consume", conflicts_with = "exec")]
    pub at_most_once: bool,
    /// Keep waiting for more changes
    #[arg(long, requires = "consume")]
    pub follow: bool,
    /// How to print the changes
    #[arg(long, default_value = "table")]
    pub format: TailFormat,
    /// The maximum number of records in a consumed batch. One commit is never split
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = 10_000,
        requires = "consume"
    )]
    pub max_rows: u64,
    #[command(flatten)]
    pub login: LoginArgs,
    /// The frontend's MySQL port
    #[arg(long, value_name = "PORT", default_value_t = 9030)]
    pub query_port: u16,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum TailFormat {
    Table,
    /// One JSON object per line, with the stream's columns
    Json,
    /// One JSON object per line, with `before`, `after`, `op`, `ts_ms` and `source`
    Debezium,
}

/// Rejects a blank command, such as an unset variable expands to. It would succeed without reading
/// its input, and so discard every batch.
fn shell_command(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("the command is empty"),
        _ => Ok(text.to_owned()),
    }
}

//! The arguments of `freshet admin`. The doc comments are its help text.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use freshet_proto::admin::{RestoreSelection, TableName};

use crate::tools::args::table_name;

#[derive(Args)]
pub struct AdminArgs {
    /// The RPC addresses of one or more frontends. The first to answer is used
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        value_delimiter = ',',
        default_value = "127.0.0.1:9020"
    )]
    pub frontends: Vec<String>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: AdminCommand,
}

#[derive(Subcommand)]
pub enum AdminCommand {
    /// List the frontends and backends, with their state
    #[command(after_help = "Examples:
  freshet admin status
  freshet admin status --frontends a:9020,b:9020 --json")]
    Status,
    /// List a table's tablets and their replicas
    #[command(after_help = "Example:
  freshet admin tablets shop.orders")]
    Tablets {
        #[arg(value_name = "DB.TABLE", value_parser = table_name)]
        table: TableName,
    },
    /// List each stream's offsets
    #[command(after_help = "Example:
  freshet admin streams")]
    Streams,
    /// Make a frontend the leader
    #[command(after_help = "Example:
  freshet admin transfer-leader b:9020")]
    TransferLeader {
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Remove a frontend from the cluster permanently
    #[command(after_help = "Example:
  freshet admin remove-frontend c:9020")]
    RemoveFrontend {
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Move a backend's replicas to other backends, and then remove it
    #[command(after_help = "Example:
  freshet admin decommission c:9060")]
    Decommission {
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Apply a table's retention now, and rewrite its files in the compressed format
    #[command(after_help = "Example:
  freshet admin compact shop.orders")]
    Compact {
        #[arg(value_name = "DB.TABLE", value_parser = table_name)]
        table: TableName,
    },
    /// Verify a table's checksums, and that its replicas agree
    #[command(after_help = "Example:
  freshet admin check shop.orders")]
    Check {
        #[arg(value_name = "DB.TABLE", value_parser = table_name)]
        table: TableName,
    },
    /// Write a consistent backup of the whole cluster to a folder on this machine or to S3
    #[command(after_help = "Examples:
  freshet admin backup /backups/monday
  freshet admin backup s3://backups/monday")]
    Backup {
        /// A folder, or s3://BUCKET/PREFIX with the AWS_* variables set
        url: String,
    },
    /// Restore a backup into an empty cluster, or one of its databases or tables into any cluster
    #[command(after_help = "Examples:
  freshet admin restore /backups/monday
  freshet admin restore s3://backups/monday --database shop --as shop_monday
  freshet admin restore /backups/monday --table shop.orders --as shop.orders_monday")]
    Restore {
        /// A folder on this machine, or s3://BUCKET/PREFIX with the AWS_* variables set
        url: String,
        #[command(flatten)]
        only: RestoreSelectionArgs,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("part").args(["database", "table"]))]
pub struct RestoreSelectionArgs {
    /// Restore only this database, with its streams, views and jobs. The jobs are paused
    #[arg(long, value_name = "DB")]
    pub database: Option<String>,
    /// Restore only this table, with its streams
    #[arg(long, value_name = "DB.TABLE", value_parser = table_name)]
    pub table: Option<TableName>,
    /// Restore under this name: DB for a database, TABLE or DB.TABLE for a table [default: the name
    /// in the backup]
    #[arg(long = "as", value_name = "NAME", requires = "part")]
    pub new_name: Option<String>,
    /// Accept a backup that is dated ahead of the cluster's clock. This moves the commit times of
    /// every table forward to the backup's time
    #[arg(long, requires = "part")]
    pub advance_clock: bool,
}

impl RestoreSelectionArgs {
    /// Returns `None` if the whole backup is to be restored.
    pub fn selection(self) -> Option<RestoreSelection> {
        let (database, table) = match self.table {
            Some(name) => (name.database, Some(name.table)),
            None => (self.database?, None),
        };
        let (new_database, new_table) = match (self.new_name, &table) {
            (None, _) => (database.clone(), table.clone()),
            (Some(name), None) => (name, None),
            (Some(name), Some(_)) => match table_name(&name) {
                Ok(name) => (name.database, Some(name.table)),
                Err(_) => (database.clone(), Some(name)),
            },
        };
        Some(RestoreSelection {
            database,
            table,
            new_database,
            new_table,
            advance_clock: self.advance_clock,
        })
    }
}

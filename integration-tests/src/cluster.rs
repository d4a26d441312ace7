//! Server processes on loopback, with their data in a temporary directory.
//!
//! Any node can be killed and restarted while other threads use the cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{Client, Exit, Load, Ports, Process};

const LOG_LINES_SHOWN: usize = 25;

/// Nodes are numbered from 0, frontends first.
pub struct Cluster {
    nodes: Vec<Mutex<Node>>,
    program: PathBuf,
    databases_made: AtomicU32,
    // Last, so that it goes after the processes that write to it.
    directory: TempDir,
}

#[derive(Clone, Copy, Debug)]
pub enum Topology {
    Standalone,
    /// One frontend, and each backend in a process of its own.
    Separate {
        backends: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Standalone,
    Frontend,
    Backend,
}

struct Node {
    role: Role,
    process: Option<Process>,
    /// Those of its latest run.
    ports: Option<Ports>,
    /// The logs of the runs that have ended.
    earlier_log: String,
}

impl Cluster {
    /// Returns once every node is ready. `configuration` is the text of all their configuration files.
    pub fn start(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        let roles = match topology {
            Topology::Standalone => vec![Role::Standalone],
            Topology::Separate { backends } => {
                [vec![Role::Frontend], vec![Role::Backend; backends]].concat()
            }
        };
        let node = |role| Node {
            role,
            process: None,
            ports: None,
            earlier_log: String::new(),
        };
        let cluster = Self {
            nodes: roles.into_iter().map(node).map(Mutex::new).collect(),
            program: program.to_owned(),
            databases_made: AtomicU32::new(0),
            directory: tempfile::Builder::new().prefix("freshet-").tempdir()?,
        };
        cluster.configure(configuration)?;
        (0..cluster.node_count()).try_for_each(|node| cluster.restart(node))?;
        Ok(cluster)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Takes effect on each node at its next start.
    pub fn configure(&self, configuration: &str) -> Result<()> {
        Ok(fs::write(self.configuration_file(), configuration)?)
    }

    pub fn data_directory(&self, node: usize) -> PathBuf {
        self.directory.path().join(format!("node-{node}"))
    }

    pub fn ports(&self, node: usize) -> Ports {
        let ports = self.nodes[node].lock().ports;
        ports.expect("every node has been started")
    }

    /// Sends SIGKILL.
    pub fn kill(&self, node: usize) {
        self.nodes[node].lock().kill();
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(&self, node: usize) -> Result<Exit> {
        let mut node = self.nodes[node].lock();
        node.process.as_mut().context("not running")?.terminate()
    }

    /// Kills the node if it is running, and starts it on the same data.
    pub fn restart(&self, index: usize) -> Result<()> {
        let mut command = Command::new(&self.program);
        let role = self.nodes[index].lock().role;
        match role {
            Role::Standalone => command.args(["standalone", "--query-port", "0"]),
            Role::Frontend => command.args(["fe", "--query-port", "0"]),
            Role::Backend => {
                let frontend = format!("127.0.0.1:{}", self.ports(0).rpc);
                command.args(["be", "--frontends", &frontend])
            }
        };
        let mut node = self.nodes[index].lock();
        node.kill();
        // Backends know a frontend by its RPC port.
        let rpc_port = match node.ports {
            Some(ports) if role == Role::Frontend => ports.rpc,
            _ => 0,
        };
        command.args(["--http-port", "0", "--rpc-port", &rpc_port.to_string()]);
        command.arg("--data-dir").arg(self.data_directory(index));
        command.arg("--config").arg(self.configuration_file());
        let process = node.process.insert(Process::spawn(&mut command)?);
        node.ports = Some(process.wait_until_ready()?);
        Ok(())
    }

    /// A connection with no database selected.
    pub fn connect(&self) -> Result<Client> {
        Client::connect(self.query_port(), None)
    }

    pub fn create_database(&self) -> Result<Database<'_>> {
        // One width, so that no name is the start of another.
        let name = format!(
            "test_{:04}",
            self.databases_made.fetch_add(1, Ordering::Relaxed)
        );
        self.connect()?
            .execute(&format!("CREATE DATABASE {name}"))?;
        Ok(Database {
            cluster: self,
            name,
        })
    }

    /// Runs a test, and adds the end of each node's log to its failure.
    pub fn observe(&self, test: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        test(self).map_err(|error| {
            let logs = self.nodes.iter().enumerate().map(|(index, node)| {
                let node = node.lock();
                let tail = node.log().lines().tail(LOG_LINES_SHOWN).join("\n");
                format!("--- log of node {index} ({:?}) ---\n{tail}", node.role)
            });
            anyhow!("{error:#}\n{}", logs.format("\n"))
        })
    }

    /// A server survives a panic in one of its tasks, so only its log may tell.
    pub fn check_no_panic(&self) -> Result<()> {
        for (index, node) in self.nodes.iter().enumerate() {
            let log = node.lock().log();
            let lines = log.lines().skip_while(|line| !line.contains("panicked at"));
            let panic = lines.take(LOG_LINES_SHOWN).join("\n");
            ensure!(panic.is_empty(), "node {index} panicked:\n{panic}");
        }
        Ok(())
    }

    fn query_port(&self) -> u16 {
        self.ports(0).query.expect("node 0 is a frontend")
    }

    fn configuration_file(&self) -> PathBuf {
        self.directory.path().join("freshet.conf")
    }
}

impl Node {
    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill();
            self.earlier_log += &process.log();
            self.earlier_log += "(the process ended)\n";
        }
    }

    fn log(&self) -> String {
        let latest = self.process.as_ref().map(Process::log);
        self.earlier_log.clone() + &latest.unwrap_or_default()
    }
}

/// A database that one test has to itself.
pub struct Database<'a> {
    pub cluster: &'a Cluster,
    pub name: String,
}

impl Database<'_> {
    pub fn connect(&self) -> Result<Client> {
        Client::connect(self.cluster.query_port(), Some(&self.name))
    }

    /// Begins a Stream Load of comma-separated rows, addressed to the frontend.
    pub fn load(&self, table: &str) -> Load {
        Load::new(self.cluster.ports(0).http, &self.name, table).header("column_separator", ",")
    }
}

//! Runs a test's server processes on loopback, with their data in a temporary directory.
//!
//! Any node can be killed and restarted while other threads use the cluster.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::node::TestNode;
use crate::{
    ChildProcess, Client, HttpLoad, ProcessOutput, SimulatedMachine, TOKEN_VARIABLE, TestNodeRole,
    TestPorts, wait_until,
};

const LOG_LINES_SHOWN: usize = 25;

/// The nodes of one test cluster. They are numbered from 0: first the frontends, then the backends,
/// and then any that were added later.
pub struct Cluster {
    pub topology: Topology,
    nodes: Mutex<Vec<Arc<Mutex<TestNode>>>>,
    /// The frontend that clients use unless they name one.
    default_frontend: AtomicUsize,
    program: PathBuf,
    is_simulated: bool,
    databases_made: AtomicU32,
    // This field is last, so that it is dropped after the processes that write to the directory.
    directory: TempDir,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Standalone,
    /// One frontend, and each backend in a process of its own.
    Separate {
        backends: usize,
    },
    /// Three frontends and three backends, with a cluster token. Clients connect to a follower.
    Replicated,
}

impl Cluster {
    /// Starts a cluster and waits until every node is ready. `configuration` is the text of the
    /// configuration file that all the nodes share.
    pub fn start(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        Self::prepare(program, topology, configuration)?.start_all()
    }

    /// Like [`Self::start`], but each node runs on a [`SimulatedMachine`] that can be made to fail.
    pub fn simulate(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        let mut cluster = Self::prepare(program, topology, configuration)?;
        cluster.is_simulated = true;
        cluster.start_all()
    }

    /// Sets up a cluster without starting any node.
    pub fn prepare(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        let (role, frontends, backends) = match topology {
            Topology::Standalone => (TestNodeRole::Standalone, 1, 0),
            Topology::Separate { backends } => (TestNodeRole::Frontend, 1, backends),
            Topology::Replicated => (TestNodeRole::Frontend, 3, 3),
        };
        let cluster = Self {
            topology,
            nodes: Mutex::default(),
            default_frontend: AtomicUsize::new(0),
            program: program.to_owned(),
            is_simulated: false,
            databases_made: AtomicU32::new(0),
            directory: tempfile::Builder::new().prefix("freshet-").tempdir()?,
        };
        cluster.configure(configuration)?;
        for _ in 0..frontends {
            cluster.add(role, &[])?;
        }
        if frontends > 1 {
            let peers = cluster.frontend_addresses();
            (0..frontends).for_each(|node| cluster.set_flags(node, &["--peers", &peers]));
        }
        for _ in 0..backends {
            cluster.add(
                TestNodeRole::Backend,
                &["--frontends", &cluster.frontend_addresses()],
            )?;
        }
        Ok(cluster)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.lock().len()
    }

    /// The numbers of the frontends, whether or not they are running.
    pub fn frontends(&self) -> Vec<usize> {
        let is_frontend = |node: &usize| self.node(*node).lock().role != TestNodeRole::Backend;
        (0..self.node_count()).filter(is_frontend).collect()
    }

    /// Starts one more backend, and returns its number.
    pub fn add_backend(&self) -> Result<usize> {
        let node = self.add(
            TestNodeRole::Backend,
            &["--frontends", &self.frontend_addresses()],
        )?;
        self.restart(node).map(|()| node)
    }

    /// Starts one more frontend, and returns its number.
    pub fn add_frontend(&self) -> Result<usize> {
        let node = self.add(
            TestNodeRole::Frontend,
            &["--join", &self.frontend_addresses()],
        )?;
        self.restart(node).map(|()| node)
    }

    /// Adds a node without starting it. `flags` are those such as `--join`, which name other nodes.
    pub fn add(&self, role: TestNodeRole, flags: &[&str]) -> Result<usize> {
        let mut node = TestNode::new(role)?;
        node.flags = flags.iter().map(ToString::to_string).collect();
        let mut nodes = self.nodes.lock();
        nodes.push(Arc::new(Mutex::new(node)));
        Ok(nodes.len() - 1)
    }

    /// Replaces the flags given to [`Self::add`]. They take effect at the node's next start.
    pub fn set_flags(&self, node: usize, flags: &[&str]) {
        self.node(node).lock().flags = flags.iter().map(ToString::to_string).collect();
    }

    /// Replaces the configuration file. Each node reads it at its next start.
    pub fn configure(&self, configuration: &str) -> Result<()> {
        Ok(fs::write(self.configuration_file(), configuration)?)
    }

    pub fn data_directory(&self, node: usize) -> PathBuf {
        self.directory.path().join(format!("node-{node}"))
    }

    pub fn machine(&self, node: usize) -> SimulatedMachine {
        SimulatedMachine::of(self.data_directory(node))
    }

    /// The node's ports, which stay the same when it restarts.
    pub fn ports(&self, node: usize) -> TestPorts {
        self.node(node).lock().ports
    }

    /// The node's RPC address, by which the cluster identifies it.
    pub fn address(&self, node: usize) -> String {
        format!("127.0.0.1:{}", self.ports(node).rpc)
    }

    /// The node's standard error, across all its restarts.
    pub fn log(&self, node: usize) -> String {
        self.node(node).lock().log()
    }

    /// The node's standard error since its last start. Fails if the node has been killed.
    pub fn latest_log(&self, node: usize) -> Result<String> {
        Ok(self.node(node).lock().running()?.log())
    }

    /// Whether the node has exited by itself. Fails if [`Self::kill`] has killed it.
    pub fn has_exited(&self, node: usize) -> Result<bool> {
        self.node(node).lock().running()?.has_exited()
    }

    pub fn process_id(&self, node: usize) -> Result<u32> {
        Ok(self.node(node).lock().running()?.id())
    }

    /// Sends SIGKILL.
    pub fn kill(&self, node: usize) {
        self.node(node).lock().kill();
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(&self, node: usize) -> Result<ProcessOutput> {
        self.node(node).lock().running()?.terminate()
    }

    pub fn wait_for_exit(&self, node: usize) -> Result<ProcessOutput> {
        self.node(node).lock().running()?.wait_for_exit()
    }

    /// Sends SIGSTOP.
    pub fn freeze(&self, node: usize) -> Result<()> {
        self.node(node).lock().running()?.signal(Signal::STOP)
    }

    pub fn thaw(&self, node: usize) -> Result<()> {
        self.node(node).lock().running()?.signal(Signal::CONT)
    }

    /// Kills the node and deletes its data.
    pub fn wipe(&self, node: usize) -> Result<()> {
        self.kill(node);
        Ok(fs::remove_dir_all(self.data_directory(node))?)
    }

    /// Kills the node if it is running, starts it on the same data, and waits until it is ready.
    pub fn restart(&self, index: usize) -> Result<()> {
        let node = self.node(index);
        let mut node = node.lock();
        self.spawn(index, &mut node)?;
        node.running()?.wait_until_ready().map(drop)
    }

    /// Restarts every node at once.
    pub fn restart_all(&self) -> Result<()> {
        (0..self.node_count()).for_each(|node| self.kill(node));
        (0..self.node_count()).try_for_each(|node| self.launch(node))?;
        (0..self.node_count()).try_for_each(|node| self.wait_until_ready(node))
    }

    /// Like [`Self::restart`], but does not wait. Use it when several frontends must start
    /// together, since none is ready until a majority is up.
    pub fn launch(&self, node: usize) -> Result<()> {
        self.spawn(node, &mut self.node(node).lock())
    }

    pub fn wait_until_ready(&self, node: usize) -> Result<()> {
        let ready = self.node(node).lock().running()?.wait_until_ready();
        ready.map(drop)
    }

    /// A command that runs the program with this cluster's token.
    pub fn command(&self) -> Command {
        let token = match self.topology {
            Topology::Replicated => "a-secret-for-tests",
            _ => "",
        };
        let mut command = Command::new(&self.program);
        command.env(TOKEN_VARIABLE, token);
        command
    }

    /// Runs `freshet admin` against all the frontends, unless `arguments` has `--frontends`.
    pub fn admin(&self, arguments: &[&str]) -> Result<ProcessOutput> {
        let mut command = self.command();
        command.arg("admin").args(arguments);
        if !arguments.contains(&"--frontends") {
            command.args(["--frontends", &self.frontend_addresses()]);
        }
        ChildProcess::spawn(&mut command)?.wait_for_exit()
    }

    /// Runs `freshet admin --json`, which must succeed, and parses the last line that it prints.
    pub fn admin_json(&self, arguments: &[&str]) -> Result<Value> {
        let exit = self.admin(&[arguments, &["--json"]].concat())?;
        ensure!(exit.status.success(), "admin {arguments:?}: {exit:?}");
        let last = exit.stdout.lines().last().unwrap_or_default();
        Ok(serde_json::from_str(last)?)
    }

    /// Waits until a frontend is the leader, and returns its number.
    pub fn leader(&self) -> Result<usize> {
        let mut leader = None;
        wait_until("a frontend leads", || {
            let status = self.admin_json(&["status"]).unwrap_or_default();
            let mut frontends = status["frontends"].as_array().into_iter().flatten();
            let leading = frontends.find(|frontend| frontend["is_leader"] == true);
            let is_it =
                |node: &usize| leading.is_some_and(|it| it["address"] == self.address(*node));
            leader = self.frontends().into_iter().find(is_it);
            Ok(leader.is_some())
        })?;
        leader.context("no leader")
    }

    /// Chooses the frontend that [`Self::connect`] uses from now on.
    pub fn set_default_frontend(&self, frontend: usize) {
        self.default_frontend.store(frontend, Ordering::Relaxed);
    }

    /// Connects to the default frontend, with no database selected.
    pub fn connect(&self) -> Result<Client> {
        self.connect_to(self.default_frontend())
    }

    pub fn connect_to(&self, frontend: usize) -> Result<Client> {
        Client::connect(self.query_port(frontend)?, None)
    }

    pub fn create_database(&self) -> Result<Database<'_>> {
        // All the names have the same length, so that none is a prefix of another.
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

    /// Runs a test. If it fails, the end of each node's log is added to the error.
    pub fn with_logs(&self, test: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        test(self).map_err(|error| {
            let logs = (0..self.node_count()).map(|node| {
                let role = self.node(node).lock().role;
                let tail = self.log(node).lines().tail(LOG_LINES_SHOWN).join("\n");
                format!(
                    "--- log of node {node} ({role:?} at {}) ---\n{tail}",
                    self.address(node)
                )
            });
            anyhow!("{error:#}\n{}", logs.format("\n"))
        })
    }

    /// Fails if a node's log has an unexpected panic. A server survives a panic in one of its
    /// tasks, so the log may be the only sign. Each panic is reported once: here, or else when the
    /// cluster is dropped.
    pub fn check_no_panic(&self) -> Result<()> {
        for index in 0..self.node_count() {
            if let Some(panic) = self.node(index).lock().new_panic() {
                let panic = panic.lines().take(LOG_LINES_SHOWN).join("\n");
                bail!("node {index} panicked:\n{panic}");
            }
        }
        Ok(())
    }

    fn start_all(self) -> Result<Self> {
        self.with_logs(|cluster| {
            cluster.restart_all()?;
            if cluster.topology == Topology::Replicated {
                cluster.set_default_frontend((cluster.leader()? + 1) % 3);
            }
            Ok(())
        })?;
        Ok(self)
    }

    fn node(&self, index: usize) -> Arc<Mutex<TestNode>> {
        self.nodes.lock()[index].clone()
    }

    fn spawn(&self, index: usize, node: &mut TestNode) -> Result<()> {
        node.kill();
        let mut command = self.command();
        command.args(node.arguments());
        command.arg("--data-dir").arg(self.data_directory(index));
        command.arg("--config").arg(self.configuration_file());
        if self.is_simulated {
            self.machine(index).host(&mut command, node.ports.rpc)?;
        }
        node.process = Some(ChildProcess::spawn(&mut command)?);
        Ok(())
    }

    fn frontend_addresses(&self) -> String {
        let frontends = self.frontends().into_iter();
        frontends.map(|node| self.address(node)).join(",")
    }

    fn default_frontend(&self) -> usize {
        self.default_frontend.load(Ordering::Relaxed)
    }

    fn query_port(&self, frontend: usize) -> Result<u16> {
        self.ports(frontend).query.context("it is a backend")
    }

    fn configuration_file(&self) -> PathBuf {
        self.directory.path().join("freshet.conf")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !thread::panicking()
            && let Err(panic) = self.check_no_panic()
        {
            panic!("{panic}");
        }
    }
}

/// A database that one test has to itself.
pub struct Database<'a> {
    pub cluster: &'a Cluster,
    pub name: String,
}

impl Database<'_> {
    pub fn connect(&self) -> Result<Client> {
        self.connect_to(self.cluster.default_frontend())
    }

    pub fn connect_to(&self, frontend: usize) -> Result<Client> {
        Client::connect(self.cluster.query_port(frontend)?, Some(&self.name))
    }

    /// Builds a Stream Load request for comma-separated rows, addressed to the default frontend.
    pub fn load(&self, table: &str) -> HttpLoad {
        HttpLoad::new(
            self.cluster.ports(self.cluster.default_frontend()).http,
            &self.name,
            table,
        )
        .header("column_separator", ",")
    }
}

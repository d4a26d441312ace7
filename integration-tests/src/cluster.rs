//! Server processes on loopback, with their data in a temporary directory.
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

use crate::node::Node;
use crate::{Client, Exit, Load, Machine, Ports, Process, Role, TOKEN_VARIABLE, wait_until};

const LOG_LINES_SHOWN: usize = 25;

/// Nodes are numbered from 0: frontends, then backends, then those that were added.
pub struct Cluster {
    pub topology: Topology,
    nodes: Mutex<Vec<Arc<Mutex<Node>>>>,
    /// The frontend that clients use unless they name one.
    entrance: AtomicUsize,
    program: PathBuf,
    is_simulated: bool,
    databases_made: AtomicU32,
    // Last, so that it goes after the processes that write to it.
    directory: TempDir,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Standalone,
    /// One frontend, and each backend in a process of its own.
    Separate {
        backends: usize,
    },
    /// Three frontends and three backends, with a token. Clients enter through a follower.
    Replicated,
}

impl Cluster {
    /// Returns once every node is ready. `configuration` is the text of all their configuration files.
    pub fn start(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        Self::prepare(program, topology, configuration)?.start_all()
    }

    /// Like [`Self::start`], with each node on a [`Machine`] that can be made to fail.
    pub fn simulate(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        let mut cluster = Self::prepare(program, topology, configuration)?;
        cluster.is_simulated = true;
        cluster.start_all()
    }

    /// A cluster none of whose nodes has run yet.
    pub fn prepare(program: &Path, topology: Topology, configuration: &str) -> Result<Self> {
        let (role, frontends, backends) = match topology {
            Topology::Standalone => (Role::Standalone, 1, 0),
            Topology::Separate { backends } => (Role::Frontend, 1, backends),
            Topology::Replicated => (Role::Frontend, 3, 3),
        };
        let cluster = Self {
            topology,
            nodes: Mutex::default(),
            entrance: AtomicUsize::new(0),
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
                Role::Backend,
                &["--frontends", &cluster.frontend_addresses()],
            )?;
        }
        Ok(cluster)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.lock().len()
    }

    /// Whether or not they are running.
    pub fn frontends(&self) -> Vec<usize> {
        let is_frontend = |node: &usize| self.node(*node).lock().role != Role::Backend;
        (0..self.node_count()).filter(is_frontend).collect()
    }

    /// Starts one more backend, and gives its number.
    pub fn add_backend(&self) -> Result<usize> {
        let node = self.add(Role::Backend, &["--frontends", &self.frontend_addresses()])?;
        self.restart(node).map(|()| node)
    }

    /// Starts one more frontend, and gives its number.
    pub fn add_frontend(&self) -> Result<usize> {
        let node = self.add(Role::Frontend, &["--join", &self.frontend_addresses()])?;
        self.restart(node).map(|()| node)
    }

    /// Adds a node without starting it. `flags` tell it where the others are.
    pub fn add(&self, role: Role, flags: &[&str]) -> Result<usize> {
        let mut node = Node::new(role)?;
        node.flags = flags.iter().map(ToString::to_string).collect();
        let mut nodes = self.nodes.lock();
        nodes.push(Arc::new(Mutex::new(node)));
        Ok(nodes.len() - 1)
    }

    /// Replaces those given to [`Self::add`], from the node's next start.
    pub fn set_flags(&self, node: usize, flags: &[&str]) {
        self.node(node).lock().flags = flags.iter().map(ToString::to_string).collect();
    }

    /// Takes effect on each node at its next start.
    pub fn configure(&self, configuration: &str) -> Result<()> {
        Ok(fs::write(self.configuration_file(), configuration)?)
    }

    pub fn data_directory(&self, node: usize) -> PathBuf {
        self.directory.path().join(format!("node-{node}"))
    }

    pub fn machine(&self, node: usize) -> Machine {
        Machine::of(self.data_directory(node))
    }

    /// They stay the same when it restarts.
    pub fn ports(&self, node: usize) -> Ports {
        self.node(node).lock().ports
    }

    /// Of its RPC port, by which the cluster knows it.
    pub fn address(&self, node: usize) -> String {
        format!("127.0.0.1:{}", self.ports(node).rpc)
    }

    /// Its standard error, over all its runs.
    pub fn log(&self, node: usize) -> String {
        self.node(node).lock().log()
    }

    /// Its standard error since it was last started, unless it has been killed.
    pub fn latest_log(&self, node: usize) -> Result<String> {
        Ok(self.node(node).lock().running()?.log())
    }

    /// Whether it has ended without being killed by [`Self::kill`].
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
    pub fn terminate(&self, node: usize) -> Result<Exit> {
        self.node(node).lock().running()?.terminate()
    }

    pub fn wait_for_exit(&self, node: usize) -> Result<Exit> {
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

    /// Like [`Self::restart`], without the wait. A frontend is ready only with a majority.
    pub fn launch(&self, node: usize) -> Result<()> {
        self.spawn(node, &mut self.node(node).lock())
    }

    pub fn wait_until_ready(&self, node: usize) -> Result<()> {
        let ready = self.node(node).lock().running()?.wait_until_ready();
        ready.map(drop)
    }

    /// The program, with this cluster's token.
    pub fn command(&self) -> Command {
        let token = match self.topology {
            Topology::Replicated => "a-secret-for-tests",
            _ => "",
        };
        let mut command = Command::new(&self.program);
        command.env(TOKEN_VARIABLE, token);
        command
    }

    /// Runs `freshet admin`, which is given every frontend unless `arguments` name some.
    pub fn admin(&self, arguments: &[&str]) -> Result<Exit> {
        let mut command = self.command();
        command.arg("admin").args(arguments);
        if !arguments.contains(&"--frontends") {
            command.args(["--frontends", &self.frontend_addresses()]);
        }
        Process::spawn(&mut command)?.wait_for_exit()
    }

    /// The last thing that `freshet admin --json` prints, which must succeed.
    pub fn admin_json(&self, arguments: &[&str]) -> Result<Value> {
        let exit = self.admin(&[arguments, &["--json"]].concat())?;
        ensure!(exit.status.success(), "admin {arguments:?}: {exit:?}");
        let last = exit.stdout.lines().last().unwrap_or_default();
        Ok(serde_json::from_str(last)?)
    }

    /// Waits until there is one.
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

    /// Sends the clients that name no frontend to this one, from now on.
    pub fn enter_through(&self, frontend: usize) {
        self.entrance.store(frontend, Ordering::Relaxed);
    }

    /// A connection with no database selected.
    pub fn connect(&self) -> Result<Client> {
        self.connect_to(self.entrance())
    }

    pub fn connect_to(&self, frontend: usize) -> Result<Client> {
        Client::connect(self.query_port(frontend)?, None)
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

    /// A server survives a panic in one of its tasks, so only its log may tell. Each panic is
    /// reported once: here, or else when the cluster is dropped.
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
        self.observe(|cluster| {
            cluster.restart_all()?;
            if cluster.topology == Topology::Replicated {
                cluster.enter_through((cluster.leader()? + 1) % 3);
            }
            Ok(())
        })?;
        Ok(self)
    }

    fn node(&self, index: usize) -> Arc<Mutex<Node>> {
        self.nodes.lock()[index].clone()
    }

    fn spawn(&self, index: usize, node: &mut Node) -> Result<()> {
        node.kill();
        let mut command = self.command();
        command.args(node.arguments());
        command.arg("--data-dir").arg(self.data_directory(index));
        command.arg("--config").arg(self.configuration_file());
        if self.is_simulated {
            self.machine(index).host(&mut command, node.ports.rpc)?;
        }
        node.process = Some(Process::spawn(&mut command)?);
        Ok(())
    }

    fn frontend_addresses(&self) -> String {
        let frontends = self.frontends().into_iter();
        frontends.map(|node| self.address(node)).join(",")
    }

    fn entrance(&self) -> usize {
        self.entrance.load(Ordering::Relaxed)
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
        self.connect_to(self.cluster.entrance())
    }

    pub fn connect_to(&self, frontend: usize) -> Result<Client> {
        Client::connect(self.cluster.query_port(frontend)?, Some(&self.name))
    }

    /// Begins a Stream Load of comma-separated rows, addressed to the frontend.
    pub fn load(&self, table: &str) -> Load {
        Load::new(
            self.cluster.ports(self.cluster.entrance()).http,
            &self.name,
            table,
        )
        .header("column_separator", ",")
    }
}

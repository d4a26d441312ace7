//! One node of a test cluster. It keeps its ports and its log across restarts.

use std::net::{TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

use crate::{ChildProcess, REQUESTED_PANIC, TestPorts};

/// The ports that tests use. They are below those that the kernel gives to outgoing connections.
const PORTS: Range<u16> = 15_000..32_000;
const PORT_ATTEMPTS_MAX: usize = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TestNodeRole {
    Standalone,
    Frontend,
    Backend,
}

pub(crate) struct TestNode {
    pub role: TestNodeRole,
    /// The flags that name other nodes: `--peers`, `--join` or `--frontends`.
    pub flags: Vec<String>,
    pub process: Option<ChildProcess>,
    pub ports: TestPorts,
    /// Binding a UDP port reserves the TCP port of the same number against other tests, even while
    /// the node is down.
    _reservations: [UdpSocket; 3],
    /// The logs of the node's earlier processes.
    earlier_log: String,
    panics_reported: usize,
}

impl TestNode {
    pub fn new(role: TestNodeRole) -> Result<Self> {
        let reservations = [reserve_port()?, reserve_port()?, reserve_port()?];
        let port = |index: usize| anyhow::Ok(reservations[index].local_addr()?.port());
        Ok(Self {
            role,
            flags: Vec::new(),
            process: None,
            ports: TestPorts {
                query: Some(port(0)?).filter(|_| role != TestNodeRole::Backend),
                http: port(1)?,
                rpc: port(2)?,
            },
            _reservations: reservations,
            earlier_log: String::new(),
            panics_reported: 0,
        })
    }

    pub fn arguments(&self) -> Vec<String> {
        let command = match self.role {
            TestNodeRole::Standalone => "standalone",
            TestNodeRole::Frontend => "fe",
            TestNodeRole::Backend => "be",
        };
        let TestPorts { query, http, rpc } = self.ports;
        let mut arguments = vec![command.to_owned()];
        arguments.extend(query.map(|query| format!("--query-port={query}")));
        arguments.extend([format!("--http-port={http}"), format!("--rpc-port={rpc}")]);
        arguments.extend(self.flags.clone());
        arguments
    }

    pub fn running(&mut self) -> Result<&mut ChildProcess> {
        self.process.as_mut().context("the node is not running")
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill();
            self.earlier_log += &process.log();
            self.earlier_log += "(the process ended)\n";
        }
    }

    pub fn log(&self) -> String {
        let latest = self.process.as_ref().map(ChildProcess::log);
        self.earlier_log.clone() + &latest.unwrap_or_default()
    }

    /// Returns the log from the first unexpected panic that no earlier call has seen.
    pub fn new_panic(&mut self) -> Option<String> {
        let log = self.log();
        let reports = log.match_indices("panicked at").map(|(at, _)| &log[at..]);
        // A panic's message is on the line after its source location.
        let is_requested = |report: &&str| {
            (report.lines().nth(1)).is_some_and(|message| message.contains(REQUESTED_PANIC))
        };
        let panics: Vec<_> = reports.filter(|report| !is_requested(report)).collect();
        let seen = std::mem::replace(&mut self.panics_reported, panics.len());
        panics.get(seen).map(ToString::to_string)
    }
}

fn reserve_port() -> Result<UdpSocket> {
    let reserve = |_| {
        let address = ("127.0.0.1", rand::random_range(PORTS));
        let reservation = UdpSocket::bind(address).ok()?;
        TcpListener::bind(address).ok().map(|_| reservation)
    };
    let reservation = (0..PORT_ATTEMPTS_MAX).find_map(reserve);
    reservation.context("no port is free")
}

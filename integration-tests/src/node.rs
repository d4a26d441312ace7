//! One node of a test cluster, across all its runs.

use std::net::{TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

use crate::{Ports, Process, REQUESTED_PANIC};

/// Below the ports that the kernel gives to outgoing connections.
const PORTS: Range<u16> = 15_000..32_000;
const PORT_ATTEMPTS_MAX: usize = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Standalone,
    Frontend,
    Backend,
}

pub(crate) struct Node {
    pub role: Role,
    /// Those that tell it where the others are.
    pub flags: Vec<String>,
    pub process: Option<Process>,
    pub ports: Ports,
    /// A UDP port reserves its TCP namesake from other tests, also while the node is down.
    _reservations: [UdpSocket; 3],
    /// The logs of the runs that have ended.
    earlier_log: String,
    panics_reported: usize,
}

impl Node {
    pub fn new(role: Role) -> Result<Self> {
        let reservations = [reserve_port()?, reserve_port()?, reserve_port()?];
        let port = |index: usize| anyhow::Ok(reservations[index].local_addr()?.port());
        Ok(Self {
            role,
            flags: Vec::new(),
            process: None,
            ports: Ports {
                query: Some(port(0)?).filter(|_| role != Role::Backend),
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
            Role::Standalone => "standalone",
            Role::Frontend => "fe",
            Role::Backend => "be",
        };
        let Ports { query, http, rpc } = self.ports;
        let mut arguments = vec![command.to_owned()];
        arguments.extend(query.map(|query| format!("--query-port={query}")));
        arguments.extend([format!("--http-port={http}"), format!("--rpc-port={rpc}")]);
        arguments.extend(self.flags.clone());
        arguments
    }

    pub fn running(&mut self) -> Result<&mut Process> {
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
        let latest = self.process.as_ref().map(Process::log);
        self.earlier_log.clone() + &latest.unwrap_or_default()
    }

    /// The log from the first panic that no test asked for, and that no earlier call has seen.
    pub fn new_panic(&mut self) -> Option<String> {
        let log = self.log();
        let reports = log.match_indices("panicked at").map(|(at, _)| &log[at..]);
        // The message is on the line after the place.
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

//! What a fault test shares with `freshet-shim`, the library that it preloads into a server.
//!
//! Each server has a *machine directory*. The test writes [`Orders`] there, and the shim keeps
//! there what has reached the [`Disk`]. The shim tells of each [`Event`] on standard error.

mod disk;
mod power;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub use disk::Disk;
pub use power::Loss;

/// The environment variable that names the machine directory.
pub const DIRECTORY_VARIABLE: &str = "FRESHET_MACHINE";
const ORDERS_FILE: &str = "orders";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// Rises with each change.
    pub number: u64,
    /// With no symbolic link in it.
    pub data_directory: PathBuf,
    /// Machines know each other by their servers' RPC ports.
    pub port: u16,
    /// Each link (from, to) that loses every packet.
    pub cut_links: Vec<(u16, u16)>,
    /// The only names that it can resolve.
    pub hosts: BTreeMap<String, Ipv4Addr>,
    /// Added to the wall clock.
    pub clock_error_ms: i64,
    pub is_disk_full: bool,
    /// The disk reports as free what the backend's segment files leave of this.
    pub segment_bytes_max: Option<u64>,
    /// Syncs hang, so whatever is acknowledged meanwhile did not wait for one.
    pub is_disk_stalled: bool,
    pub crash: Option<Crash>,
}

/// SIGKILL at a sync.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Crash {
    /// Within the data directory.
    pub directory: PathBuf,
    pub synced: Synced,
    pub moment: Moment,
    /// How many such syncs pass first.
    pub spared: u32,
}

/// What a sync is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Synced {
    /// Any file in a directory.
    File,
    /// The directory itself.
    Names,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    Before,
    After,
}

/// Each is told at most once for one set of orders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    ClockMisread,
    PacketLost,
    WriteRefused,
    SyncStalled,
    CrashPlanned,
    Crashed,
}

impl Orders {
    pub fn load(machine: &Path) -> io::Result<Self> {
        let bytes = fs::read(machine.join(ORDERS_FILE))?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    pub fn save(&self, machine: &Path) -> io::Result<()> {
        replace(&machine.join(ORDERS_FILE), &serde_json::to_vec(self)?)
    }

    /// The line that tells of an event under these orders.
    pub fn report(&self, event: Event) -> String {
        format!("machine: {event:?} under orders {}\n", self.number)
    }
}

/// Readers see the old bytes or the new, even if the writer is killed.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

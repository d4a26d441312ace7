//! The simulated machine of the fault tests. This crate holds what a test shares with
//! `freshet-shim`, the library that it preloads into a server, and uses no other crate of ours.
//!
//! Each server has a *machine directory*. The test writes [`MachineSettings`] there to inject
//! faults, and the shim keeps the [`SimulatedDisk`] there. The shim reports each [`FaultEvent`] on
//! standard error, so that the test can confirm that its fault fired.

mod disk;
mod power;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub use disk::SimulatedDisk;
pub use power::PowerLossMode;

/// The environment variable that names the machine directory.
pub const DIRECTORY_VARIABLE: &str = "FRESHET_MACHINE";
const SETTINGS_FILE: &str = "settings";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineSettings {
    /// Increases with each change, so that the shim notices new settings.
    pub revision: u64,
    /// The server's data directory, as a canonical path.
    pub data_directory: PathBuf,
    /// The server's RPC port, which identifies the machine in `cut_links`.
    pub port: u16,
    /// The links that lose every packet, each as (sender, receiver).
    pub cut_links: Vec<(u16, u16)>,
    /// The only host names that the server can resolve.
    pub hosts: BTreeMap<String, Ipv4Addr>,
    /// An offset that is added to the wall clock.
    pub clock_error_ms: i64,
    pub is_disk_full: bool,
    /// A simulated disk size. The free space that the disk reports is this, less the size of the
    /// backend's segment files.
    pub segment_bytes_max: Option<u64>,
    /// Makes syncs hang. Anything that the server acknowledges meanwhile did not wait for a sync.
    pub is_disk_stalled: bool,
    pub crash: Option<CrashPoint>,
}

/// The sync at which the server is killed with SIGKILL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CrashPoint {
    /// The directory that is watched, relative to the data directory.
    pub directory: PathBuf,
    pub synced: SyncTarget,
    pub moment: CrashMoment,
    /// How many matching syncs succeed before the crash.
    pub syncs_to_skip: u32,
}

/// Which syncs of the watched directory count for a [`CrashPoint`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SyncTarget {
    /// A sync of any file in the directory.
    File,
    /// A sync of the directory itself, which makes its names durable.
    Directory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CrashMoment {
    Before,
    After,
}

/// An effect of the settings. The shim reports each at most once per revision of the settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultEvent {
    ClockMisread,
    PacketLost,
    WriteRefused,
    SyncStalled,
    CrashPlanned,
    Crashed,
}

impl MachineSettings {
    pub fn load(machine: &Path) -> io::Result<Self> {
        let bytes = fs::read(machine.join(SETTINGS_FILE))?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    pub fn save(&self, machine: &Path) -> io::Result<()> {
        replace(&machine.join(SETTINGS_FILE), &serde_json::to_vec(self)?)
    }

    /// The log line that reports `event` under this revision of the settings.
    pub fn report(&self, event: FaultEvent) -> String {
        format!("machine: {event:?} under settings {}\n", self.revision)
    }
}

/// Replaces a file atomically, even if the writer is killed.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

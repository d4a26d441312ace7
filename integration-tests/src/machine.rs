//! A test's handle on the simulated machine of one node. `freshet-shim` applies its settings.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use freshet_machine::{DIRECTORY_VARIABLE, MachineSettings, SimulatedDisk};

/// The shim's file, which Cargo puts beside the test program.
const SHIM: &str = "libfreshet_shim.so";

pub struct SimulatedMachine {
    data: PathBuf,
    directory: PathBuf,
}

impl SimulatedMachine {
    pub fn of(data: PathBuf) -> Self {
        let directory = data.with_added_extension("machine");
        Self { data, directory }
    }

    pub fn settings(&self) -> Result<MachineSettings> {
        Ok(MachineSettings::load(&self.directory)?)
    }

    /// Changes the settings. A running server picks them up within moments, and a stopped one at
    /// its next start.
    pub fn configure(&self, change: impl FnOnce(&mut MachineSettings)) -> Result<()> {
        let mut settings = self.settings()?;
        change(&mut settings);
        settings.revision += 1;
        Ok(settings.save(&self.directory)?)
    }

    /// Opens the simulated disk. Use it only while the server is down.
    pub fn disk(&self) -> Result<SimulatedDisk> {
        Ok(SimulatedDisk::open(&self.directory, &self.data)?)
    }

    /// Sets up a command to run on this machine, with the shim preloaded.
    pub fn host(&self, command: &mut Command, rpc_port: u16) -> Result<()> {
        if !self.data.exists() {
            fs::create_dir(&self.data)?;
            self.disk()?.sync_everything()?;
        }
        if self.settings().is_err() {
            let settings = MachineSettings {
                data_directory: self.data.canonicalize()?,
                port: rpc_port,
                ..MachineSettings::default()
            };
            settings.save(&self.directory)?;
        }
        let shim = env::current_exe()?.with_file_name(SHIM);
        ensure!(shim.exists(), "{} is missing", shim.display());
        command.env("LD_PRELOAD", shim);
        command.env(DIRECTORY_VARIABLE, &self.directory);
        Ok(())
    }
}

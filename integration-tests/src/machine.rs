//! The simulated machine under one node. `freshet-shim` carries out its orders.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use freshet_machine::{DIRECTORY_VARIABLE, Disk, Orders};

/// Cargo puts it beside the test program.
const SHIM: &str = "libfreshet_shim.so";

pub struct Machine {
    data: PathBuf,
    directory: PathBuf,
}

impl Machine {
    pub fn of(data: PathBuf) -> Self {
        let directory = data.with_added_extension("machine");
        Self { data, directory }
    }

    pub fn orders(&self) -> Result<Orders> {
        Ok(Orders::load(&self.directory)?)
    }

    /// A running server obeys within moments, and any other from its next start.
    pub fn order(&self, change: impl FnOnce(&mut Orders)) -> Result<()> {
        let mut orders = self.orders()?;
        change(&mut orders);
        orders.number += 1;
        Ok(orders.save(&self.directory)?)
    }

    /// For while the server is down.
    pub fn disk(&self) -> Result<Disk> {
        Ok(Disk::open(&self.directory, &self.data)?)
    }

    /// Makes a command run on this machine.
    pub fn host(&self, command: &mut Command, rpc_port: u16) -> Result<()> {
        if !self.data.exists() {
            fs::create_dir(&self.data)?;
            self.disk()?.sync_everything()?;
        }
        if self.orders().is_err() {
            let orders = Orders {
                data_directory: self.data.canonicalize()?,
                port: rpc_port,
                ..Orders::default()
            };
            orders.save(&self.directory)?;
        }
        let shim = env::current_exe()?.with_file_name(SHIM);
        ensure!(shim.exists(), "{} is missing", shim.display());
        command.env("LD_PRELOAD", shim);
        command.env(DIRECTORY_VARIABLE, &self.directory);
        Ok(())
    }
}

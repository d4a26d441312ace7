//! Where `freshet tail --consume` sends a batch, and at what point the batch is acknowledged.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::args::TailArgs;

pub enum BatchDelivery {
    /// To standard output, which is a file or a terminal.
    Direct,
    /// To a shell command, whose success acknowledges the batch.
    Exec(String),
    /// To standard output, once the batch has been acknowledged.
    AtMostOnce,
}

impl BatchDelivery {
    pub fn choose(tail: &TailArgs) -> Result<Self> {
        if let Some(command) = &tail.exec {
            return Ok(Self::Exec(command.clone()));
        }
        if tail.at_most_once {
            return Ok(Self::AtMostOnce);
        }
        let output = standard_output()?.metadata()?.file_type();
        ensure!(
            !output.is_fifo() && !output.is_socket(),
            "refusing to consume into a pipe, since changes are lost if its reader fails. Use \
             --exec COMMAND, which acknowledges a batch only once COMMAND has succeeded, redirect \
             to a file, or accept the loss with --at-most-once"
        );
        Ok(Self::Direct)
    }

    /// Returns the file to print the next batch to. A batch that is passed on later goes to a
    /// temporary file, so that its reader never sees a partial batch and it need not fit in memory.
    pub fn open_batch(&self) -> Result<File> {
        match self {
            Self::Direct => standard_output(),
            Self::Exec(_) | Self::AtMostOnce => {
                tempfile::tempfile().context("cannot make a temporary file for a batch")
            }
        }
    }

    /// Does what must succeed before the batch is acknowledged: syncs the output file, or runs the
    /// command.
    pub async fn before_commit(&self, batch: &mut File) -> Result<()> {
        match self {
            Self::Direct if batch.metadata()?.is_file() => Ok(batch.sync_data()?),
            Self::Exec(command) => run(command, batch).await,
            Self::Direct | Self::AtMostOnce => Ok(()),
        }
    }

    pub fn after_commit(&self, mut batch: File) -> Result<()> {
        if let Self::AtMostOnce = self {
            batch.rewind()?;
            io::copy(&mut batch, &mut standard_output()?)
                .context("a batch was acknowledged, and not all of it was printed")?;
        }
        Ok(())
    }
}

/// Returns standard output as a file, which unlike [`io::stdout`] is not buffered.
pub fn standard_output() -> Result<File> {
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

async fn run(command: &str, batch: &mut File) -> Result<()> {
    batch.rewind()?;
    let status = Command::new("/bin/sh")
        .args(["-c", command])
        .stdin(batch.try_clone()?)
        .kill_on_drop(true)
        .status()
        .await
        .context("cannot start the command of --exec")?;
    ensure!(
        status.success(),
        "the command of --exec failed ({status}), so its batch stays in the stream"
    );
    Ok(())
}

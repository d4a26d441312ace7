//! One run of the `freshet` program.
//!
//! A process is killed when its [`ChildProcess`] is dropped. It also exits when its standard input,
//! a pipe from the tests, is closed. So it does not outlive the tests even if they are killed.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::wait_until;

/// The environment variable that makes `freshet-under-test` exit at the end of its standard input.
pub const EXIT_WITH_STDIN: &str = "FRESHET_EXIT_WITH_STDIN";
pub const TOKEN_VARIABLE: &str = "FRESHET_CLUSTER_TOKEN";

pub struct ChildProcess {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// The ports that a server listens on.
#[derive(Clone, Copy, Debug)]
pub struct TestPorts {
    /// The MySQL port, which a backend does not have.
    pub query: Option<u16>,
    pub http: u16,
    pub rpc: u16,
}

#[derive(Debug)]
pub struct ProcessOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        for variable in [TOKEN_VARIABLE, "FRESHET_ROOT_PASSWORD"] {
            if command.get_envs().all(|(name, _)| name != variable) {
                command.env_remove(variable);
            }
        }
        let child = command
            .env(EXIT_WITH_STDIN, "1")
            .stdin(Stdio::piped())
            .stdout(stdout.reopen()?)
            .stderr(stderr.reopen()?)
            .spawn()
            .with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self {
            child,
            stdout,
            stderr,
        })
    }

    /// Waits for the server's "Freshet is ready" line, and returns the ports in it.
    pub fn wait_until_ready(&mut self) -> Result<TestPorts> {
        let mut ports = None;
        wait_until("the server is ready", || {
            if let Some(status) = self.child.try_wait()? {
                bail!("the server ended with {status}:\n{}", self.log());
            }
            ports = TestPorts::announced_in(&fs::read_to_string(&self.stdout)?);
            Ok(ports.is_some())
        })?;
        ports.context("no ports")
    }

    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    pub fn wait_for_exit(&mut self) -> Result<ProcessOutput> {
        // `Child::wait` would close standard input first, which ends the process early.
        wait_until("the process ends", || self.has_exited())?;
        Ok(ProcessOutput {
            status: self.child.wait()?,
            stdout: fs::read_to_string(&self.stdout)?,
            stderr: self.log(),
        })
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(&mut self) -> Result<ProcessOutput> {
        self.signal(Signal::TERM)?;
        self.wait_for_exit()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once a process has been reaped, its id may belong to another process.
        if let Some(status) = self.child.try_wait()? {
            bail!("the process had ended with {status}:\n{}", self.log());
        }
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends SIGKILL and waits. Does nothing to a process that has ended.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

impl TestPorts {
    fn announced_in(output: &str) -> Option<Self> {
        let line = output
            .split_inclusive('\n')
            .find(|line| line.starts_with("Freshet is ready") && line.ends_with('\n'))?;
        let port = |name: &str| {
            let mut digits = line
                .split_once(name)?
                .1
                .split(|c: char| !c.is_ascii_digit());
            digits.next()?.parse().ok()
        };
        Some(Self {
            query: port("query_port="),
            http: port("http_port=")?,
            rpc: port("rpc_port=")?,
        })
    }
}

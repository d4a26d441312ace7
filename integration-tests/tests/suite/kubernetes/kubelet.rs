//! Runs pods as local processes. Each start gets a new loopback address, which stands in for
//! `0.0.0.0`, and each pod has a directory that stands in for `/`. The shim resolves their names.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{ChildProcess, SimulatedMachine, get, wait_until};
use itertools::Itertools;
use tempfile::TempDir;

use super::manifests::{KubernetesManifests, Pod};
use crate::servers::PROGRAM;

pub struct Kubelet<'a> {
    manifests: &'a KubernetesManifests,
    last_address: Ipv4Addr,
    hosts: BTreeMap<String, Ipv4Addr>,
    running: BTreeMap<String, LocalContainer>,
    // This field is last, so that it is dropped after the processes that write to the directory.
    directory: TempDir,
}

struct LocalContainer {
    process: ChildProcess,
    machine: SimulatedMachine,
    address: Ipv4Addr,
}

impl<'a> Kubelet<'a> {
    pub fn new(manifests: &'a KubernetesManifests) -> Result<Self> {
        Ok(Self {
            manifests,
            // The ports are the manifests' own, so the addresses must differ from another run's.
            last_address: Ipv4Addr::new(127, rand::random_range(2..255), rand::random(), 0),
            hosts: BTreeMap::new(),
            running: BTreeMap::new(),
            directory: tempfile::Builder::new().prefix("freshet-").tempdir()?,
        })
    }

    /// Returns once the pod has passed its start-up and liveness probes.
    pub fn start(&mut self, pod: &Pod) -> Result<()> {
        let address = Ipv4Addr::from_bits(self.last_address.to_bits() + 1);
        self.last_address = address;
        let root = self.directory.path().join(&pod.name);
        let (mut command, machine) = (Command::new(PROGRAM), SimulatedMachine::of(root.clone()));
        machine.host(&mut command, pod.port("rpc")?)?;
        self.manifests.mount(pod, &root)?;
        let localize = |argument: String| {
            let argument = argument.replace("=0.0.0.0", &format!("={address}"));
            argument.replace("=/", &format!("={}/", root.display()))
        };
        command.args(pod.arguments()?.into_iter().map(localize));
        command.envs(pod.environment()?);

        self.hosts
            .extend(pod.host.clone().map(|host| (host, address)));
        self.publish(&machine)?;
        let container = LocalContainer {
            process: ChildProcess::spawn(&mut command)?,
            machine,
            address,
        };
        self.running.insert(pod.name.clone(), container);
        self.publish_everywhere()?;
        self.wait_for(pod, "startupProbe")?;
        self.wait_for(pod, "livenessProbe")
    }

    pub fn stop(&mut self, pod: &Pod) -> Result<()> {
        let mut container = self
            .running
            .remove(&pod.name)
            .context("it is not running")?;
        let exit = container.process.terminate()?;
        ensure!(
            exit.status.success() && !exit.stderr.contains("panicked at"),
            "{}: {exit:?}",
            pod.name
        );
        self.hosts
            .retain(|_, address| *address != container.address);
        self.publish_everywhere()
    }

    pub fn address(&self, pod: &Pod, port: u16) -> SocketAddr {
        (self.running[&pod.name].address, port).into()
    }

    pub fn passes(&self, pod: &Pod, probe: &str) -> Result<bool> {
        let (port, path) = pod.probe(probe)?;
        let reply = get(self.address(pod, port), path);
        Ok(reply.is_ok_and(|reply| reply.http_status == 200))
    }

    pub fn wait_for(&self, pod: &Pod, probe: &str) -> Result<()> {
        let what = format!("{} passes its {probe}", pod.name);
        wait_until(&what, || self.passes(pod, probe))
    }

    pub fn logs(&self) -> String {
        let mut logs = self.running.iter().map(|(name, container)| {
            let tail = container.process.log().lines().tail(10).join("\n");
            format!("--- log of {name} ---\n{tail}")
        });
        logs.join("\n")
    }

    fn publish_everywhere(&self) -> Result<()> {
        (self.running.values()).try_for_each(|container| self.publish(&container.machine))
    }

    fn publish(&self, machine: &SimulatedMachine) -> Result<()> {
        machine.configure(|settings| settings.hosts = self.hosts.clone())
    }
}

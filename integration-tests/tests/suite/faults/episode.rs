//! An episode injects one or more faults, and lasts until the cluster is healthy again.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use freshet_machine::{CrashMoment, FaultEvent, PowerLossMode};
use itertools::Itertools;
use rand::Rng;

use super::fault::{NodeFault, SyncStep, pick};
use super::scenario::{FaultScenario, FaultTarget, without};

/// How long disks stay stalled. A server that wrongly does not wait for its syncs has this long to
/// acknowledge a write.
const STALL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub enum Episode {
    /// One fault on one node. The clients must make progress while it lasts.
    One(FaultTarget, NodeFault),
    /// A backend's fault during a frontend's. The clients must still make progress.
    Two(FaultTarget, NodeFault, NodeFault),
    KillEveryNode,
    /// The disks of all frontends or all backends stall, and then every node loses power.
    Blackout(FaultTarget, PowerLossMode),
    /// One node crashes at a sync, and then every node loses power.
    BlackoutAt(SyncStep, CrashMoment, PowerLossMode),
    /// The frontends are all partitioned from each other.
    NoMajority,
    LeaderKilledDuringMove,
}

impl Episode {
    pub fn random(random: &mut impl Rng) -> Self {
        let frontend = pick(
            &[
                FaultTarget::Leader,
                FaultTarget::Leader,
                FaultTarget::Follower,
            ],
            random,
        );
        let faults = [false, true].map(|is_backend| NodeFault::random(is_backend, random));
        let loss = pick(&[PowerLossMode::Dropped, PowerLossMode::Torn], random);
        let moment = pick(&[CrashMoment::Before, CrashMoment::After], random);
        match random.random_range(0..20) {
            0..4 => Self::One(frontend, faults[0]),
            4..8 => Self::One(FaultTarget::Backend, faults[1]),
            8..14 => Self::Two(frontend, faults[0], faults[1]),
            14 => Self::KillEveryNode,
            15 => Self::Blackout(
                pick(&[FaultTarget::Leader, FaultTarget::Backend], random),
                loss,
            ),
            16..18 => Self::BlackoutAt(pick(&SyncStep::ALL, random), moment, loss),
            18 => Self::NoMajority,
            _ => Self::LeaderKilledDuringMove,
        }
    }
}

impl FaultScenario<'_> {
    /// Plays episodes while the clients work, and then runs the checkers.
    pub fn play_all(&self, mut episodes: impl Iterator<Item = (Episode, Duration)>) -> Result<()> {
        self.workload.during(|| {
            episodes.try_for_each(|(episode, hold)| {
                let played = self.play(episode, hold);
                played.with_context(|| format!("{episode:?}, held for {hold:?}"))
            })
        })
    }

    /// Plays one episode. A fault that has a duration is kept up for an extra `hold`.
    fn play(&self, episode: Episode, hold: Duration) -> Result<()> {
        let wait = || {
            thread::sleep(hold);
            Ok(())
        };
        let go_on = || self.workload.advance().and_then(|()| wait());
        let everyone = self.nodes();
        let restart_everyone = |loss| {
            self.stop(&everyone, loss)?;
            self.start(&everyone)
        };
        match episode {
            Episode::One(victim, fault) => self.inject(fault, self.pick(victim)?, &go_on)?,
            Episode::Two(victim, outer, inner) => {
                let meanwhile = || self.inject(inner, self.pick(FaultTarget::Backend)?, &go_on);
                self.inject(outer, self.pick(victim)?, &meanwhile)?;
            }
            Episode::KillEveryNode => {
                self.catch_clients_at_work();
                self.ensure_running()?;
                restart_everyone(None)?;
            }
            Episode::Blackout(victim, loss) => {
                self.stall_disks(victim)?;
                restart_everyone(Some(loss))?;
            }
            Episode::BlackoutAt(step, moment, loss) => {
                let victim = match step {
                    SyncStep::RaftLog => FaultTarget::Leader,
                    _ => FaultTarget::Backend,
                };
                self.crash(self.pick(victim)?, step, moment)?;
                restart_everyone(Some(loss))?;
            }
            Episode::NoMajority => {
                let pairs = self.cluster.frontends().into_iter().permutations(2);
                let links = pairs.map(|pair| (pair[0], pair[1])).collect_vec();
                self.catch_clients_at_work();
                self.partition(&links, &wait)?;
            }
            Episode::LeaderKilledDuringMove => self.kill_leader_during_move()?,
        }
        self.recover()
    }

    fn stall_disks(&self, victim: FaultTarget) -> Result<()> {
        let nodes = match victim {
            FaultTarget::Backend => self.backends(),
            _ => self.cluster.frontends(),
        };
        for node in &nodes {
            let machine = self.cluster.machine(*node);
            machine.configure(|settings| settings.is_disk_stalled = true)?;
        }
        self.wait_for_event(&nodes, FaultEvent::SyncStalled)?;
        self.workload.wake_clients();
        thread::sleep(STALL);
        self.ensure_running()
    }

    /// Kills the leader while replicas move from a decommissioned backend to a new one.
    fn kill_leader_during_move(&self) -> Result<()> {
        let (cluster, old) = (self.cluster, self.pick(FaultTarget::Backend)?);
        let leader = self.pick(FaultTarget::Leader)?;
        let new = cluster.add_backend()?;
        let address = cluster.address(old);
        self.query(&format!(r#"ALTER SYSTEM DECOMMISSION BACKEND "{address}""#))?;
        let states = pick(
            &[&["CLONE", "LEAVING"][..], &["LEAVING"]],
            &mut *self.random(),
        );
        self.workload.wait_until("a replica is moving", || {
            let cells = self.query("SHOW TABLETS FROM events")?.concat();
            Ok(cells.iter().any(|cell| states.contains(&cell.as_str())))
        })?;
        self.stop(&[leader], None)?;
        ensure!(!cluster.has_exited(old)?, "the move had already ended");
        self.workload.advance()?;
        self.start(&[leader])?;

        let exit = cluster.wait_for_exit(old)?;
        ensure!(exit.stderr.contains("was removed from the cluster"));
        let backends = [without(self.backends(), old), vec![new]].concat();
        self.fault_cluster.backends.replace(backends);
        Ok(())
    }
}

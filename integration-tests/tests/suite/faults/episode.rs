//! An episode is trouble from its start until the cluster is whole again.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use freshet_machine::{Event, Loss, Moment};
use itertools::Itertools;
use rand::Rng;

use super::fault::{Fault, Step, pick};
use super::scene::{Scene, Victim, but};

/// Time for a server that does not wait for its syncs to acknowledge something.
const STALL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub enum Episode {
    /// The clients must get on while it lasts.
    One(Victim, Fault),
    /// A backend's fault within a frontend's. The clients must get on then too.
    Two(Victim, Fault, Fault),
    KillEveryNode,
    /// The disks of the victim's kind stall, and then every node loses power.
    Blackout(Victim, Loss),
    /// One node crashes at a step, and every node loses power.
    BlackoutAt(Step, Moment, Loss),
    /// No frontend reaches another.
    NoMajority,
    LeaderKilledDuringMove,
}

impl Episode {
    pub fn random(random: &mut impl Rng) -> Self {
        let frontend = pick(&[Victim::Leader, Victim::Leader, Victim::Follower], random);
        let faults = [false, true].map(|is_backend| Fault::random(is_backend, random));
        let loss = pick(&[Loss::Dropped, Loss::Torn], random);
        let moment = pick(&[Moment::Before, Moment::After], random);
        match random.random_range(0..20) {
            0..4 => Self::One(frontend, faults[0]),
            4..8 => Self::One(Victim::Backend, faults[1]),
            8..14 => Self::Two(frontend, faults[0], faults[1]),
            14 => Self::KillEveryNode,
            15 => Self::Blackout(pick(&[Victim::Leader, Victim::Backend], random), loss),
            16..18 => Self::BlackoutAt(pick(&Step::ALL, random), moment, loss),
            18 => Self::NoMajority,
            _ => Self::LeaderKilledDuringMove,
        }
    }
}

impl Scene<'_> {
    /// Plays episodes while the clients work, and then runs the checkers.
    pub fn play_all(&self, mut episodes: impl Iterator<Item = (Episode, Duration)>) -> Result<()> {
        self.workload.during(|| {
            episodes.try_for_each(|(episode, hold)| {
                let played = self.play(episode, hold);
                played.with_context(|| format!("{episode:?}, held for {hold:?}"))
            })
        })
    }

    /// A fault that can last is kept up for `hold` more than it has to be.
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
            Episode::One(victim, fault) => self.inflict(fault, self.pick(victim)?, &go_on)?,
            Episode::Two(victim, outer, inner) => {
                let meanwhile = || self.inflict(inner, self.pick(Victim::Backend)?, &go_on);
                self.inflict(outer, self.pick(victim)?, &meanwhile)?;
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
                    Step::RaftLog => Victim::Leader,
                    _ => Victim::Backend,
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

    fn stall_disks(&self, victim: Victim) -> Result<()> {
        let nodes = match victim {
            Victim::Backend => self.backends(),
            _ => self.cluster.frontends(),
        };
        for node in &nodes {
            let machine = self.cluster.machine(*node);
            machine.order(|orders| orders.is_disk_stalled = true)?;
        }
        self.confirm(&nodes, Event::SyncStalled)?;
        self.workload.rouse();
        thread::sleep(STALL);
        self.ensure_running()
    }

    /// A new backend takes the place of an old one.
    fn kill_leader_during_move(&self) -> Result<()> {
        let (cluster, old) = (self.cluster, self.pick(Victim::Backend)?);
        let leader = self.pick(Victim::Leader)?;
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
        let backends = [but(self.backends(), old), vec![new]].concat();
        self.stage.backends.replace(backends);
        Ok(())
    }
}

//! Faults of every kind under a [workload](crate::workload), on machines that `freshet-shim`
//! simulates.
//!
//! A [`Fault`] strikes one node, and an [`Episode`] is one or two of them, or trouble for the whole
//! cluster. A *round* makes new tables, plays some episodes while the clients work, and runs the
//! checkers. The tests here play fixed episodes, and [`long_run`] plays random ones.
//!
//! | To add | Do |
//! |---|---|
//! | A fault | Give [`Fault`] a variant, carry it out in [`Scene::inflict`], and list it in [`Fault::random`] |
//! | A sync to crash at | Give [`Step`] a variant |
//! | An operation for all clients | Give [`Kind`](crate::workload::Kind) a variant, and judge it in a checker |
//! | A test with its own settings, tables or checks | Pass a function to [`simulated`]. Within [`with_scene`] it can set things up, [`Scene::play_all`] its episodes, and check. See [`power`]. |

mod chain;
mod episode;
mod fault;
mod greedy;
mod long_run;
mod power;
mod removals;
mod scene;
mod upkeep;

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use freshet_integration_tests::{Cluster, Topology};
use freshet_machine::Loss::{Dropped, Torn};
use freshet_machine::Moment::{After, Before};
use itertools::iproduct;
use libtest_mimic::Trial;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::servers::{PROGRAM, full_name, setting, trial};
use crate::workload::{Errors, SOURCE_ROWS, Tally, Workload};
use episode::Episode::{self, One};
use fault::{Cut, Fault, Step};
use scene::Victim::{Backend, Follower, Leader};
use scene::{Scene, Stage};

const DAY_MS: i64 = 86_400_000;

/// No checkpoint, compaction or retention but those that a test asks for.
const BY_ORDER_ONLY: &str = "checkpoint_interval_ms = 3600000\ncompaction_interval_ms = 3600000";

const FRONTEND_EPISODES: &[Episode] = &[
    One(Leader, Fault::Kill),
    One(Follower, Fault::Crash(Step::RaftLog, After, None)),
    One(Leader, Fault::Freeze),
    One(Leader, Fault::WrongClock { error_ms: DAY_MS }),
    One(Leader, Fault::Partition(Cut::Deaf)),
    One(Follower, Fault::FullDisk),
];

const BACKEND_EPISODES: &[Episode] = &[
    One(Backend, Fault::TerminateInStagedQuery),
    One(Backend, Fault::FullDisk),
    One(Backend, Fault::FlippedBytes),
    One(Backend, Fault::Wipe),
    One(Backend, Fault::Partition(Cut::Mute)),
];

const CLUSTER_EPISODES: &[Episode] = &[
    Episode::Two(Leader, Fault::Partition(Cut::Isolated), Fault::Kill),
    Episode::Two(Follower, Fault::Freeze, Fault::Freeze),
    Episode::KillEveryNode,
    Episode::LeaderKilledDuringMove,
    Episode::Blackout(Leader, Dropped),
    Episode::Blackout(Backend, Torn),
];

const CHAIN_EPISODES: &[Episode] = &[
    One(Leader, Fault::Kill),
    One(Backend, Fault::Wipe),
    Episode::Two(
        Leader,
        Fault::Crash(Step::RaftLog, After, None),
        Fault::Kill,
    ),
];

pub fn trials() -> Vec<Trial> {
    let scripted = |name, topology, episodes: Vec<Episode>| {
        simulated(name, topology, "", move |stage| {
            with_scene(stage, |scene| scene.play_all(without_holds(&episodes)))
        })
    };
    let steps = iproduct!(Step::ALL, [(Before, Torn), (After, Dropped)]);
    let steps = steps.map(|(step, (moment, loss))| Episode::BlackoutAt(step, moment, loss));
    let steps = steps.chain([Episode::KillEveryNode; 2]).collect();
    let replicated = Topology::Replicated;
    let mut trials = vec![
        simulated("whole_cluster", replicated, "", |stage| {
            with_scene(stage, |scene| {
                scene.with_removals(|| scene.play_all(without_holds(CLUSTER_EPISODES)))
            })
        }),
        scripted("frontends", replicated, FRONTEND_EPISODES.into()),
        scripted("backends", replicated, BACKEND_EPISODES.into()),
        scripted("each_step_of_a_commit", Topology::Standalone, steps),
        simulated("a_chain_of_jobs", replicated, "", |stage| {
            round(stage, without_holds(CHAIN_EPISODES)).map(drop)
        }),
        power::trial(),
        upkeep::trial(),
    ];
    trials.extend(greedy::trials());
    trials.extend(long_run::trial());
    trials
}

/// A test with a cluster of its own, on simulated machines. If it fails, the nodes' logs are kept.
fn simulated(
    name: &str,
    topology: Topology,
    settings: &'static str,
    test: impl FnOnce(&Stage) -> Result<()> + Send + 'static,
) -> Trial {
    let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    trial(&full_name("faults", topology, name), move || {
        let seed = setting("FRESHET_SEED", 1)?;
        let program = env::var_os("FRESHET_PROGRAM").unwrap_or(PROGRAM.into());
        let cluster = Cluster::simulate(Path::new(&program), topology, &configuration(settings))?;
        let stage = Stage::new(&cluster, StdRng::seed_from_u64(seed));
        let outcome = cluster.observe(|_| test(&stage));
        let outcome = cluster.check_no_panic().and(outcome);
        if outcome.is_err() {
            fs::create_dir_all(&logs)?;
            for node in 0..cluster.node_count() {
                fs::write(logs.join(format!("node-{node}.log")), cluster.log(node))?;
            }
        }
        outcome.with_context(|| format!("seed {seed}, logs in {}", logs.display()))
    })
}

/// Makes the workload's few rows take every path. `settings` come last, and so override the rest.
fn configuration(settings: &str) -> String {
    format!(
        "logged_write_bytes_max = 2048
        write_buffer_bytes = 16384
        memtable_bytes = 8192
        checkpoint_interval_ms = 500
        compaction_interval_ms = 700
        compress_after_seconds = 3
        distributed_rows_min = {SOURCE_ROWS}
        scrub_interval_seconds = 10
        {settings}"
    )
}

/// Gives a scene a database of its own.
fn with_scene<T>(stage: &Stage, play: impl FnOnce(&Scene) -> Result<T>) -> Result<T> {
    let database = stage.cluster.create_database()?;
    let (replicas, seed) = (
        stage.backends.borrow().len(),
        stage.random.borrow_mut().random(),
    );
    let workload = Workload::create(&database, replicas, Errors::Expected, seed)?;
    let played = play(&Scene {
        cluster: stage.cluster,
        stage,
        workload: &workload,
        struck: Default::default(),
    })?;
    let drop = format!("DROP DATABASE {} FORCE", database.name);
    database.connect()?.execute(&drop).map(|_| played)
}

/// A round with [a chain of jobs](chain) and [removals] beside the clients.
fn round(stage: &Stage, episodes: impl Iterator<Item = (Episode, Duration)>) -> Result<Tally> {
    with_scene(stage, |scene| {
        scene.start_chain()?;
        scene.with_removals(|| scene.play_all(episodes))?;
        scene.check_chain()?;
        Ok(scene.workload.tally())
    })
}

fn without_holds(episodes: &[Episode]) -> impl Iterator<Item = (Episode, Duration)> {
    episodes.iter().map(|episode| (*episode, Duration::ZERO))
}

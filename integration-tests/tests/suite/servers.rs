//! Gives tests their servers: shared ones for those that only need a database, private ones for the
//! rest.

use std::env::{self, VarError};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use freshet_integration_tests::{Cluster, Database, Topology};
use libtest_mimic::Trial;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_freshet-under-test");

pub const SEPARATE: Topology = Topology::Separate { backends: 2 };

/// Settings under which a handful of rows take the code paths that millions take by default.
pub const TINY_STORAGE: &str = "
logged_write_bytes_max = 2048
write_buffer_bytes = 4096
memtable_bytes = 2048
checkpoint_interval_ms = 200
compaction_interval_ms = 200
compress_after_seconds = 1
";

/// A setting under which even the smallest query runs on the backends.
pub const ALWAYS_IN_STAGES: &str = "distributed_rows_min = 1";

/// A test's name, and what it does in its new database.
pub type DatabaseTest = (&'static str, fn(&Database) -> Result<()>);

/// A cluster that many tests share. The first test that needs it starts it, and it stops when the
/// last handle is dropped.
#[derive(Clone)]
pub struct SharedCluster {
    pub topology: Topology,
    configuration: &'static str,
    cluster: Arc<OnceLock<Result<Cluster>>>,
}

impl SharedCluster {
    pub fn standalone() -> Self {
        Self::new(Topology::Standalone, "")
    }

    pub fn separate() -> Self {
        Self::new(SEPARATE, TINY_STORAGE)
    }

    pub fn replicated() -> Self {
        Self::new(Topology::Replicated, ALWAYS_IN_STAGES)
    }

    fn new(topology: Topology, configuration: &'static str) -> Self {
        Self {
            topology,
            configuration,
            cluster: Arc::default(),
        }
    }

    pub fn trial(
        &self,
        group: &str,
        name: &str,
        test: impl FnOnce(&Cluster) -> Result<()> + Send + 'static,
    ) -> Trial {
        let shared = self.clone();
        trial(&full_name(group, self.topology, name), move || {
            let start =
                || Cluster::start(Path::new(PROGRAM), shared.topology, shared.configuration);
            match shared.cluster.get_or_init(start) {
                Ok(cluster) => {
                    let outcome = cluster.with_logs(test);
                    let shared = "under this test or another that shares the cluster";
                    cluster.check_no_panic().context(shared).and(outcome)
                }
                Err(error) => Err(anyhow!("{error:#}")),
            }
        })
    }

    pub fn database_trials(&self, group: &str, tests: &[DatabaseTest]) -> Vec<Trial> {
        let trial = |&(name, test): &DatabaseTest| {
            self.trial(group, name, move |cluster| {
                test(&cluster.create_database()?)
            })
        };
        tests.iter().map(trial).collect()
    }
}

/// A test with servers of its own, which it may stop and start. None of them may panic.
pub fn private_trial(
    group: &str,
    name: &str,
    topology: Topology,
    configuration: &'static str,
    test: fn(&Cluster) -> Result<()>,
) -> Trial {
    trial(&full_name(group, topology, name), move || {
        let cluster = Cluster::start(Path::new(PROGRAM), topology, configuration)?;
        let outcome = cluster.with_logs(test);
        cluster.check_no_panic().and(outcome)
    })
}

pub fn trial(name: &str, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

pub fn setting(name: &str, default: u64) -> Result<u64> {
    match env::var(name) {
        Err(VarError::NotPresent) => Ok(default),
        text => text?
            .parse()
            .with_context(|| format!("{name} is not a number")),
    }
}

pub fn full_name(group: &str, topology: Topology, name: &str) -> String {
    match topology {
        Topology::Standalone => format!("{group}::standalone::{name}"),
        Topology::Separate { .. } => format!("{group}::cluster::{name}"),
        Topology::Replicated => format!("{group}::replicated::{name}"),
    }
}

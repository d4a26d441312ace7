//! Runs the cluster that the Kubernetes manifests describe, with their own arguments, settings and
//! probes, and restarts its pods one by one.

mod kubelet;
mod manifests;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use freshet_integration_tests::{Client, SqlError, wait_until};
use itertools::Itertools;
use libtest_mimic::Trial;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;

use crate::servers::trial;
use kubelet::Kubelet;
use manifests::{KubernetesManifests, Pod};

const QUICK_START: &str = include_str!("../../../../deploy/demo.sql");
/// The test's kubelet uses a Secret's name as its value.
const ROOT_PASSWORD: &str = "freshet-root-password";
const WRITERS: usize = 2;
const WRITES_BETWEEN_STEPS: i64 = 3;
const WRITER_PAUSE: Duration = Duration::from_millis(100);

pub fn trials() -> Vec<Trial> {
    vec![trial("kubernetes::pods_restart_one_by_one", || {
        let manifests = KubernetesManifests::read()?;
        let mut kubelet = Kubelet::new(&manifests)?;
        let outcome = pods_restart_one_by_one(&manifests, &mut kubelet);
        outcome.map_err(|error| anyhow!("{error:#}\n{}", kubelet.logs()))
    })]
}

fn pods_restart_one_by_one(manifests: &KubernetesManifests, kubelet: &mut Kubelet) -> Result<()> {
    let (frontends, backends) = (manifests.pods("freshet-fe")?, manifests.pods("freshet-be")?);
    let pods = frontends.iter().chain(&backends).rev().collect_vec();
    // The backends start first, and the frontend that founds the cluster last.
    for pod in &pods {
        kubelet.start(pod)?;
        let is_early = pod.name != frontends[0].name;
        ensure!(!(is_early && kubelet.passes(pod, "readinessProbe")?));
    }
    for pod in &pods {
        kubelet.wait_for(pod, "readinessProbe")?;
    }
    let port = manifests.service_port("freshet", "mysql")?;
    let endpoints = |kubelet: &Kubelet, leaving: Option<&Pod>| {
        let ready = frontends.iter();
        let ready = ready.filter(|pod| leaving.is_none_or(|leaving| leaving.name != pod.name));
        ready.map(|pod| kubelet.address(pod, port)).collect_vec()
    };
    let clients = ServiceClients::default();
    *clients.endpoints.lock() = endpoints(kubelet, None);
    let mut client = clients.connect(None)?;
    play_quick_start(&mut client)?;
    for sql in [
        r#"CREATE TABLE written (k BIGINT) DUPLICATE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 2
           PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW")"#,
        "CREATE TABLE copied (k BIGINT) DUPLICATE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 1",
        r#"CREATE STREAM news ON TABLE written PROPERTIES ("type" = "append_only")"#,
        "CREATE JOB copier ON STREAM news DO INSERT INTO copied SELECT k FROM news",
    ] {
        client.execute(sql)?;
    }

    clients.during(|| {
        for pod in &pods {
            *clients.endpoints.lock() = endpoints(kubelet, Some(pod));
            kubelet.stop(pod)?;
            clients.advance()?;
            kubelet.start(pod)?;
            kubelet.wait_for(pod, "readinessProbe")?;
            *clients.endpoints.lock() = endpoints(kubelet, None);
            clients.advance()?;
        }
        Ok(())
    })?;

    let mut client = clients.connect(Some("quick_start"))?;
    wait_until("the job has caught up", || {
        Ok(client.number("SELECT COUNT(*) FROM news")? == 0)
    })?;
    let each_once = format!("{0} | {0}", clients.keys.into_inner());
    for table in ["written", "copied"] {
        let counts = format!("SELECT COUNT(*), COUNT(DISTINCT k) FROM {table}");
        client.expect_rows(&counts, &[&each_once])?;
        client.execute(&format!("ADMIN CHECK TABLE {table}"))?;
    }
    for nodes in ["SHOW FRONTENDS", "SHOW BACKENDS"] {
        let rows = client.query(nodes)?;
        ensure!(rows.len() == 3, "{nodes}: {rows:?}");
    }
    Ok(())
}

fn play_quick_start(client: &mut Client) -> Result<()> {
    let statements = QUICK_START.split_terminator(";\n");
    let answers: Vec<_> = statements.map(|sql| client.query(sql)).try_collect()?;
    let results = answers.iter().filter(|rows| !rows.is_empty()).collect_vec();
    let [.., delivered, _, revenue] = results[..] else {
        bail!("too few queries gave rows");
    };
    ensure!(revenue.iter().any(|row| row[0] == "shipped"), "{revenue:?}");
    let delivered = delivered.iter();
    let delivered = delivered.map(|row| format!("{} {}", row[0], row[3]));
    let delivered = delivered.collect_vec().join(", ");
    ensure!(
        delivered
            == "1 UPDATE_BEFORE, 1 UPDATE_AFTER, 2 DELETE, 4 APPEND, 4 UPDATE_BEFORE, 4 UPDATE_AFTER",
        "{delivered}"
    );
    Ok(())
}

/// Clients of the Service. They may lose a connection, and must see no other failure.
#[derive(Default)]
struct ServiceClients {
    endpoints: Mutex<Vec<SocketAddr>>,
    keys: AtomicI64,
    has_ended: AtomicBool,
}

impl ServiceClients {
    fn connect(&self, database: Option<&str>) -> Result<Client> {
        let endpoint = self.endpoints.lock().choose(&mut rand::rng()).copied();
        let endpoint = endpoint.context("the Service has no endpoint")?;
        Client::log_in_at(endpoint, "root", ROOT_PASSWORD, database)
    }

    fn during(&self, restarts: impl FnOnce() -> Result<()>) -> Result<()> {
        let end = || self.has_ended.store(true, Relaxed);
        thread::scope(|scope| {
            let writers = (0..WRITERS).map(|_| scope.spawn(|| self.write().inspect_err(|_| end())));
            let writers = writers.collect_vec();
            let outcome = self.advance().and_then(|()| restarts());
            end();
            let mut writers = writers.into_iter();
            writers.try_for_each(|writer| writer.join().expect("a writer panicked"))?;
            outcome
        })
    }

    fn advance(&self) -> Result<()> {
        let target = self.keys.load(Relaxed) + WRITES_BETWEEN_STEPS;
        wait_until("writes go on", || {
            ensure!(!self.has_ended.load(Relaxed), "a writer failed");
            Ok(self.keys.load(Relaxed) >= target)
        })
    }

    /// Writes until the test ends. A write that got no answer is repeated without a label. That is
    /// safe only because a frontend that is told to stop answers every write that it has begun.
    fn write(&self) -> Result<()> {
        let mut client = self.connect(Some("quick_start"))?;
        while !self.has_ended.load(Relaxed) {
            let key = self.keys.fetch_add(1, Relaxed);
            let sql = format!("INSERT INTO written VALUES ({key})");
            wait_until(&sql, || match client.attempt(&sql) {
                Ok(_) => Ok(true),
                Err(SqlError::NoAnswer(_)) => {
                    // Connecting can fail, since the endpoint that is picked may be the next to
                    // stop.
                    if let Ok(new) = self.connect(Some("quick_start")) {
                        client = new;
                    }
                    Ok(false)
                }
                Err(error) => bail!("{sql}: {error}"),
            })?;
            thread::sleep(WRITER_PAUSE);
        }
        Ok(())
    }
}

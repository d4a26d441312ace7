//! Views over the workload's tables, and a client that checks that each read of one equals its
//! query in the same statement.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, SqlError, wait_until};

use super::scenario::FaultScenario;

const REST: Duration = Duration::from_millis(400);

/// Each view's name and query. All have the columns `a` and `b`.
const VIEWS: [(&str, &str); 3] = [
    (
        "balances",
        "SELECT k % 3 AS a, SUM(v) AS b FROM accounts GROUP BY 1",
    ),
    (
        "latest",
        "SELECT r.op % 5 AS a, e.op AS b FROM registers r LEFT JOIN events e ON e.k = r.op",
    ),
    ("largest", "SELECT a, MAX(b) AS b FROM latest GROUP BY a"),
];

impl FaultScenario<'_> {
    /// Runs `play` while the views are being read, and then checks their stored rows.
    pub fn with_views(&self, play: impl FnOnce() -> Result<()>) -> Result<()> {
        let (database, frontends) = (self.workload.database, self.cluster.frontends());
        let mut client = self.connect()?;
        for (name, query) in VIEWS {
            client.execute(&format!(
                "CREATE MATERIALIZED VIEW {name} DISTRIBUTED BY RANDOM BUCKETS 1 AS {query}"
            ))?;
        }
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let turns = frontends
                    .iter()
                    .cycle()
                    .zip(VIEWS.iter().chain(&VIEWS[..1]).cycle());
                for (frontend, view) in turns.take_while(|_| !is_over.load(Relaxed)) {
                    // A read may fail under a fault, but it may not be wrong.
                    if let Ok(mut client) = database.connect_to(*frontend)
                        && let Ok(checked) = check_read(&mut client, view)
                    {
                        checked?;
                    }
                    thread::sleep(REST);
                }
                Ok(())
            });
            let played = play();
            is_over.store(true, Relaxed);
            played.and(reader.join().expect("the reader does not panic"))
        })?;

        let mut client = self.connect()?;
        let behind = format!(
            r#"SELECT COUNT(*) FROM mv_infos("database" = "{}") WHERE NOT SyncWithBaseTables"#,
            database.name
        );
        wait_until("the views have caught up", || {
            Ok(client.number(&behind)? == 0)
        })?;
        for view in &VIEWS {
            check_read(&mut client, view)??;
            client.execute(&format!("ADMIN CHECK TABLE {}", view.0))?;
        }
        Ok(())
    }
}

/// The outer error is the statement's, and the inner one is a wrong answer.
fn check_read(client: &mut Client, (name, query): &(&str, &str)) -> Result<Result<()>, SqlError> {
    let differences = client.attempt(&format!(
        "SELECT a, b, SUM(weight) FROM (SELECT *, 1 AS weight FROM {name} UNION ALL SELECT *, -1 FROM ({query}) q) u
        GROUP BY a, b HAVING SUM(weight) <> 0"
    ))?;
    let check = || {
        ensure!(
            differences.rows.is_empty(),
            "view {name} is not its query: {:?}",
            differences.rows
        );
        Ok(())
    };
    Ok(check())
}

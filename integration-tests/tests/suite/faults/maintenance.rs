//! Power fails at each sync of a retention pass and a compaction. Nothing else is running, so the
//! sync at which the server dies is one of theirs.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, TextRows, Topology, wait_until};
use freshet_machine::CrashMoment::{After, Before};
use freshet_machine::FaultEvent;
use freshet_machine::PowerLossMode::{Dropped, Torn};
use itertools::iproduct;
use libtest_mimic::Trial;

use super::fault::SyncStep;
use super::scenario::{FaultCluster, FaultScenario};
use super::{NO_BACKGROUND_MAINTENANCE, simulated, with_scenario};
use crate::FULL_BINLOG;

const ROWS: &str = "SELECT k, v FROM brief ORDER BY k";
const PENDING: &str = "SELECT k, v, __DORIS_STREAM_CHANGE_TYPE_COL__ FROM unread ORDER BY 1, 3";
const EXPIRED: &str = r#"SELECT COALESCE(MAX(tso_to_time(__DORIS_BINLOG_TSO__)) < NOW(3) - INTERVAL 1 SECOND, 1)
    FROM binlog("table" = "brief")"#;

pub fn trial() -> Trial {
    let name = "each_step_of_retention_and_compaction";
    simulated(
        name,
        Topology::Standalone,
        NO_BACKGROUND_MAINTENANCE,
        each_step,
    )
}

fn each_step(fault_cluster: &FaultCluster) -> Result<()> {
    with_scenario(fault_cluster, |scenario| {
        let mut client = scenario.connect()?;
        client.execute(&format!(
            "CREATE TABLE brief (k INT, v INT) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 2 {FULL_BINLOG}"
        ))?;
        client.execute(r#"ALTER TABLE brief SET ("binlog.ttl_seconds" = "1")"#)?;
        client.execute("CREATE TABLE copy LIKE brief")?;
        client.execute("CREATE STREAM unread ON TABLE brief")?;
        let crashes = iproduct!(SyncStep::ALL, [(Before, Torn), (After, Dropped)]);
        for (round, (step, (moment, loss))) in crashes.enumerate() {
            let mut client = scenario.connect()?;
            // Of two expired commits, retention must purge the consumed one and keep the other.
            upsert(&mut client, 2 * round)?;
            consume(&mut client)?;
            upsert(&mut client, 2 * round + 1)?;
            wait_until("both have expired", || Ok(client.number(EXPIRED)? == 1))?;
            client.execute("FLUSH TABLES")?;
            let answers = (client.query(ROWS)?, client.query(PENDING)?);

            // The first Raft entry only reads the clock, so crash at the second, which purges.
            scenario.plan_crash(0, step, moment, u32::from(step == SyncStep::RaftLog))?;
            scenario.wait_for_event(&[0], FaultEvent::CrashPlanned)?;
            let compacted = client.attempt("ADMIN COMPACT TABLE brief");
            ensure!(compacted.is_err(), "it passed no sync of kind {step:?}");
            scenario.wait_for_event(&[0], FaultEvent::Crashed)?;
            scenario.stop(&[0], Some(loss))?;
            scenario.start(&[0])?;
            check(scenario, &answers).with_context(|| format!("{moment:?} {step:?}"))?;
        }
        let mut client = scenario.connect()?;
        consume(&mut client)?;
        ensure!(client.query(ROWS)? == client.query("SELECT k, v FROM copy ORDER BY k")?);
        client.execute("ADMIN COMPACT TABLE brief")?;
        client.expect_rows(r#"SELECT COUNT(*) FROM binlog("table" = "brief")"#, &["0"])
    })
}

fn check(scenario: &FaultScenario, (rows, pending): &(TextRows, TextRows)) -> Result<()> {
    let mut client = scenario.connect()?;
    ensure!(client.query(ROWS)? == *rows, "the rows have changed");
    ensure!(client.query(PENDING)? == *pending, "the stream has changed");
    client.execute("ADMIN CHECK TABLE brief").map(drop)
}

fn upsert(client: &mut Client, value: usize) -> Result<()> {
    let rows = format!(
        r#"SELECT number * {} % 500, {value} FROM numbers("number" = "200")"#,
        value + 1
    );
    client
        .execute(&format!("INSERT INTO brief {rows}"))
        .map(drop)
}

fn consume(client: &mut Client) -> Result<()> {
    let rows = "SELECT k, v FROM unread WHERE __DORIS_STREAM_CHANGE_TYPE_COL__ <> 'UPDATE_BEFORE'";
    client
        .execute(&format!("INSERT INTO copy {rows}"))
        .map(drop)
}

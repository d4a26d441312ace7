//! Power fails at each sync of a retention and a compaction. Nothing else is at work, so the sync
//! that the server dies at is theirs.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Rows, Topology, wait_until};
use freshet_machine::Event;
use freshet_machine::Loss::{Dropped, Torn};
use freshet_machine::Moment::{After, Before};
use itertools::iproduct;
use libtest_mimic::Trial;

use super::fault::Step;
use super::scene::{Scene, Stage};
use super::{BY_ORDER_ONLY, simulated, with_scene};
use crate::FULL_BINLOG;

const ROWS: &str = "SELECT k, v FROM brief ORDER BY k";
const PENDING: &str = "SELECT k, v, __DORIS_STREAM_CHANGE_TYPE_COL__ FROM unread ORDER BY 1, 3";
const EXPIRED: &str = r#"SELECT COALESCE(MAX(tso_to_time(__DORIS_BINLOG_TSO__)) < NOW(3) - INTERVAL 1 SECOND, 1)
    FROM binlog("table" = "brief")"#;

pub fn trial() -> Trial {
    let name = "each_step_of_retention_and_compaction";
    simulated(name, Topology::Standalone, BY_ORDER_ONLY, each_step)
}

fn each_step(stage: &Stage) -> Result<()> {
    with_scene(stage, |scene| {
        let mut client = scene.connect()?;
        client.execute(&format!(
            "CREATE TABLE brief (k INT, v INT) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 2 {FULL_BINLOG}"
        ))?;
        client.execute(r#"ALTER TABLE brief SET ("binlog.ttl_seconds" = "1")"#)?;
        client.execute("CREATE TABLE copy LIKE brief")?;
        client.execute("CREATE STREAM unread ON TABLE brief")?;
        let crashes = iproduct!(Step::ALL, [(Before, Torn), (After, Dropped)]);
        for (round, (step, (moment, loss))) in crashes.enumerate() {
            let mut client = scene.connect()?;
            // Of two expired commits, retention must take the first and spare the second.
            upsert(&mut client, 2 * round)?;
            consume(&mut client)?;
            upsert(&mut client, 2 * round + 1)?;
            wait_until("both have expired", || Ok(client.number(EXPIRED)? == 1))?;
            client.execute("FLUSH TABLES")?;
            let answers = (client.query(ROWS)?, client.query(PENDING)?);

            // The first entry of the Raft log only reads the clock, and the second cleans.
            scene.order_crash(0, step, moment, u32::from(step == Step::RaftLog))?;
            scene.confirm(&[0], Event::CrashPlanned)?;
            let compacted = client.attempt("ADMIN COMPACT TABLE brief");
            ensure!(compacted.is_err(), "it passed no sync of kind {step:?}");
            scene.confirm(&[0], Event::Crashed)?;
            scene.stop(&[0], Some(loss))?;
            scene.start(&[0])?;
            check(scene, &answers).with_context(|| format!("{moment:?} {step:?}"))?;
        }
        let mut client = scene.connect()?;
        consume(&mut client)?;
        ensure!(client.query(ROWS)? == client.query("SELECT k, v FROM copy ORDER BY k")?);
        client.execute("ADMIN COMPACT TABLE brief")?;
        client.expect_rows(r#"SELECT COUNT(*) FROM binlog("table" = "brief")"#, &["0"])
    })
}

fn check(scene: &Scene, (rows, pending): &(Rows, Rows)) -> Result<()> {
    let mut client = scene.connect()?;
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

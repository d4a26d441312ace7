//! Checks that a copy which is fed only by a table's default stream equals the table, whatever
//! happens to the table. This needs no reference model.
//!
//! Retention runs throughout with a TTL of one second, so only the streams keep their records.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use anyhow::{Context, Result};
use freshet_integration_tests::Cluster;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};

use super::consumer::{CopyConsumer, CopyTarget};
use super::reference::PARTS;
use super::sessions::{ModelSessions, SESSIONS};
use crate::servers::setting;

const DEFAULT_OPERATIONS: u64 = 200;
/// Each round has a new table, so that its streams have initial rows to deliver again.
const OPERATIONS_PER_ROUND: u64 = 100;

pub fn run(cluster: &Cluster, default_seed: u64) -> Result<()> {
    let seed = setting("FRESHET_SEED", default_seed)?;
    let operations = setting("FRESHET_MODEL_OPERATIONS", DEFAULT_OPERATIONS)?;
    let mut random = StdRng::seed_from_u64(seed);
    for round in 0..operations.div_ceil(OPERATIONS_PER_ROUND) {
        let mut history = CopyHistory {
            random: &mut random,
            sessions: ModelSessions::open(cluster.create_database()?)?,
            unique: round % 3 != 1,
            partitions: BTreeMap::from([(0, 0..2), (2, 2..PARTS)]),
            recycle_bin: Vec::new(),
            consumers: Vec::new(),
            open: [false; SESSIONS],
        };
        history.play().with_context(|| {
            let recent = history.sessions.recent_statements();
            format!(
                "the last statements were:\n{recent}\nFRESHET_SEED={seed} failed in round {round}"
            )
        })?;
    }
    Ok(())
}

/// What happens to one table, `t`, and its consumers.
struct CopyHistory<'a> {
    random: &'a mut StdRng,
    sessions: ModelSessions<'a>,
    unique: bool,
    /// The live partitions by their lowest value, which is also in their names.
    partitions: BTreeMap<i64, Range<i64>>,
    /// Dropped partitions, oldest first.
    recycle_bin: Vec<Range<i64>>,
    consumers: Vec<CopyConsumer>,
    /// Whether each session has read a batch and not yet committed it.
    open: [bool; SESSIONS],
}

impl CopyHistory<'_> {
    fn play(&mut self) -> Result<()> {
        self.set_up()?;
        type CopyOperation<H> = fn(&mut H) -> Result<()>;
        let operations: [(u32, CopyOperation<Self>); 10] = [
            (44, Self::insert),
            (14, Self::delete),
            (12, Self::overwrite),
            (6, Self::truncate),
            (26, Self::change_partitions),
            (3, Self::drop_and_recover),
            (90, Self::consume),
            (4, Self::compact),
            (3, Self::compare),
            (1, Self::restart),
        ];
        for _ in 0..OPERATIONS_PER_ROUND {
            let (_, operation) = operations.choose_weighted(self.random, |(weight, _)| *weight)?;
            operation(self)?;
        }
        self.compare()?;
        let sql = format!("DROP DATABASE {} FORCE", self.sessions.database.name);
        self.run(&sql)
    }

    fn set_up(&mut self) -> Result<()> {
        let (model, before_images) = match self.unique {
            true => ("UNIQUE", true),
            false => ("DUPLICATE", false),
        };
        let partitions = self.partitions.values().map(partition_sql).join(", ");
        self.run(&format!(
            r#"CREATE TABLE t (part INT NOT NULL, id INT, amount INT) {model} KEY(part, id)
               PARTITION BY RANGE (part) ({partitions}) DISTRIBUTED BY HASH(id) BUCKETS 2
               PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW", "binlog.ttl_seconds" = "1",
                           "binlog.need_historical_value" = "{before_images}", "replication_num" = "1")"#
        ))?;
        let initial_rows = self.random.random_bool(0.6);
        if initial_rows {
            self.insert()?;
        }
        let mut targets = vec![CopyTarget::Ledger];
        if self.unique {
            targets.extend([CopyTarget::Mirror, CopyTarget::Outside(BTreeMap::new())]);
        }
        for target in targets {
            let consumer = CopyConsumer::create(&mut self.sessions, target, initial_rows)?;
            self.consumers.push(consumer);
        }
        Ok(())
    }

    fn insert(&mut self) -> Result<()> {
        let rows = self.rows(self.parts());
        self.run(&format!("INSERT INTO t VALUES {rows}"))
    }

    fn delete(&mut self) -> Result<()> {
        let column = ["part", "id", "amount"].choose(self.random);
        let (column, value) = (column.expect("there are some"), self.small_value());
        self.run(&format!("DELETE FROM t WHERE {column} = {value}"))
    }

    fn overwrite(&mut self) -> Result<()> {
        let (clause, parts) = self.pick_partition();
        let rows = self.rows(parts);
        self.run(&format!("INSERT OVERWRITE TABLE t{clause} VALUES {rows}"))
    }

    fn truncate(&mut self) -> Result<()> {
        let (clause, _) = self.pick_partition();
        self.run(&format!("TRUNCATE TABLE t{clause}"))
    }

    /// Drops the partition that holds a random value. If there is none, recovers or adds one.
    fn change_partitions(&mut self) -> Result<()> {
        let (part, taken) = (self.random.random_range(0..PARTS), self.parts());
        if let Some(parts) = self.partitions.values().find(|it| it.contains(&part)) {
            if self.partitions.len() == 1 {
                return self.truncate();
            }
            let low = parts.start;
            self.recycle_bin.extend(self.partitions.remove(&low));
            return self.run(&format!("ALTER TABLE t DROP PARTITION p{low}"));
        }
        let is_free = |part: &i64| !taken.contains(part);
        let fits = |parts: &mut Range<i64>| parts.clone().all(|part| is_free(&part));
        let recovers = self.random.random_bool(0.4);
        let (sql, parts) = match self.recycle_bin.pop_if(|parts| recovers && fits(parts)) {
            Some(parts) => (format!("RECOVER PARTITION p{} FROM t", parts.start), parts),
            None => {
                let last = (part..PARTS).take_while(is_free).choose(self.random);
                let parts = part..last.expect("the first is free") + 1;
                (
                    format!("ALTER TABLE t ADD {}", partition_sql(&parts)),
                    parts,
                )
            }
        };
        self.partitions.insert(parts.start, parts);
        self.run(&sql)
    }

    fn drop_and_recover(&mut self) -> Result<()> {
        self.run("DROP TABLE t")?;
        self.run("RECOVER TABLE t")
    }

    fn compact(&mut self) -> Result<()> {
        self.run("ADMIN COMPACT TABLE t")
    }

    fn restart(&mut self) -> Result<()> {
        let nodes = self.sessions.database.cluster.node_count();
        self.open = [false; SESSIONS];
        self.sessions.restart(self.random.random_range(0..nodes))
    }

    /// Reads a batch on a random session, or ends the batch that the session has open. Sessions may
    /// race for a batch.
    fn consume(&mut self) -> Result<()> {
        let session = self.random.random_range(0..SESSIONS);
        self.sessions.current = session;
        if mem::take(&mut self.open[session]) {
            return self.end_batch();
        }
        let index = self.random.random_range(0..self.consumers.len());
        let (mut suffix, _) = self.pick_partition();
        if self.random.random_bool(0.4) {
            let max_rows = self.random.random_range(1..12);
            suffix = format!(r#"@next("max_rows" = "{max_rows}"){suffix}"#);
        }
        self.consumers[index].read_batch(&mut self.sessions, &suffix)?;
        if self.random.random_bool(0.5) {
            return self.end_batch();
        }
        self.open[session] = true;
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        match self.random.random_range(0..10) {
            0 => self.sessions.reconnect(),
            1..4 => self.sessions.execute("ROLLBACK").map(drop),
            _ => self
                .sessions
                .execute_unless("COMMIT", "error 1213")
                .map(drop),
        }
    }

    fn compare(&mut self) -> Result<()> {
        if mem::take(&mut self.open[self.sessions.current]) {
            self.end_batch()?;
        }
        let mut consumers = self.consumers.iter_mut();
        consumers.try_for_each(|consumer| consumer.catch_up_and_compare(&mut self.sessions))
    }

    /// Picks a PARTITION clause, which may be empty, and returns it with the values of `part` that
    /// it covers.
    fn pick_partition(&mut self) -> (String, Vec<i64>) {
        let parts = self.partitions.values().choose(self.random);
        match parts.filter(|_| self.random.random_bool(0.5)) {
            Some(parts) => (
                format!(" PARTITION (p{})", parts.start),
                parts.clone().collect(),
            ),
            None => (String::new(), self.parts()),
        }
    }

    fn parts(&self) -> Vec<i64> {
        self.partitions.values().cloned().flatten().collect()
    }

    fn rows(&mut self, parts: Vec<i64>) -> String {
        let count = self.random.random_range(1..=6);
        let row = |_| {
            let part = parts.choose(self.random).expect("there is a partition");
            format!("({part}, {}, {})", self.small_value(), self.small_value())
        };
        (0..count).map(row).join(", ")
    }

    /// Picks one of only a few values, so that a row is often rewritten with its old contents.
    fn small_value(&mut self) -> &'static str {
        ["NULL", "0", "1", "1"][self.random.random_range(0..4)]
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        self.sessions.observe(sql).map(drop)
    }
}

fn partition_sql(Range { start, end }: &Range<i64>) -> String {
    format!("PARTITION p{start} VALUES [('{start}'), ('{end}'))")
}

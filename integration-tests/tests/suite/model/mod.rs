//! Plays a random history on a real server and on [`reference`], and compares what they answer.
//!
//! Three connections take turns on one thread, so a seed fixes the whole history. Where the documentation
//! leaves a transaction's outcome open, it is rolled back. Tables are replaced as they age, so a long run
//! keeps its pace.
//!
//! ```sh
//! FRESHET_SEED=7 FRESHET_MODEL_OPERATIONS=100000 cargo test --release -p freshet-integration-tests -- model::
//! ```

mod batches;
mod checks;
mod definitions;
mod predicate;
mod reference;
mod sessions;
mod sources;
mod upkeep;
mod writes;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result};
use freshet_integration_tests::{Cluster, Topology};
use libtest_mimic::Trial;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};

use crate::servers::{SEPARATE, TINY_STORAGE, private_trial, setting};
use reference::{Commit, Fate, Id, Reference, Table, Transaction};
use sessions::{SESSIONS, Sessions};

const DEFAULT_OPERATIONS: u64 = 1000;
const REPORT_EVERY: u64 = 10_000;
const TABLES: usize = 3;

pub fn trials() -> Vec<Trial> {
    vec![
        private_trial(
            "model",
            "random_history",
            Topology::Standalone,
            "",
            |cluster| run(cluster, 1),
        ),
        private_trial(
            "model",
            "random_history",
            SEPARATE,
            TINY_STORAGE,
            |cluster| run(cluster, 2),
        ),
    ]
}

fn run(cluster: &Cluster, default_seed: u64) -> Result<()> {
    let seed = setting("FRESHET_SEED", default_seed)?;
    let operations = setting("FRESHET_MODEL_OPERATIONS", DEFAULT_OPERATIONS)?;
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        reference: Reference::default(),
        sessions: Sessions::open(cluster.create_database()?)?,
        transactions: Default::default(),
        tsos: BTreeMap::new(),
        tally: BTreeMap::new(),
    };
    let started = Instant::now();
    for operation in 1..=operations {
        let mut result = world.step();
        if operation == operations {
            result = result.and_then(|()| world.audit_everything());
        }
        result.with_context(|| {
            let recent = world.sessions.recent_statements();
            format!("the last statements were:\n{recent}\nFRESHET_SEED={seed} failed at operation {operation}")
        })?;
        if operation % REPORT_EVERY == 0 {
            eprintln!(
                "{operation} operations in {:.0?}: {:?}",
                started.elapsed(),
                world.tally
            );
        }
    }
    Ok(())
}

/// The server and the reference, kept in step.
struct World<'a> {
    random: StdRng,
    reference: Reference,
    sessions: Sessions<'a>,
    /// The open transaction of each session.
    transactions: [Option<Transaction>; SESSIONS],
    /// The TSOs that the server has shown for the reference's commits.
    tsos: BTreeMap<Commit, i64>,
    /// How often the rarer things happened, for the report of a long run.
    tally: BTreeMap<&'static str, u64>,
}

impl World<'_> {
    /// One operation, on a random session.
    fn step(&mut self) -> Result<()> {
        self.sessions.current = self.random.random_range(0..SESSIONS);
        let fate = self.transaction().map(|open| open.fate(&self.reference));
        match fate {
            Some(Fate::Commits) if self.chance(0.85) => {}
            Some(fate) => return self.end_transaction(fate),
            None if self.reference.tables.len() < TABLES => return self.create_table(),
            None if self.chance(0.08) => return self.begin(),
            None if self.chance(0.12) => return self.change_definitions(),
            None if self.chance(0.03) => return self.seek_and_replay(),
            None if self.chance(0.025) => return self.compact(),
            None => {}
        }
        type Operation<H> = fn(&mut H) -> Result<()>;
        let operations: [(u32, Operation<Self>); 14] = [
            (60, Self::insert_values),
            (12, Self::load),
            (20, Self::update),
            (12, Self::delete),
            (36, Self::insert_select),
            (20, Self::write_by_join),
            (16, Self::check_table),
            (8, Self::check_binlog),
            (40, Self::check_stream),
            (8, Self::check_consumption),
            (20, Self::check_incr),
            (12, Self::check_past),
            (5, Self::flush),
            (1, Self::restart),
        ];
        let (_, operation) = operations.choose_weighted(&mut self.random, |(weight, _)| *weight)?;
        operation(self)
    }

    fn begin(&mut self) -> Result<()> {
        let sql = self.pick(&["BEGIN", "START TRANSACTION", "SET autocommit = 0"]);
        self.sessions.execute(sql)?;
        self.transactions[self.sessions.current] = Some(Transaction::default());
        Ok(())
    }

    fn end_transaction(&mut self, fate: Fate) -> Result<()> {
        let transaction = self.transactions[self.sessions.current].take();
        match fate {
            Fate::Commits if self.chance(0.8) => {
                self.sessions.execute("COMMIT")?;
                self.commit(transaction.expect("one is open"));
                self.count("transactions committed");
            }
            Fate::Fails(causes) => {
                self.sessions.expect_failure("COMMIT", &causes)?;
                self.count(
                    Some(causes[0])
                        .filter(|cause| !cause.is_empty())
                        .unwrap_or("other failed commits"),
                );
            }
            _ if self.chance(0.3) => return self.sessions.reconnect(),
            _ => _ = self.sessions.execute("ROLLBACK")?,
        }
        self.sessions.execute("SET autocommit = 1").map(drop)
    }

    fn commit(&mut self, transaction: Transaction) {
        // DELETE on a Duplicate Key table takes rows out of the past, and so perhaps out of a pinned batch.
        for (table, change) in &transaction.changes {
            if matches!(change, reference::Change::Delete(_))
                && !self.reference.tables[table].unique
            {
                for open in self.transactions.iter_mut().flatten() {
                    open.undefined |= open.pins_table(&self.reference, *table);
                }
            }
        }
        if transaction
            .pins
            .values()
            .any(|pin| !pin.consumed.is_empty())
        {
            self.count("consumes");
        }
        transaction.commit(&mut self.reference);
    }

    fn flush(&mut self) -> Result<()> {
        self.sessions.observe("FLUSH TABLES").map(drop)
    }

    fn restart(&mut self) -> Result<()> {
        let node = self
            .random
            .random_range(0..self.sessions.database.cluster.node_count());
        self.transactions = Default::default();
        self.count("restarts");
        self.sessions.restart(node)?;
        self.audit_everything()
    }

    fn transaction(&self) -> Option<&Transaction> {
        self.transactions[self.sessions.current].as_ref()
    }

    fn table(&self, id: Id) -> &Table {
        &self.reference.tables[&id]
    }

    fn pick_table(&mut self, fits: impl Fn(&Table) -> bool) -> Option<Id> {
        let tables = self
            .reference
            .tables
            .iter()
            .filter(|(_, table)| fits(table));
        tables.map(|(id, _)| *id).choose(&mut self.random)
    }

    /// Prefers a stream that a transaction has pinned, to provoke races and repeated reads.
    fn pick_stream(&mut self) -> Option<Id> {
        let pinned = self
            .transactions
            .iter()
            .flatten()
            .flat_map(|open| open.pins.keys());
        let pinned = pinned.filter(|id| self.reference.streams.contains_key(id));
        let pinned = pinned
            .copied()
            .choose(&mut self.random)
            .filter(|_| self.chance(0.6));
        pinned.or_else(|| {
            self.reference
                .streams
                .keys()
                .copied()
                .choose(&mut self.random)
        })
    }

    /// A PARTITION clause or none, and the partitions that it means.
    fn pick_partitions(&mut self, table: Id) -> (String, Vec<Id>) {
        let mut partitions: Vec<_> = self.reference.tables[&table].partitions.iter().collect();
        let mut clause = String::new();
        if self.random.random_bool(0.25) {
            let count = self.random.random_range(1..=2);
            partitions = partitions
                .into_iter()
                .choose_multiple(&mut self.random, count);
            let names: Vec<_> = partitions
                .iter()
                .map(|partition| &*partition.name)
                .collect();
            clause = format!(" PARTITION ({})", names.join(", "));
        }
        (
            clause,
            partitions.iter().map(|partition| partition.id).collect(),
        )
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("there is a choice")
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }
}

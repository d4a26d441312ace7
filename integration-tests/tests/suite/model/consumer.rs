//! Ways to keep a copy of the table `t (part, id, amount)` from a default stream on it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use freshet_integration_tests::Rows;

use super::rows::compare_rows;
use super::sessions::Sessions;

const KIND: &str = "__DORIS_STREAM_CHANGE_TYPE_COL__";

pub struct Consumer {
    stream: String,
    target: Target,
}

pub enum Target {
    /// A Unique Key table that takes each change by its key.
    Mirror,
    /// A table with +1 for each row that comes and -1 for each that goes. It shows any change that is
    /// lost or repeated, and suits a Duplicate Key table.
    Ledger,
    /// Amounts by key, outside the database. It keeps what it was sent, whether or not COMMIT follows.
    Outside(BTreeMap<[String; 2], String>),
}

impl Consumer {
    pub fn create(sessions: &mut Sessions, target: Target, initial_rows: bool) -> Result<Self> {
        let (name, definition) = match target {
            Target::Mirror => ("mirror", Some(") UNIQUE KEY(part, id)")),
            Target::Ledger => ("ledger", Some(", sign INT)")),
            Target::Outside(_) => ("outside", None),
        };
        if let Some(definition) = definition {
            sessions.observe(&format!(
                r#"CREATE TABLE {name} (part INT, id INT, amount INT{definition}
                   DISTRIBUTED BY HASH(id) BUCKETS 1 PROPERTIES ("replication_num" = "1")"#
            ))?;
        }
        let stream = format!("to_{name}");
        sessions.observe(&format!(
            r#"CREATE STREAM {stream} ON TABLE t PROPERTIES ("show_initial_rows" = "{initial_rows}")"#
        ))?;
        Ok(Self { stream, target })
    }

    /// Applies a batch, in a transaction that it leaves open. `suffix` follows the stream's name.
    pub fn read_batch(&mut self, sessions: &mut Sessions, suffix: &str) -> Result<()> {
        let from = format!("{}{suffix}", self.stream);
        sessions.execute("BEGIN")?;
        let sql = match &mut self.target {
            Target::Mirror => format!(
                "INSERT INTO mirror (part, id, amount, __DORIS_DELETE_SIGN__)
                 SELECT *, {KIND} = 'DELETE' FROM {from} WHERE {KIND} <> 'UPDATE_BEFORE'"
            ),
            Target::Ledger => format!(
                "INSERT INTO ledger SELECT *, IF({KIND} IN ('APPEND', 'UPDATE_AFTER'), 1, -1) FROM {from}"
            ),
            Target::Outside(copy) => {
                let rows = sessions.query(&format!("SELECT *, {KIND} FROM {from} FOR UPDATE"))?;
                return apply_by_key(copy, rows);
            }
        };
        sessions.execute(&sql).map(drop)
    }

    /// Two batches are enough: one that may be repeated, and all that came after it. Each gets a second try,
    /// since retention may take a removed partition from under it.
    pub fn catch_up_and_compare(&mut self, sessions: &mut Sessions) -> Result<()> {
        for _ in 0..2 {
            self.read_batch(sessions, "")?;
            if !sessions.execute_unless("COMMIT", "dropped, truncated or overwritten")? {
                self.read_batch(sessions, "")?;
                sessions.execute("COMMIT")?;
            }
        }
        let mut original = "SELECT * FROM t";
        let copy = match &self.target {
            Target::Mirror => sessions.observe("SELECT * FROM mirror")?,
            Target::Ledger => {
                original = "SELECT part, id, amount, COUNT(*) FROM t GROUP BY 1, 2, 3";
                sessions.observe(
                    "SELECT part, id, amount, SUM(sign) FROM ledger GROUP BY 1, 2, 3 HAVING SUM(sign) <> 0",
                )?
            }
            Target::Outside(copy) => {
                let row = |(key, amount): (&[String; 2], &String)| {
                    key.iter().chain([amount]).cloned().collect()
                };
                copy.iter().map(row).collect()
            }
        };
        compare_rows(original, sessions.observe(original)?, copy)
            .with_context(|| format!("the copy that {} feeds differs", self.stream))
    }
}

/// In any order, since `min_delta` gives one outcome for each key.
fn apply_by_key(copy: &mut BTreeMap<[String; 2], String>, rows: Rows) -> Result<()> {
    for row in rows {
        let [part, id, amount, kind] = &row[..] else {
            bail!("expected four columns in {row:?}");
        };
        let key = [part.clone(), id.clone()];
        match &**kind {
            "UPDATE_BEFORE" => {}
            "DELETE" => _ = copy.remove(&key),
            _ => _ = copy.insert(key, amount.clone()),
        }
    }
    Ok(())
}

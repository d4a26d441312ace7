//! Ways to keep a copy of the table `t (part, id, amount)` from a default stream on it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use freshet_integration_tests::TextRows;

use super::rows::compare_rows;
use super::sessions::ModelSessions;

const KIND: &str = "__DORIS_STREAM_CHANGE_TYPE_COL__";

pub struct CopyConsumer {
    stream: String,
    target: CopyTarget,
}

pub enum CopyTarget {
    /// A Unique Key table to which each change is applied by key.
    Mirror,
    /// A table with +1 for each row that is added and -1 for each that is removed. It shows any
    /// change that is lost or repeated, and also works for a Duplicate Key table.
    Ledger,
    /// Amounts by key, outside the database. They keep every batch that was read, committed or not.
    Outside(BTreeMap<[String; 2], String>),
}

impl CopyConsumer {
    pub fn create(
        sessions: &mut ModelSessions,
        target: CopyTarget,
        initial_rows: bool,
    ) -> Result<Self> {
        let (name, definition) = match target {
            CopyTarget::Mirror => ("mirror", Some(") UNIQUE KEY(part, id)")),
            CopyTarget::Ledger => ("ledger", Some(", sign INT)")),
            CopyTarget::Outside(_) => ("outside", None),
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
    pub fn read_batch(&mut self, sessions: &mut ModelSessions, suffix: &str) -> Result<()> {
        let from = format!("{}{suffix}", self.stream);
        sessions.execute("BEGIN")?;
        let sql = match &mut self.target {
            CopyTarget::Mirror => format!(
                "INSERT INTO mirror (part, id, amount, __DORIS_DELETE_SIGN__)
                 SELECT *, {KIND} = 'DELETE' FROM {from} WHERE {KIND} <> 'UPDATE_BEFORE'"
            ),
            CopyTarget::Ledger => format!(
                "INSERT INTO ledger SELECT *, IF({KIND} IN ('APPEND', 'UPDATE_AFTER'), 1, -1) FROM {from}"
            ),
            CopyTarget::Outside(copy) => {
                let rows = sessions.query(&format!("SELECT *, {KIND} FROM {from} FOR UPDATE"))?;
                return apply_by_key(copy, rows);
            }
        };
        sessions.execute(&sql).map(drop)
    }

    /// Consumes everything, and compares the copy with its table. Two batches are enough: one that
    /// may be a repeat, and one with all that follows. Each may need a second try, since retention
    /// can purge a removed partition while the batch is open.
    pub fn catch_up_and_compare(&mut self, sessions: &mut ModelSessions) -> Result<()> {
        for _ in 0..2 {
            self.read_batch(sessions, "")?;
            if !sessions.execute_unless("COMMIT", "dropped, truncated or overwritten")? {
                self.read_batch(sessions, "")?;
                sessions.execute("COMMIT")?;
            }
        }
        let mut original = "SELECT * FROM t";
        let copy = match &self.target {
            CopyTarget::Mirror => sessions.observe("SELECT * FROM mirror")?,
            CopyTarget::Ledger => {
                original = "SELECT part, id, amount, COUNT(*) FROM t GROUP BY 1, 2, 3";
                sessions.observe(
                    "SELECT part, id, amount, SUM(sign) FROM ledger GROUP BY 1, 2, 3 HAVING SUM(sign) <> 0",
                )?
            }
            CopyTarget::Outside(copy) => {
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

/// Applies changes by key. Their order does not matter, since `min_delta` gives one net change for
/// each key.
fn apply_by_key(copy: &mut BTreeMap<[String; 2], String>, rows: TextRows) -> Result<()> {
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

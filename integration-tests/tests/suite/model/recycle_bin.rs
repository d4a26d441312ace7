//! Drops tables, for good or into the recycle bin, and recovers them.

use anyhow::Result;

use super::ModelTest;
use super::reference::{ModelDroppedTable, ModelId, ModelPartitioning};

const DROPPED_TABLES_MAX: usize = 2;

impl ModelTest<'_> {
    pub fn drop_table_for_good(&mut self, id: ModelId) -> Result<()> {
        let dropped = self.drop_table(id, " FORCE")?;
        let sql = format!("RECOVER TABLE {}", dropped.table.name);
        self.sessions.expect_failure(&sql, &["has no table"])?;
        self.drop_streams_of(dropped)
    }

    /// Drops a table into the recycle bin. Its streams still exist, but cannot be read.
    pub fn drop_table_into_bin(&mut self, id: ModelId) -> Result<()> {
        if self.reference.recycle_bin.len() == DROPPED_TABLES_MAX {
            let oldest = self.reference.recycle_bin.remove(0);
            self.drop_streams_of(oldest)?;
        }
        let dropped = self.drop_table(id, "")?;
        for stream in dropped.streams.values() {
            let sql = format!("SELECT * FROM {}", stream.name);
            self.sessions.expect_failure(&sql, &["base table"])?;
        }
        self.reference.recycle_bin.push(dropped);
        Ok(())
    }

    /// Recovers the last dropped table. If the bin has none, drops `or_drop` into it instead.
    pub fn recover_table(&mut self, or_drop: ModelId) -> Result<()> {
        let Some(mut dropped) = self.reference.recycle_bin.pop() else {
            return self.drop_table_into_bin(or_drop);
        };
        let table = &mut dropped.table;
        let mut sql = format!("RECOVER TABLE {}", table.name);
        if self.chance(0.3) {
            table.name = format!("recovered{}", self.reference.new_id());
            sql += &format!(" AS {}", table.name);
            if table.layout == ModelPartitioning::Whole {
                table.partitions[0].name = table.name.clone();
            }
        }
        self.sessions.execute(&sql)?;
        self.reference.tables.insert(dropped.id, dropped.table);
        self.reference.streams.extend(dropped.streams);
        self.count("tables recovered");
        self.compare_in_full(dropped.id)
    }

    fn drop_table(&mut self, id: ModelId, force: &str) -> Result<ModelDroppedTable> {
        self.compare_in_full(id)?;
        let sql = format!("DROP TABLE {}{force}", self.table(id).name);
        self.sessions.execute(&sql)?;
        let streams = self.reference.streams_on(id).into_iter();
        let streams = streams.map(|id| (id, self.remove_stream(id))).collect();
        for open in self.transactions.iter_mut().flatten() {
            open.failure = open.failure.or(open.writes_to(id).then_some("dropped"));
        }
        let table = self.reference.tables.remove(&id).expect("the table exists");
        Ok(ModelDroppedTable { id, table, streams })
    }

    fn drop_streams_of(&mut self, dropped: ModelDroppedTable) -> Result<()> {
        for stream in dropped.streams.values() {
            let sql = format!("DROP STREAM {} FORCE", stream.name);
            self.sessions.execute(&sql)?;
        }
        Ok(())
    }
}

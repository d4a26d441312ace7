//! Random DDL. It runs only on a session with no transaction, but other sessions' may be open.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::World;
use super::reference::{
    AMOUNT, Binlog, Column, ID, Id, Layout, Mode, PART, Partition, REV, Stream, TAG, Table,
};

/// The partitions that a table can have.
pub const SLOTS: i64 = 3;
const STREAMS_MAX: usize = 5;
/// A table is replaced once its partitions have this many versions between them.
const VERSIONS_MAX: usize = 90;
const VALUE_TYPES: &[&str] = &[
    "INT",
    "BIGINT",
    "LARGEINT",
    "VARCHAR(8)",
    "STRING",
    "DECIMAL(12, 0)",
    "DOUBLE",
];

impl World<'_> {
    pub fn change_definitions(&mut self) -> Result<()> {
        let is_old = |table: &Table| {
            table
                .partitions
                .iter()
                .map(|p| p.versions.len())
                .sum::<usize>()
                > VERSIONS_MAX
        };
        if let Some(table) = self.pick_table(is_old) {
            return self.drop_table(table);
        }
        let table = self.pick_table(|_| true).expect("there are tables");
        if self.reference.streams.len() < STREAMS_MAX / 2 {
            return self.create_stream(table);
        }
        type Operation<H> = fn(&mut H, Id) -> Result<()>;
        let operations: [(u32, Operation<Self>); 8] = [
            (10, Self::create_stream),
            (4, Self::add_column),
            (3, Self::drop_column),
            (4, Self::add_partition),
            (1, Self::drop_partition),
            (2, Self::truncate),
            (2, Self::rename),
            (1, Self::drop_table),
        ];
        let (_, operation) = operations.choose_weighted(&mut self.random, |(weight, _)| *weight)?;
        operation(self, table)
    }

    pub fn create_table(&mut self) -> Result<()> {
        let id = self.reference.new_id();
        let name = format!("t{id}");
        let unique = self.chance(0.8);
        let sequence = unique && self.chance(0.35);
        let mut properties = Vec::new();
        let mut columns = vec![
            (column(PART, "part", true), "INT"),
            (
                column(ID, "id", false),
                self.pick(&["INT", "BIGINT", "LARGEINT", "VARCHAR(4)"]),
            ),
            (
                column(AMOUNT, "amount", !sequence && self.chance(0.3)),
                self.pick(&["INT", "BIGINT"]),
            ),
            (self.column_with_default(TAG, "tag"), self.pick(VALUE_TYPES)),
        ];
        if sequence && self.chance(0.5) {
            columns.push((column(REV, "rev", false), "INT"));
            properties.push(r#""function_column.sequence_col" = "rev""#.to_owned());
        } else if sequence {
            let mut hidden = column(REV, "__DORIS_SEQUENCE_COL__", false);
            hidden.hidden = true;
            columns.push((hidden, "BIGINT"));
            properties.push(r#""function_column.sequence_type" = "bigint""#.to_owned());
        }
        let binlog = self.chance(0.8).then(|| self.pick_binlog(unique));
        properties.extend(binlog.map(binlog_properties));
        properties.push(r#""replication_num" = "1""#.to_owned());

        let layout = self.pick(&[Layout::Whole, Layout::Range, Layout::List]);
        let mut partitions = Vec::new();
        let mut partitioning = String::new();
        if layout == Layout::Whole {
            partitions.push(Partition::new(self.reference.new_id(), name.clone(), None));
        } else {
            let slots = 0..self.random.random_range(2..=SLOTS);
            partitions.extend(slots.map(|slot| self.new_partition(slot)));
            let kind = if layout == Layout::Range {
                "RANGE"
            } else {
                "LIST"
            };
            let parts = partitions
                .iter()
                .map(|partition| partition_sql(layout, partition));
            partitioning = format!("PARTITION BY {kind} (part) ({})", parts.format(", "));
        }
        let declared = columns.iter().filter(|(column, _)| !column.hidden);
        let sql = format!(
            "CREATE TABLE {name} ({}) {} KEY(part, id) {partitioning}
             DISTRIBUTED BY HASH({}) BUCKETS {} PROPERTIES ({})",
            declared
                .map(|(column, sql_type)| column_sql(column, sql_type))
                .format(", "),
            if unique { "UNIQUE" } else { "DUPLICATE" },
            self.pick(&["id", "part, id"]),
            self.random.random_range(1..=3),
            properties.join(", "),
        );
        self.sessions.execute(&sql)?;
        let table = Table {
            name,
            unique,
            columns: columns.into_iter().map(|(column, _)| column).collect(),
            layout,
            partitions,
            binlog,
        };
        self.reference.tables.insert(id, table);
        Ok(())
    }

    fn drop_table(&mut self, id: Id) -> Result<()> {
        self.audit(id)?;
        self.unsettle_transactions(id);
        let streams = self
            .reference
            .streams
            .iter()
            .filter(|(_, stream)| stream.table == id);
        for stream in streams.map(|(id, _)| *id).collect_vec() {
            self.drop_stream(stream)?;
        }
        let table = self.reference.tables.remove(&id).expect("the table exists");
        self.sessions
            .execute(&format!("DROP TABLE {}", table.name))?;
        self.create_table()
    }

    /// On a table without row binlog, turns that on instead.
    fn create_stream(&mut self, table: Id) -> Result<()> {
        if self.table(table).binlog.is_none() {
            return self.turn_binlog_on(table);
        }
        if self.reference.streams.len() == STREAMS_MAX {
            let victim = self.reference.streams.keys().choose(&mut self.random);
            self.drop_stream(*victim.expect("there are streams"))?;
        }
        let id = self.reference.new_id();
        let mode = match self.table(table).remembers_the_past() {
            true => self.pick(&[
                Mode::AppendOnly,
                Mode::Detail,
                Mode::MinDelta,
                Mode::MinDelta,
            ]),
            false => Mode::AppendOnly,
        };
        let initial_rows = self.chance(0.4);
        self.sessions.execute(&format!(
            r#"CREATE STREAM s{id} ON TABLE {} PROPERTIES ("type" = "{}", "show_initial_rows" = "{initial_rows}")"#,
            self.table(table).name,
            mode.name()
        ))?;
        let stream = Stream::new(
            format!("s{id}"),
            table,
            self.table(table),
            mode,
            initial_rows,
        );
        self.reference.streams.insert(id, stream);
        Ok(())
    }

    fn drop_stream(&mut self, id: Id) -> Result<()> {
        for open in self.transactions.iter_mut().flatten() {
            open.undefined |= open.pins.contains_key(&id);
        }
        let stream = self
            .reference
            .streams
            .remove(&id)
            .expect("the stream exists");
        self.sessions
            .execute(&format!("DROP STREAM {}", stream.name))
            .map(drop)
    }

    fn turn_binlog_on(&mut self, table: Id) -> Result<()> {
        let mut binlog = self.pick_binlog(self.table(table).unique);
        binlog.turned_on_after = Some(self.reference.last_commit);
        self.alter(table, &format!("SET ({})", binlog_properties(binlog)))?;
        self.reference.table_mut(table).binlog = Some(binlog);
        // A window may not start in the ALTER's own millisecond, and windows start at later commits' times.
        thread::sleep(Duration::from_millis(3));
        Ok(())
    }

    /// There are few names, so those of dropped columns come back.
    fn add_column(&mut self, table: Id) -> Result<()> {
        let name = self.pick(&["extra1", "extra2"]);
        let columns = self.table(table).visible_columns().cloned().collect_vec();
        if columns.iter().any(|column| column.name == name) {
            return self.drop_column(table);
        }
        let id = self.reference.new_id();
        let column = self.column_with_default(id, name);
        let mut change = format!("ADD COLUMN {}", column_sql(&column, self.pick(VALUE_TYPES)));
        let place = self.random.random_range(2..=columns.len());
        if place < columns.len() {
            change += &format!(" AFTER {}", columns[place - 1].name);
        }
        self.alter(table, &change)?;
        self.reference
            .table_mut(table)
            .columns
            .insert(place, column);
        Ok(())
    }

    fn drop_column(&mut self, table: Id) -> Result<()> {
        let columns = &mut self.reference.table_mut(table).columns;
        let Some(index) = columns.iter().position(|column| column.id > REV) else {
            return self.add_column(table);
        };
        let column = columns.remove(index);
        self.alter(table, &format!("DROP COLUMN {}", column.name))
    }

    fn add_partition(&mut self, id: Id) -> Result<()> {
        let table = self.table(id);
        let Some(slot) = (0..SLOTS).find(|slot| table.partition_of(Some(2 * slot)).is_none())
        else {
            return self.create_stream(id);
        };
        let partition = self.new_partition(slot);
        self.alter(
            id,
            &format!("ADD {}", partition_sql(self.table(id).layout, &partition)),
        )?;
        self.reference.table_mut(id).partitions.push(partition);
        Ok(())
    }

    fn drop_partition(&mut self, table: Id) -> Result<()> {
        let count = self.table(table).partitions.len();
        if count == 1 {
            return self.truncate(table);
        }
        self.unsettle_transactions(table);
        let index = self.random.random_range(0..count);
        let partition = self.reference.table_mut(table).partitions.remove(index);
        self.alter(table, &format!("DROP PARTITION {}", partition.name))
    }

    fn truncate(&mut self, table: Id) -> Result<()> {
        let (clause, partitions) = self.pick_partitions(table);
        self.sessions.execute(&format!(
            "TRUNCATE TABLE {}{clause}",
            self.table(table).name
        ))?;
        self.empty_partitions(table, &partitions);
        Ok(())
    }

    pub fn empty_partitions(&mut self, table: Id, partitions: &[Id]) {
        self.unsettle_transactions(table);
        let all = self.table(table).partitions.iter();
        for index in all
            .positions(|partition| partitions.contains(&partition.id))
            .collect_vec()
        {
            self.reference.truncate(table, index);
        }
    }

    fn rename(&mut self, id: Id) -> Result<()> {
        let name = format!("renamed{}", self.reference.new_id());
        let whole = self.table(id).layout == Layout::Whole;
        if whole || self.chance(0.5) {
            self.alter(id, &format!("RENAME {name}"))?;
            self.reference.table_mut(id).name = name.clone();
            if !whole {
                return Ok(());
            }
        } else {
            self.alter(
                id,
                &format!(
                    "RENAME PARTITION {} {name}",
                    self.table(id).partitions[0].name
                ),
            )?;
        }
        self.reference.table_mut(id).partitions[0].name = name;
        Ok(())
    }

    pub fn alter(&mut self, table: Id, change: &str) -> Result<()> {
        self.sessions
            .execute(&format!("ALTER TABLE {} {change}", self.table(table).name))
            .map(drop)
    }

    /// Nothing is promised to a transaction whose partitions may go from under it.
    fn unsettle_transactions(&mut self, table: Id) {
        for open in self.transactions.iter_mut().flatten() {
            open.undefined |= open.involves(&self.reference, table);
        }
    }

    fn pick_binlog(&mut self, unique: bool) -> Binlog {
        Binlog {
            before_images: unique && self.chance(0.85),
            turned_on_after: None,
            cleaned_through: None,
        }
    }

    fn column_with_default(&mut self, id: Id, name: &str) -> Column {
        Column {
            default: self.pick(&[None, Some(1), Some(4)]),
            ..column(id, name, false)
        }
    }

    /// A slot's name is always the same, so that names are reused.
    fn new_partition(&mut self, slot: i64) -> Partition {
        Partition::new(self.reference.new_id(), format!("p{slot}"), Some(slot))
    }
}

fn column(id: Id, name: &str, required: bool) -> Column {
    Column {
        id,
        name: name.to_owned(),
        default: None,
        required,
        hidden: false,
    }
}

fn column_sql(column: &Column, sql_type: &str) -> String {
    let null = if column.required { " NOT NULL" } else { "" };
    let default = column.default.map(|value| format!(" DEFAULT '{value}'"));
    format!(
        "{} {sql_type}{null}{}",
        column.name,
        default.unwrap_or_default()
    )
}

fn partition_sql(layout: Layout, partition: &Partition) -> String {
    let (name, low) = (
        &partition.name,
        2 * partition.slot.expect("the table is partitioned"),
    );
    match layout {
        Layout::List => format!("PARTITION {name} VALUES IN ({low}, {})", low + 1),
        _ => format!("PARTITION {name} VALUES [('{low}'), ('{}'))", low + 2),
    }
}

fn binlog_properties(binlog: Binlog) -> String {
    format!(
        r#""binlog.enable" = "true", "binlog.format" = "ROW", "binlog.need_historical_value" = "{}""#,
        binlog.before_images
    )
}

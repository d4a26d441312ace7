//! A table's definition, and its rows.

use std::collections::BTreeMap;

use super::{Commit, Id, Partition};

/// Whatever a column's SQL type, it holds small whole numbers, which all types show alike.
pub type Value = Option<i64>;

/// The first key column. It picks the partition.
pub const PART: Id = 0;
/// Its values are those below this, from 0.
pub const PARTS: i64 = 6;
/// The second key column.
pub const ID: Id = 1;
pub const AMOUNT: Id = 2;
pub const TAG: Id = 3;
/// The sequence column, in the tables that have one.
pub const REV: Id = 4;

pub struct Table {
    pub name: String,
    pub unique: bool,
    /// The two key columns come first.
    pub columns: Vec<Column>,
    pub layout: Layout,
    /// Dropped ones too.
    pub partitions: Vec<Partition>,
    pub binlog: Option<Binlog>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Whole,
    Range,
    List,
}

#[derive(Clone, Copy)]
pub struct Binlog {
    pub before_images: bool,
    /// The last commit before it was turned on, if ALTER did that.
    pub turned_on_after: Option<Commit>,
    /// The last commit whose records retention has taken.
    pub cleaned_through: Option<Commit>,
}

#[derive(Clone)]
pub struct Column {
    pub id: Id,
    pub name: String,
    pub default: Value,
    pub required: bool,
    pub hidden: bool,
}

#[derive(Clone, Debug)]
pub struct Row {
    /// Tells this row from every other that was ever written, equal or not.
    pub stamp: Id,
    /// A column that is not here has its default, whether it was omitted or added later.
    pub cells: BTreeMap<Id, Value>,
}

pub type Key = (Value, Value);

impl Table {
    pub fn column(&self, id: Id) -> Option<&Column> {
        self.columns.iter().find(|column| column.id == id)
    }

    pub fn has_sequence(&self) -> bool {
        self.column(REV).is_some()
    }

    pub fn visible_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.hidden)
    }

    pub fn value(&self, row: &Row, column: Id) -> Value {
        self.column(column).expect("the column exists").of(row)
    }

    /// What `SELECT *` shows.
    pub fn values(&self, row: &Row) -> Vec<Value> {
        self.visible_columns()
            .map(|column| column.of(row))
            .collect()
    }

    pub fn live_partitions(&self) -> impl Iterator<Item = &Partition> {
        self.partitions.iter().filter(|it| it.is_live())
    }

    pub fn partition_of(&self, part: Value) -> Option<&Partition> {
        self.live_partitions().find(|it| it.holds(part))
    }

    pub fn partition_ids(&self) -> Vec<Id> {
        self.partitions.iter().map(|it| it.id).collect()
    }

    pub fn partition(&self, id: Id) -> &Partition {
        let partition = self.partitions.iter().find(|it| it.id == id);
        partition.expect("the partition exists")
    }

    pub fn partition_mut(&mut self, id: Id) -> &mut Partition {
        let partition = self.partitions.iter_mut().find(|it| it.id == id);
        partition.expect("the partition exists")
    }

    /// These partitions, and the dropped ones that overlap them, directly or through one another.
    /// Only those that are `eligible` are added.
    pub fn with_overlapping(&self, named: &[Id], eligible: impl Fn(&Partition) -> bool) -> Vec<Id> {
        let mut found = named.to_vec();
        while let Some(next) = self.partitions.iter().find(|it| {
            let is_new = !it.is_live() && eligible(it) && !found.contains(&it.id);
            is_new && found.iter().any(|id| self.partition(*id).overlaps(it))
        }) {
            found.push(next.id);
        }
        found
    }

    pub fn cleaned_through(&self) -> Option<Commit> {
        self.binlog?.cleaned_through
    }

    /// The commit that its earliest version stands for, if it has one.
    pub fn earliest(&self) -> Option<Commit> {
        self.cleaned_through().or(self.binlog?.turned_on_after)
    }

    /// The first commit whose records retention has left.
    pub fn first_kept(&self) -> Commit {
        self.cleaned_through().unwrap_or(0) + 1
    }

    /// Whether the values that a change replaced can be read.
    pub fn remembers_the_past(&self) -> bool {
        self.binlog
            .is_some_and(|binlog| binlog.before_images || !self.unique)
    }
}

impl Column {
    pub fn of(&self, row: &Row) -> Value {
        row.cells.get(&self.id).copied().unwrap_or(self.default)
    }
}

impl Row {
    pub fn key(&self) -> Key {
        (self.cells[&PART], self.cells[&ID])
    }
}

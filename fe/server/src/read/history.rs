//! Reads of a table's row binlog that consume nothing: `binlog()`, `@incr` and time travel.

use std::collections::BTreeSet;

use chrono::DateTime;
use freshet_api::backend::{ChangeMode, ScanColumn, Source};
use freshet_exec::Output;
use freshet_meta::Table;
use freshet_planner::Relation;
use freshet_syntax::{Name, Properties};
use freshet_types::schema::{ColumnType, KeyModel, Recording, TableSchema};
use freshet_types::value::parse;
use freshet_types::{Error, Result, Tso, Window, bail, error};

use super::changes::Changes;
use super::provider::Columns;
use super::resolver::Resolver;
use super::selection::Selection;
use crate::context::Context;
use crate::names::Names;

impl Resolver<'_, '_> {
    pub(super) fn binlog(&self, names: Names<'_>, parameters: &Properties) -> Result<Relation> {
        let (mut table, mut database, mut partitions, mut tablets) = (None, None, None, None);
        for (key, value) in parameters {
            let list = || value.split(',').map(str::trim);
            let tablet = |id: &str| {
                id.parse()
                    .map_err(|_| error!(Invalid, "Unknown tablet '{id}'"))
            };
            match key.to_ascii_lowercase().as_str() {
                "table" => table = Some(value.clone()),
                "db" => database = Some(value.clone()),
                "partition" => partitions = Some(list().map(str::to_owned).collect::<Vec<_>>()),
                "tablet" => tablets = Some(list().map(tablet).collect::<Result<Vec<u64>>>()?),
                _ => bail!(Invalid, "Unknown parameter '{key}' of binlog()"),
            }
        }
        let name = table.ok_or_else(|| error!(Invalid, "binlog() needs the parameter 'table'"))?;
        let name = Name { database, name };
        self.authorize(names, &name)?;
        let table = names.table(&name, None)?;
        let schema = table.schema();
        if schema.recording == Recording::Off {
            bail!(
                Invalid,
                "binlog<row> is not enabled for table={}",
                table.name
            );
        }
        let mut columns = Columns::visible(schema, has_old_values(schema));
        if schema.recording == Recording::RecordsAndBeforeImages {
            for column in schema.values().iter().filter(|column| !column.hidden) {
                let (name, output) = (&column.name, Output::Stored(ScanColumn::Before(column.id)));
                columns.add(
                    &format!("__BEFORE__{name}__"),
                    column.column_type,
                    output,
                    false,
                );
                columns.add(
                    &format!("__DORIS_CHANGELOG_BEFORE_{name}__"),
                    column.column_type,
                    output,
                    true,
                );
            }
        }
        add_record_columns(&mut columns, false);
        let selection = Selection::new(table, partitions.as_deref(), tablets.as_deref())?;
        self.changes(&selection, columns, Window::ALL, None)
    }

    pub(super) fn incr(
        &mut self,
        selection: &Selection,
        parameters: &Properties,
    ) -> Result<Relation> {
        let table = &selection.table;
        if table.schema().recording == Recording::Off {
            bail!(
                Invalid,
                "INCR query requires ROW binlog enabled on base table. '{}' has none",
                table.name
            );
        }
        let (mut start, mut end, mut mode) = (None, None, ChangeMode::MinDelta);
        for (key, value) in parameters {
            let unsupported = || {
                error!(
                    Invalid,
                    "Unsupported parameter in incr query: \"{key}\" = \"{value}\""
                )
            };
            match key.to_ascii_lowercase().as_str() {
                "starttimestamp" => start = Some(Tso::first_of(self.context.unix_ms(value)?)),
                "endtimestamp" => end = Some(Tso::first_of(self.context.unix_ms(value)?)),
                "incrementtype" => mode = ChangeMode::named(value).ok_or_else(unsupported)?,
                _ => return Err(unsupported()),
            }
        }
        if mode == ChangeMode::MinDelta {
            require_old_values(table, "MIN_DELTA")?;
        }
        if let Some(earliest) = table.earliest_version
            && start.map_or(table.is_cleaned, |start| start <= earliest)
        {
            return Err(self.context.before_earliest(table, earliest));
        }
        let window = Window {
            after: start.map_or(Tso::ZERO, Tso::previous),
            through: end.map_or(Tso::MAX, Tso::previous),
        };
        self.context.require_settled(window.through)?;
        let mut columns = Columns::visible(table.schema(), has_old_values(table.schema()));
        add_record_columns(&mut columns, true);
        self.changes(selection, columns, window, Some(mode))
    }

    /// Like the transaction's other writes, an overwrite is not in the binlog before its commit. So
    /// history is read from the snapshot.
    fn changes(
        &self,
        selection: &Selection,
        columns: Columns,
        mut window: Window,
        mode: Option<ChangeMode>,
    ) -> Result<Relation> {
        let (state, table) = (&self.context.snapshot.state, &selection.table);
        window.after = window.after.max(table.earliest_version.unwrap_or_default());
        let selection = selection.with_history(state, window.after)?;
        let windows: Vec<_> = selection
            .partitions
            .iter()
            .map(|it| (it.clone(), window))
            .collect();
        let changes = Changes {
            state,
            table,
            mode,
            sees_removed_rows: true,
            windows: &windows,
        };
        let pieces = changes.pieces();
        self.relation(state, &selection, columns, |position, _| {
            pieces[position].clone()
        })
    }

    pub(super) fn past(&mut self, selection: &Selection, version: Tso) -> Result<Relation> {
        let table = &selection.table;
        if table.schema().recording == Recording::Off {
            bail!(
                Invalid,
                "Time travel requires row binlog, which table '{}' does not have",
                table.name
            );
        }
        require_old_values(table, "Time travel")?;
        if let Some(earliest) = table
            .earliest_version
            .filter(|earliest| version < *earliest)
        {
            return Err(self.context.before_earliest(table, earliest));
        }
        self.context.require_settled(version)?;
        let state = &self.context.snapshot.state;
        let mut selection = selection.with_history(state, version)?;
        let later = state
            .retired_partitions(table.id)
            .filter(|it| it.at > version);
        let unborn: BTreeSet<_> = later.filter_map(|it| it.overwritten_by).collect();
        selection
            .partitions
            .retain(|partition| !unborn.contains(&partition.id));
        let columns = Columns::visible(table.schema(), true);
        self.relation(state, &selection, columns, |_, _| {
            vec![Source::RowsAt(version).into()]
        })
    }
}

impl Context<'_> {
    pub fn unix_ms(&self, text: &str) -> Result<i64> {
        let local = parse::datetime(text).ok_or_else(|| {
            error!(
                BadTime,
                "Invalid TIMESTAMP format: '{text}' is not yyyy-MM-dd HH:mm:ss[.SSS]"
            )
        })?;
        Ok(self.environment.time_zone.instant(local).timestamp_millis())
    }

    /// A read that ends in the past must give the same rows every time, so no commit may still be
    /// able to take a TSO at or below its end.
    pub fn require_settled(&mut self, end: Tso) -> Result<()> {
        let is_past = end.unix_ms() <= self.environment.now.timestamp_millis();
        if is_past && self.state.last_tso() < end {
            self.unsettled = Some(end);
            bail!(Unavailable, "TSO {end} is not settled yet");
        }
        Ok(())
    }

    pub fn before_earliest(&self, table: &Table, earliest: Tso) -> Error {
        let first_start =
            DateTime::from_timestamp_millis(earliest.unix_ms() + 1).unwrap_or_default();
        let time = self.environment.time_zone.local(first_start);
        error!(
            Invalid,
            "The statement reaches before the history of table '{}', whose earliest version is {earliest} ({})",
            table.name,
            time.format("%Y-%m-%d %H:%M:%S%.3f")
        )
    }
}

/// Whether the binlog knows every value that a key ever had.
pub fn has_old_values(schema: &TableSchema) -> bool {
    schema.model == KeyModel::Duplicate || schema.recording == Recording::RecordsAndBeforeImages
}

pub fn require_old_values(table: &Table, reader: &str) -> Result<()> {
    if !has_old_values(table.schema()) {
        bail!(
            Invalid,
            "{reader} requires base table to enable binlog.need_historical_value=true, and '{}' does not",
            table.name
        );
    }
    Ok(())
}

fn add_record_columns(columns: &mut Columns, hidden: bool) {
    for (spelling, hidden) in [("BINLOG", hidden), ("CHANGELOG", true)] {
        for (name, column_type, column) in [
            ("OP", ColumnType::TinyInt, ScanColumn::Op),
            ("TSO", ColumnType::BigInt, ScanColumn::Tso),
            ("LSN", ColumnType::BigInt, ScanColumn::Lsn),
        ] {
            columns.add(
                &format!("__DORIS_{spelling}_{name}__"),
                column_type,
                Output::Stored(column),
                hidden,
            );
        }
    }
}

//! Turns the columns that a statement supplies into whole rows of its table. It converts values to
//! their columns' types, fills in defaults and checks NOT NULL.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int8Array};
use arrow::compute::nullif;
use chrono::NaiveDateTime;
use freshet_api::backend::{RowAction, WriteKind};
use freshet_types::schema::{
    Column, ColumnDefault, ColumnType, DELETE_SIGN, KeyModel, column_position, default_text,
    missing_default_error,
};
use freshet_types::value::{self, ConversionError};
use freshet_types::{ColumnId, Error, Result, bail, error};
use serde::{Deserialize, Serialize};

use super::{FullRows, WriteTarget};

/// A statement's column list, checked against its table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ColumnList {
    table: Arc<WriteTarget>,
    /// For each supplied column, its position in the table, or `None` for the delete sign.
    inputs: Vec<Option<usize>>,
    /// For each column of the table, the index of the supplied column that fills it, if any.
    sources: Vec<Option<usize>>,
    partial: bool,
    /// Whether `partial_update_new_key_behavior` is `ERROR`.
    #[serde(default)]
    refuses_new_keys: bool,
    now: NaiveDateTime,
}

impl ColumnList {
    /// Checks a column list. With no `names`, the statement supplies every visible column. `now` is
    /// the time that defaults such as `CURRENT_TIMESTAMP` use.
    pub fn new(
        table: Arc<WriteTarget>,
        names: Option<&[String]>,
        partial: bool,
        now: NaiveDateTime,
    ) -> Result<Self> {
        let schema = table.schema.clone();
        let is_unique = schema.model == KeyModel::Unique;
        let inputs: Vec<_> = match names {
            None => schema
                .visible()
                .map(|column| schema.position(column.id))
                .collect(),
            Some(names) => {
                let input =
                    |name: &String| match is_unique && name.eq_ignore_ascii_case(DELETE_SIGN) {
                        true => Ok(None),
                        false => column_position(&schema, name, &table.name).map(Some),
                    };
                names.iter().map(input).collect::<Result<_>>()?
            }
        };
        let mut sources = vec![None; schema.columns.len()];
        for (index, input) in inputs.iter().enumerate() {
            if inputs[..index].contains(input) {
                let name = input.map_or(DELETE_SIGN, |position| &schema.columns[position].name);
                bail!(DuplicateColumn, "Column '{name}' specified twice");
            }
            if let Some(position) = input {
                sources[*position] = Some(index);
            }
        }
        let partial = partial && is_unique && names.is_some();
        let list = Self {
            table,
            inputs,
            sources,
            partial,
            refuses_new_keys: false,
            now,
        };
        if partial && let Some(key) = list.omitted().find(|column| schema.keys().contains(column)) {
            bail!(
                Invalid,
                "Partial update should include all key columns, and '{}' is missing",
                key.name
            );
        }
        let is_stamped =
            |column: &Column| matches!(column.default, ColumnDefault::CurrentTimestamp { .. });
        if !partial
            && list
                .omitted_sequence()
                .is_some_and(|column| !is_stamped(column))
        {
            return Err(list.missing_sequence_error());
        }
        Ok(list)
    }

    /// The list of all columns of the table, hidden ones included.
    pub fn whole(table: Arc<WriteTarget>, now: NaiveDateTime) -> Self {
        let all: Vec<_> = (0..table.schema.columns.len()).map(Some).collect();
        Self {
            table,
            inputs: all.clone(),
            sources: all,
            partial: false,
            refuses_new_keys: false,
            now,
        }
    }

    pub fn target(&self) -> &Arc<WriteTarget> {
        &self.table
    }

    pub fn width(&self) -> usize {
        self.inputs.len()
    }

    /// The indexes of the supplied columns that are key columns.
    pub(super) fn key_inputs(&self) -> impl Iterator<Item = usize> {
        let keys = &self.sources[..self.table.schema.key_count];
        keys.iter().flatten().copied()
    }

    pub fn check_width(&self, supplied: usize, place: impl std::fmt::Display) -> Result<()> {
        if supplied != self.width() {
            bail!(
                ValueCount,
                "Column count doesn't match value count {place}: table '{}' takes {} values, not {supplied}",
                self.table.name,
                self.width()
            );
        }
        Ok(())
    }

    pub fn write_kind(&self) -> WriteKind {
        let columns = &self.table.schema.columns;
        let given = self
            .inputs
            .iter()
            .flatten()
            .map(|position| columns[*position].id);
        match self.partial {
            true => WriteKind::Partial {
                given: given.collect(),
            },
            false => WriteKind::Rows,
        }
    }

    /// Makes a partial update fail if one of its keys is not live. Other writes are not affected.
    pub fn refuse_new_keys(&mut self) {
        self.refuses_new_keys = self.partial;
    }

    pub fn omits_visible_column(&self) -> bool {
        self.omitted().any(|column| !column.hidden)
    }

    /// If this is a partial update that may not add keys, returns the error to raise when one of
    /// its keys is not live.
    pub fn new_key_error(&self) -> Option<Error> {
        if self.refuses_new_keys {
            return Some(error!(
                Invalid,
                "Can't append new rows in partial update when partial_update_new_key_behavior is \
                 ERROR: a key is not in table '{}'",
                self.table.name
            ));
        }
        let needed = self.omitted().find(|column| {
            self.partial && !column.nullable && column.default == ColumnDefault::Null
        });
        let cause = missing_default_error(needed?);
        let message = format!("A partial update cannot add a new key: {cause}");
        Some(Error::new(cause.kind, message))
    }

    pub fn takes_text(&self, input: usize) -> bool {
        let column = self.inputs[input].map(|position| &self.table.schema.columns[position]);
        column.is_some_and(|column| column.column_type.bytes_max().is_some())
    }

    /// The text that the keyword `DEFAULT` stands for in a supplied column, or `None` for NULL.
    pub fn default_of(&self, input: usize) -> Option<String> {
        match self.inputs[input] {
            Some(position) => default_text(&self.table.schema.columns[position], self.now),
            None => Some("0".to_owned()),
        }
    }

    /// Converts the supplied columns, which may have any type, and fills in the others.
    pub fn fill(&self, supplied: &[ArrayRef], count: usize) -> Result<FullRows> {
        let schema = &self.table.schema;
        let deletes = self.deletes(supplied)?;
        if deletes.is_some() && self.partial && self.omitted_sequence().is_some() {
            return Err(self.missing_sequence_error());
        }
        let mut columns = Vec::new();
        for (position, column) in schema.columns.iter().enumerate() {
            // A row that deletes its key may hold anything in its other columns.
            let matters_to_deletes =
                position < schema.key_count || schema.sequence == Some(column.id);
            let exempt = deletes.as_ref().filter(|_| !matters_to_deletes);
            let source = self.sources[position].map(|input| &supplied[input]);
            let values = match (source, exempt) {
                (Some(values), Some(exempt)) if values.logical_null_count() < count => {
                    value::convert(&nullif(values, exempt)?, column)?
                }
                (Some(values), _) => value::convert(values, column)?,
                (None, _) => value::repeat(
                    default_text(column, self.now).as_deref(),
                    column.column_type,
                    count,
                )?,
            };
            if !column.nullable && values.null_count() > exempt.map_or(0, BooleanArray::true_count)
            {
                match source {
                    Some(_) => return Err(ConversionError::NullValue.error(column, "NULL")),
                    None if !self.partial => return Err(missing_default_error(column)),
                    None => {}
                }
            }
            columns.push(values);
        }
        let action = |delete| if delete { RowAction::DeleteSign } else { RowAction::Put } as i8;
        let actions = match deletes {
            Some(deletes) => Int8Array::from_iter_values(deletes.values().iter().map(action)),
            None => Int8Array::from_value(RowAction::Put as i8, count),
        };
        Ok(FullRows { columns, actions })
    }

    /// Which rows carry the delete sign, if any does.
    fn deletes(&self, supplied: &[ArrayRef]) -> Result<Option<BooleanArray>> {
        let Some(input) = self.inputs.iter().position(Option::is_none) else {
            return Ok(None);
        };
        let sign = Column::new(ColumnId(0), DELETE_SIGN, ColumnType::Boolean);
        let signs = value::convert(&supplied[input], &sign)?;
        if signs.null_count() > 0 {
            return Err(ConversionError::NullValue.error(&sign, "NULL"));
        }
        Ok(Some(signs.as_boolean().clone()).filter(|signs| signs.true_count() > 0))
    }

    fn omitted(&self) -> impl Iterator<Item = &Column> {
        let columns = self.table.schema.columns.iter().zip(&self.sources);
        columns
            .filter(|(_, source)| source.is_none())
            .map(|(column, _)| column)
    }

    fn omitted_sequence(&self) -> Option<&Column> {
        self.omitted()
            .find(|column| self.table.schema.sequence == Some(column.id))
    }

    fn missing_sequence_error(&self) -> Error {
        error!(
            Invalid,
            "Table {} has sequence column, need to specify the sequence column", self.table.name
        )
    }
}

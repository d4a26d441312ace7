//! ALTER TABLE. No action rewrites rows: stored columns are identified by id, and are converted to
//! the current definition when they are read.

use std::sync::Arc;

use arrow::compute::cast;
use freshet_cluster::check_new_name;
use freshet_meta::{CatalogChange, Table, TableDefinition};
use freshet_syntax::{AlterAction, ColumnDefinition, ColumnPosition, QualifiedName};
use freshet_types::partition::Partitioning;
use freshet_types::schema::{
    BinlogRecording, Column, ColumnDefault, ColumnType, TableSchema, column_position, default_text,
};
use freshet_types::{ClusterVersion, ColumnId, Error, Result, TableId, bail, error, value};

use super::column::{check_columns, check_key_types, new_column, widens};
use super::index::{define_index, drop_index, remove_from_indexes, rename_index};
use super::job_names::check_job_names_kept;
use super::partitions::PartitionList;
use super::recycles;
use crate::catalog::{ObjectKind, properties};
use crate::context::StatementContext;
use crate::write::{check_feasible, drop_partition};

pub async fn alter_table(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    actions: &[AlterAction],
) -> Result<()> {
    use AlterAction::{AddIndex, DropIndex, RenameIndex};
    let is_index =
        |it: &AlterAction| matches!(it, AddIndex(_) | DropIndex { .. } | RenameIndex { .. });
    let table = match actions.iter().all(is_index) {
        true => context.names().stored(name)?,
        false => context.names().table(name, Some("ALTER"))?,
    };
    apply_actions(context, name, table.id, actions).await
}

pub(super) async fn apply_actions(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    id: TableId,
    actions: &[AlterAction],
) -> Result<()> {
    let before = context.state.clone();
    for action in actions {
        let table = context.state.table(id)?.clone();
        if let Some(change) = change_for(context, name, &table, action).await? {
            context.change(change)?;
        }
    }
    if actions.iter().any(changes_names) {
        check_job_names_kept(context, &before).await?;
    }
    Ok(())
}

fn changes_names(action: &AlterAction) -> bool {
    use AlterAction::{AddColumn, DropColumn, Rename, RenameColumn, RenamePartition};
    matches!(
        action,
        AddColumn { .. }
            | DropColumn { .. }
            | Rename { .. }
            | RenameColumn { .. }
            | RenamePartition { .. }
    )
}

/// Returns the catalog change for one action, or `None` if `IF [NOT] EXISTS` leaves nothing to do.
async fn change_for(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    table: &Table,
    action: &AlterAction,
) -> Result<Option<CatalogChange>> {
    let in_same_database = |other: &String| QualifiedName {
        database: name.database.clone(),
        name: other.clone(),
    };
    Ok(Some(match action {
        AlterAction::AddPartition { .. }
        | AlterAction::DropPartition { .. }
        | AlterAction::RenamePartition { .. }
            if table.definition.partitioning == Partitioning::None =>
        {
            bail!(Invalid, "Table '{name}' is not partitioned")
        }
        AlterAction::AddPartition {
            partition,
            if_not_exists,
        } => {
            if *if_not_exists && table.partition(&partition.name).is_ok() {
                return Ok(None);
            }
            let existing = table.partitions.iter().map(|partition| &partition.bounds);
            let mut list = PartitionList::new(
                &table.definition,
                existing,
                context.cluster.settings.limits.partitions_max,
            );
            list.add(partition)?;
            context
                .cluster
                .check_partition_count(&table.name, table.partitions.len() + 1)?;
            let partitions = context.cluster.place(&table.definition, list.added).await?;
            CatalogChange::AddPartitions {
                table: table.id,
                partitions,
            }
        }
        AlterAction::DropPartition {
            name,
            if_exists,
            force,
        } => {
            if *if_exists && table.partition(name).is_err() {
                return Ok(None);
            }
            let is_recycled = recycles(context, *force);
            drop_partition(context, table, name, is_recycled)?
        }
        AlterAction::RenamePartition { from, to } => {
            check_new_name("partition", to)?;
            CatalogChange::RenamePartition {
                table: table.id,
                from: from.clone(),
                to: to.clone(),
            }
        }
        AlterAction::Rename { to } => {
            context
                .names()
                .database_for_new(&in_same_database(to), ObjectKind::Table, false)?;
            CatalogChange::RenameTable {
                table: table.id,
                name: to.clone(),
            }
        }
        AlterAction::ReplaceWith {
            table: other,
            swap,
            force,
        } => {
            let replacement = context.names().table(&in_same_database(other), None)?.id;
            if replacement == table.id {
                bail!(Invalid, "Table '{name}' cannot replace itself");
            }
            if !force && context.state.cluster_version() >= ClusterVersion::V2 {
                refuse_streams(context, [table.id, replacement], name, other)?;
            }
            CatalogChange::ReplaceTable {
                table: table.id,
                replacement,
                swap: *swap,
                force: *force,
            }
        }
        action => {
            let definition = Arc::new(redefine(context, table, action)?);
            CatalogChange::Redefine {
                table: table.id,
                revision: table.revision,
                definition,
            }
        }
    }))
}

fn refuse_streams(
    context: &StatementContext<'_>,
    tables: [TableId; 2],
    name: &QualifiedName,
    other: &str,
) -> Result<()> {
    let streams = tables
        .into_iter()
        .flat_map(|id| context.state.streams_on(id));
    match context
        .visible()
        .list_streams(streams.map(|stream| (stream, "")))?
    {
        None => Ok(()),
        Some(streams) => bail!(
            Invalid,
            "Table '{name}' cannot be replaced, since these streams would go on following the table \
             that loses its name: {streams}. Use INSERT OVERWRITE TABLE {name} SELECT * FROM {other}, \
             or add FORCE"
        ),
    }
}

fn redefine(
    context: &StatementContext<'_>,
    table: &Table,
    action: &AlterAction,
) -> Result<TableDefinition> {
    let old = &*table.definition;
    let mut new = old.clone();
    let position_of = |name: &str| match column_position(&old.schema, name, &table.name)? {
        position if old.schema.columns[position].hidden => {
            bail!(Invalid, "Hidden column '{name}' cannot be altered")
        }
        position => Ok::<_, Error>(position),
    };
    let has_binlog = old.schema.recording != BinlogRecording::Off;
    let schema = Arc::make_mut(&mut new.schema);
    match action {
        AlterAction::AddColumn { column, position } => {
            let mut column = new_column(old.next_column, column)?;
            if !column.nullable && column.default == ColumnDefault::Null {
                bail!(
                    MissingDefault,
                    "New column '{}' is NOT NULL, so it needs a default value",
                    column.name
                );
            }
            let default = default_text(&column, context.now());
            column.backfill = backfill(default.as_deref(), column.column_type, column.column_type)?;
            place(schema, column, position.as_ref(), &table.name)?;
            new.next_column = ColumnId(old.next_column.0 + 1);
        }
        AlterAction::DropColumn { name } => {
            let position = position_of(name)?;
            if let Some(role) = role_of(old, position) {
                bail!(
                    Invalid,
                    "Column '{name}' cannot be dropped: it is a {role} column"
                );
            }
            let dropped = schema.columns.remove(position);
            remove_from_indexes(schema, dropped.id);
            if schema.columns.is_empty() {
                bail!(
                    Invalid,
                    "Column '{name}' cannot be dropped: it is the table's only column"
                );
            }
        }
        AlterAction::ModifyColumn {
            column,
            is_key,
            position,
        } => {
            let index = position_of(&column.name)?;
            let moves = position.is_some();
            if has_binlog && (moves || !only_lengthens(&schema.columns[index], column)) {
                return Err(refused_by_binlog(
                    table,
                    "MODIFY COLUMN can only lengthen a VARCHAR",
                ));
            }
            if *is_key && index >= schema.key_count {
                bail!(
                    Unsupported,
                    "Making '{}' a key column is not supported",
                    column.name
                );
            }
            schema.columns[index] = modified(old, index, column)?;
            if moves {
                if index < schema.key_count {
                    bail!(
                        Unsupported,
                        "Moving key column '{}' is not supported",
                        column.name
                    );
                }
                let column = schema.columns.remove(index);
                place(schema, column, position.as_ref(), &table.name)?;
            }
        }
        AlterAction::ModifyColumnComment { name, comment } => {
            schema.columns[position_of(name)?].comment = comment.clone();
        }
        AlterAction::RenameColumn { .. } | AlterAction::OrderBy { .. } if has_binlog => {
            return Err(refused_by_binlog(
                table,
                "its columns cannot be renamed or reordered",
            ));
        }
        AlterAction::RenameColumn { from, to } => {
            schema.columns[position_of(from)?].name = to.clone()
        }
        AlterAction::AddIndex(index) => {
            (context.state).require_version(ClusterVersion::V2, "Adding an index")?;
            define_index(schema, index, &table.name, ClusterVersion::V2)?;
        }
        AlterAction::DropIndex { name, if_exists } => {
            (context.state).require_version(ClusterVersion::V2, "Dropping an index")?;
            drop_index(schema, name, *if_exists)?;
        }
        AlterAction::RenameIndex { from, to } => rename_index(schema, from, to, &table.name)?,
        AlterAction::ModifyComment { comment } => new.comment = comment.clone(),
        AlterAction::SetProperties(settings) => {
            properties::apply(&mut new, &table.name, settings)?;
            let fixed = |definition: &TableDefinition| {
                (definition.merge_on_write, definition.schema.sequence)
            };
            if fixed(old) != fixed(&new) {
                bail!(
                    Unsupported,
                    "Changing the merge on write or sequence column of table '{}' is not supported; \
                     ENABLE FEATURE \"SEQUENCE_LOAD\" adds a sequence column",
                    table.name
                );
            }
            check_feasible(context, &new, old.schema.recording)?;
        }
        AlterAction::AddSequenceColumn(column_type) => {
            (context.state).require_version(ClusterVersion::V2, "Adding a sequence column")?;
            if schema.sequence.is_some() {
                bail!(
                    Invalid,
                    "Table '{}' already has a sequence column",
                    table.name
                );
            }
            properties::add_hidden_sequence(&mut new, *column_type)?;
        }
        _ => bail!(Unsupported, "ALTER TABLE ... ORDER BY is not supported"),
    }
    // A table that exceeds the limit, because the limit was lowered, can still be altered.
    let columns_max = context.cluster.settings.limits.columns_max;
    check_columns(&new.schema, columns_max.max(old.schema.visible().count()))?;
    if !new.is_view {
        check_key_types(&new.schema)?;
    }
    Ok(new)
}

fn refused_by_binlog(table: &Table, rule: &str) -> Error {
    error!(
        Invalid,
        "Not allowed to perform current operation on Table With binlog<row>: in '{}', {rule}",
        table.name
    )
}

/// Returns the role that keeps a column from being dropped, if it has one.
fn role_of(definition: &TableDefinition, position: usize) -> Option<&'static str> {
    let id = definition.schema.columns[position].id;
    let roles = [
        (position < definition.schema.key_count, "key"),
        (definition.partitioning.columns().contains(&id), "partition"),
        (definition.hashed.contains(&id), "distribution"),
        (definition.schema.sequence == Some(id), "sequence"),
    ];
    roles
        .into_iter()
        .find(|(has, _)| *has)
        .map(|(_, role)| role)
}

/// Puts a value column where the statement says, or after the last visible one.
fn place(
    schema: &mut TableSchema,
    column: Column,
    position: Option<&ColumnPosition>,
    table: &str,
) -> Result<()> {
    let visible = schema.visible().count();
    let index = match position {
        None => visible,
        Some(ColumnPosition::First) => 0,
        Some(ColumnPosition::After(name)) => visible.min(column_position(schema, name, table)? + 1),
    };
    if index < schema.key_count {
        bail!(
            Invalid,
            "Column '{}' is not a key, so it must come after the key columns",
            column.name
        );
    }
    schema.columns.insert(index, column);
    Ok(())
}

fn only_lengthens(old: &Column, new: &ColumnDefinition) -> bool {
    use ColumnType::Varchar;
    let lengthens = matches!((old.column_type, new.column_type), (Varchar { bytes: from }, Varchar { bytes: to }) if from <= to);
    lengthens && old.nullable == new.nullable && old.default == new.default
}

fn modified(
    definition: &TableDefinition,
    index: usize,
    wanted: &ColumnDefinition,
) -> Result<Column> {
    let old = &definition.schema.columns[index];
    let (name, from, to) = (&old.name, old.column_type, wanted.column_type);
    if !widens(from, to) || old.nullable && !wanted.nullable {
        let [was, wants] =
            [old.nullable, wanted.nullable].map(|nullable| if nullable { "" } else { " NOT NULL" });
        bail!(
            Unsupported,
            "Changing column '{name}' from {from}{was} to {to}{wants} is not supported: a column can only widen"
        );
    }
    let places_rows =
        definition.hashed.contains(&old.id) || definition.partitioning.columns().contains(&old.id);
    let is_sequence = definition.schema.sequence == Some(old.id);
    let is_ordinal = to.integer_bits().is_some() || to.is_temporal();
    if places_rows && !keeps_row_placement(from, to) || is_sequence && !is_ordinal {
        bail!(
            Unsupported,
            "Changing column '{name}' to {to} is not supported: it places or orders rows"
        );
    }
    Ok(Column {
        name: name.clone(),
        backfill: backfill(old.backfill.as_deref(), from, to)?,
        ..new_column(old.id, wanted)?
    })
}

/// Whether a widened value has the same hash, and can still be a partition's bound.
fn keeps_row_placement(from: ColumnType, to: ColumnType) -> bool {
    match to {
        ColumnType::SmallInt | ColumnType::Int | ColumnType::BigInt => true,
        ColumnType::String => from == to,
        _ => from.arrow() == to.arrow(),
    }
}

/// Returns the text of a value after it is stored as `stored` and widened to `read`. Rows that are
/// older than their column then read the same as rows that stored its default.
fn backfill(text: Option<&str>, stored: ColumnType, read: ColumnType) -> Result<Option<String>> {
    let widened = cast(&value::repeat(text, stored, 1)?, &read.arrow())?;
    Ok(value::to_text(&widened)?
        .iter()
        .next()
        .flatten()
        .map(str::to_owned))
}

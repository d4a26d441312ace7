//! Defining, renaming and dropping secondary indexes.
//!
//! These change only the table's definition. The backends hear of it through the commit feed, and
//! build the indexes themselves.

use std::sync::Arc;

use freshet_cluster::check_new_name;
use freshet_meta::CatalogChange;
use freshet_syntax::{IndexClause, QualifiedName};
use freshet_types::schema::{
    ColumnType, IndexDefinition, TableSchema, column_position, is_same_column_name,
};
use freshet_types::{ClusterVersion, ColumnId, Result, bail, error};

use crate::context::StatementContext;

/// This and the next are MySQL's limits.
const INDEXES_MAX: usize = 64;
const COLUMNS_PER_INDEX_MAX: usize = 16;
/// It leaves room for a suffix in a name of 64 characters.
const DERIVED_NAME_CHARS_MAX: usize = 61;
/// The name under which a Unique Key is listed.
const PRIMARY: &str = "PRIMARY";

pub fn create_index(
    context: &mut StatementContext<'_>,
    table: &QualifiedName,
    index: &IndexClause,
) -> Result<()> {
    let table = context.names().stored(table)?.clone();
    let mut definition = (*table.definition).clone();
    let (schema, version) = (&mut definition.schema, context.state.cluster_version());
    define_index(Arc::make_mut(schema), index, &table.name, version)?;
    if version < ClusterVersion::V2 {
        let name = index.name.as_deref().unwrap_or_default();
        context.warnings.push(format!(
            "Index '{name}' has no effect: create it again once every node has been upgraded"
        ));
    }
    if definition == *table.definition {
        return Ok(());
    }
    context.change(CatalogChange::Redefine {
        table: table.id,
        revision: table.revision,
        definition: Arc::new(definition),
    })
}

/// Checks what BUILD INDEX names. The session then waits for the build.
pub fn check_build(
    context: &StatementContext<'_>,
    table: &QualifiedName,
    name: Option<&str>,
) -> Result<()> {
    (context.state).require_version(ClusterVersion::V2, "BUILD INDEX")?;
    let table = context.names().stored(table)?;
    let position = name.map(|name| existing(table.schema(), name, &table.name));
    position.transpose().map(drop)
}

/// Adds an index to a schema. At cluster version 1 it only checks that the columns exist.
pub(super) fn define_index(
    schema: &mut TableSchema,
    index: &IndexClause,
    table: &str,
    version: ClusterVersion,
) -> Result<()> {
    let positions = index.columns.iter();
    let positions = positions.map(|name| column_position(schema, name, table));
    let positions = positions.collect::<Result<Vec<_>>>()?;
    if version < ClusterVersion::V2 {
        return Ok(());
    }
    let name = match &index.name {
        Some(name) if index.if_not_exists && position(schema, name).is_some() => return Ok(()),
        Some(name) => name.clone(),
        None => derived_name(schema, &schema.columns[positions[0]].name),
    };
    check_name(schema, &name)?;
    if schema.declared_indexes().count() >= INDEXES_MAX {
        bail!(
            TooManyIndexes,
            "Too many keys specified: table '{table}' can have at most {INDEXES_MAX} indexes"
        );
    }
    if positions.len() > COLUMNS_PER_INDEX_MAX {
        bail!(
            TooManyIndexColumns,
            "Too many key parts specified: index '{name}' can have at most {COLUMNS_PER_INDEX_MAX} columns"
        );
    }
    let mut columns = Vec::new();
    for column in positions.into_iter().map(|at| &schema.columns[at]) {
        let column_name = &column.name;
        if columns.contains(&column.id) {
            bail!(
                DuplicateColumn,
                "Duplicate column name '{column_name}' in index '{name}'"
            );
        }
        if column.hidden || column.column_type == ColumnType::Json {
            let kind = if column.hidden { "hidden" } else { "JSON" };
            bail!(
                Unsupported,
                "An index on {kind} column '{column_name}' is not supported"
            );
        }
        columns.push(column.id);
    }
    schema.indexes.push(IndexDefinition {
        name,
        columns,
        comment: index.comment.clone(),
        is_for_views: false,
    });
    Ok(())
}

pub(super) fn drop_index(schema: &mut TableSchema, name: &str, if_exists: bool) -> Result<()> {
    match position(schema, name) {
        Some(position) => drop(schema.indexes.remove(position)),
        None if name.eq_ignore_ascii_case(PRIMARY) => {
            bail!(Unsupported, "Dropping a table's key is not supported")
        }
        None if if_exists => {}
        None => bail!(
            NoIndexToDrop,
            "Can't DROP '{name}': the table has no such index"
        ),
    }
    Ok(())
}

pub(super) fn rename_index(
    schema: &mut TableSchema,
    from: &str,
    to: &str,
    table: &str,
) -> Result<()> {
    let position = existing(schema, from, table)?;
    if !is_same_column_name(from, to) {
        check_name(schema, to)?;
    }
    schema.indexes[position].name = to.to_owned();
    Ok(())
}

/// Removes a dropped column from the indexes, and drops those that have no other.
pub(super) fn remove_from_indexes(schema: &mut TableSchema, column: ColumnId) {
    schema.indexes.retain_mut(|index| {
        index.columns.retain(|id| *id != column);
        !index.columns.is_empty()
    });
}

/// Finds an index. Its name ignores letter case, as a column's does.
fn position(schema: &TableSchema, name: &str) -> Option<usize> {
    (schema.indexes.iter()).position(|it| !it.is_for_views && is_same_column_name(&it.name, name))
}

fn existing(schema: &TableSchema, name: &str, table: &str) -> Result<usize> {
    let missing = || {
        error!(
            UnknownIndex,
            "Key '{name}' doesn't exist in table '{table}'"
        )
    };
    position(schema, name).ok_or_else(missing)
}

fn check_name(schema: &TableSchema, name: &str) -> Result<()> {
    if name.eq_ignore_ascii_case(PRIMARY) {
        bail!(
            BadIndexName,
            "Incorrect index name '{name}': it stands for a table's key"
        );
    }
    if position(schema, name).is_some() {
        bail!(DuplicateIndex, "Duplicate key name '{name}'");
    }
    check_new_name("index", name)
}

/// Names an index after its first column, with `_2`, `_3` and so on added if that name is taken.
fn derived_name(schema: &TableSchema, column: &str) -> String {
    let stem: String = column.chars().take(DERIVED_NAME_CHARS_MAX).collect();
    let numbered = (2..=INDEXES_MAX + 2).map(|number| format!("{stem}_{number}"));
    let mut names = std::iter::once(stem.clone()).chain(numbered);
    let free = names.find(|name| check_name(schema, name).is_ok());
    free.unwrap_or_default()
}

//! RECOVER, and DROP CATALOG RECYCLE BIN.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_cluster::check_new_name;
use freshet_meta::{
    CatalogChange, CatalogObject, MetaState, RecycleBinEntry, RecycledObject, Table,
};
use freshet_syntax::{QualifiedName, Recover, RecoveredObject, RecycledKind, rename_database};
use freshet_types::partition::Partition;
use freshet_types::{ClusterVersion, Result, bail, error};

use super::database::check_new_database;
use crate::catalog::ObjectKind;
use crate::context::StatementContext;
use crate::{read, write};

pub async fn recover(context: &mut StatementContext<'_>, recover: &Recover) -> Result<()> {
    context
        .state
        .require_version(ClusterVersion::V2, "RECOVER")?;
    let (state, names) = (context.state.clone(), context.names());
    let new_name = |old: &String| recover.new_name.as_ref().unwrap_or(old).clone();
    match &recover.object {
        RecoveredObject::Database(old) => {
            let is_wanted = |it: &RecycleBinEntry| {
                it.name == *old && matches!(it.object, RecycledObject::Database(_))
            };
            let recycled = find(&state, recover, &format!("database '{old}'"), is_wanted)?;
            let name = new_name(old);
            check_new_database(context, &name)?;
            context.change(CatalogChange::Recover {
                id: recycled.id(),
                rewritten: rewritten(&state, recycled, &name),
                name,
            })
        }
        RecoveredObject::Table(old) => {
            let database = names.database_of(old)?;
            let is_wanted = |it: &RecycleBinEntry| {
                (it.database, &it.name) == (database, &old.name)
                    && matches!(it.object, RecycledObject::Table(_))
            };
            let id = find(&state, recover, &format!("table '{old}'"), is_wanted)?.id();
            let new = QualifiedName {
                name: new_name(&old.name),
                ..old.clone()
            };
            names.database_for_new(&new, ObjectKind::Table, false)?;
            context.change(CatalogChange::Recover {
                id,
                name: new.name,
                rewritten: BTreeMap::new(),
            })
        }
        RecoveredObject::Partition { table, name } => {
            let what = format!("partition '{name}' of table '{table}'");
            let table = names.table(table, None)?.clone();
            let is_wanted = |it: &RecycleBinEntry| {
                it.name.eq_ignore_ascii_case(name)
                    && matches!(it.object, RecycledObject::Partition(id, _) if id == table.id)
            };
            let RecycledObject::Partition(_, old) =
                &find(&state, recover, &what, is_wanted)?.object
            else {
                unreachable!("only a partition was sought");
            };
            recover_partition(context, &table, old, new_name(&old.name)).await
        }
    }
}

/// Recovers a partition by copying its rows into a new one, so that the binlog and the streams see
/// them as appended rows.
async fn recover_partition(
    context: &mut StatementContext<'_>,
    table: &Arc<Table>,
    old: &Arc<Partition>,
    name: String,
) -> Result<()> {
    check_new_name("partition", &name)?;
    let cluster = context.cluster;
    cluster.check_partition_count(&table.name, table.partitions.len() + 1)?;
    let rows = read::plan_partition(context, table, old)?;
    let partitions = cluster
        .place(&table.definition, vec![(name, old.bounds.clone())])
        .await?;
    context.change(CatalogChange::AddPartitions {
        table: table.id,
        partitions,
    })?;
    let table = context.state.table(table.id)?.clone();
    let columns = table.schema().columns.iter();
    let columns: Vec<_> = columns.map(|column| column.name.clone()).collect();
    write::insert_planned(context, &table, Some(&columns), &rows).await?;
    context.change(CatalogChange::Purge(old.id.0))
}

/// Maps the SQL texts of a dropped database's views and jobs to the texts that they need if the
/// database is recovered as `name`. The map is empty if the name does not change.
fn rewritten(
    state: &MetaState,
    recycled: &RecycleBinEntry,
    name: &str,
) -> BTreeMap<String, String> {
    let mut texts = Vec::new();
    if let RecycledObject::Database(jobs) = &recycled.object
        && recycled.name != name
    {
        texts.extend(
            jobs.iter()
                .flat_map(|(job, _)| [&job.trigger_text, &job.body]),
        );
        texts.extend(
            state
                .objects(recycled.database)
                .filter_map(|(_, object)| match object {
                    CatalogObject::View(view) => Some(&view.query),
                    _ => None,
                }),
        );
        texts.extend(
            state
                .materialized_views_in(recycled.database)
                .map(|it| &it.definition.query),
        );
    }
    let rewrite = |sql: &String| (sql.clone(), rename_database(sql, &recycled.name, name));
    texts.into_iter().map(rewrite).collect()
}

fn find<'a>(
    state: &'a MetaState,
    recover: &Recover,
    what: &str,
    is_wanted: impl Fn(&RecycleBinEntry) -> bool,
) -> Result<&'a RecycleBinEntry> {
    let mut all = state.recycle_bin().into_iter();
    let found = all.rfind(|it| is_wanted(it) && recover.id.is_none_or(|id| id == it.id()));
    let with_id = recover
        .id
        .map(|id| format!(" with id {id}"))
        .unwrap_or_default();
    found
        .map(|it| &**it)
        .ok_or_else(|| error!(Invalid, "The recycle bin has no {what}{with_id}"))
}

pub fn purge(context: &mut StatementContext<'_>, kind: RecycledKind, id: u64) -> Result<()> {
    context
        .state
        .require_version(ClusterVersion::V2, "The recycle bin")?;
    let kind_of = |recycled: &RecycleBinEntry| match recycled.object {
        RecycledObject::Database(_) => RecycledKind::Database,
        RecycledObject::Table(_) => RecycledKind::Table,
        RecycledObject::Partition(..) => RecycledKind::Partition,
    };
    if !(context.state.recycle_bin().iter()).any(|it| (kind_of(it), it.id()) == (kind, id)) {
        let kind = format!("{kind:?}").to_lowercase();
        bail!(Invalid, "The recycle bin has no {kind} with id {id}");
    }
    context.change(CatalogChange::Purge(id))
}

//! Binds WITH, and the references to its common table expressions (CTEs).

use std::cell::OnceCell;

use freshet_syntax::{ReadMode, TableSource};
use freshet_types::bail;
use itertools::Itertools;
use sqlparser::ast::{Cte, Query};

use super::from::aliased;
use super::recursive::references_table;
use crate::binder::Binder;
use crate::binder::scope::{BoundRelation, CteScope, QueryContext};
use crate::error::Result;
use crate::materialize::is_repeatable;

impl Binder<'_> {
    /// Runs `bind` in a context that has the CTEs of the query's WITH, if it has one.
    pub(super) fn with_ctes(
        &mut self,
        query: &Query,
        context: QueryContext,
        bind: impl FnOnce(&mut Self, QueryContext) -> Result<BoundRelation>,
    ) -> Result<BoundRelation> {
        let Some(with) = &query.with else {
            return bind(self, context);
        };
        let names = with.cte_tables.iter().map(|cte| &cte.alias.name.value);
        if let Some(name) = names.duplicates().next() {
            bail!(DuplicateAlias, "Not unique table/alias: '{name}'");
        }
        let ctes = CteScope {
            tables: &with.cte_tables,
            shared: &vec![OnceCell::new(); with.cte_tables.len()],
            recursive: with.recursive,
            being_bound: None,
            work_table: None,
            context,
        };
        bind(self, ctes.query_context())
    }

    /// Binds `source` as a reference to a CTE. Returns `None` if no visible CTE has its name.
    pub(super) fn bind_cte_reference(
        &mut self,
        source: &TableSource,
        context: QueryContext,
    ) -> Result<Option<BoundRelation>> {
        let TableSource::Table { name, .. } = source else {
            return Ok(None);
        };
        let is_named = |cte: &Cte| name.database.is_none() && cte.alias.name.value == name.name;
        for with in std::iter::successors(context.ctes, |it| it.context.ctes) {
            let (cte, rows) = match (with.being_bound, with.tables.iter().position(is_named)) {
                (Some(cte), _) if with.recursive && is_named(cte) => (cte, work_table(with, cte)?),
                (_, Some(index)) => (&with.tables[index], self.bind_cte(with, index)?),
                _ => continue,
            };
            check_no_read_options(source, cte)?;
            // A join may read the CTE twice, and no two columns of a join may share a name.
            let rows = self.project_to_fresh_columns(rows.plan, rows.columns)?;
            return aliased(rows, &cte.alias).map(Some);
        }
        Ok(None)
    }

    /// Binds a CTE for one reference to it, so a CTE that is never used reads no stream. Each
    /// reference gets a plan of its own, which can be filtered separately. But if the CTE is
    /// recursive, or two runs of it might give different rows, all references share one plan.
    fn bind_cte(&mut self, with: &CteScope, index: usize) -> Result<BoundRelation> {
        if let Some((rows, selects)) = with.shared[index].get() {
            self.selects += selects;
            self.count_select()?;
            return Ok(rows.clone());
        }
        let (cte, selects) = (&with.tables[index], self.selects);
        let visible = CteScope {
            tables: &with.tables[..index],
            being_bound: Some(cte),
            work_table: None,
            ..*with
        };
        let is_recursive = with.recursive && references_table(&cte.query, &cte.alias.name.value);
        let rows = match is_recursive {
            true => self.bind_recursive_cte(cte, visible)?,
            false => self.bind_query(&cte.query, visible.query_context())?,
        };
        if is_recursive || !is_repeatable(&rows.plan)? {
            with.shared[index].get_or_init(|| (rows.clone(), self.selects - selects));
        }
        Ok(rows)
    }
}

/// Returns the work table for a step's reference to its own CTE. A second reference is refused: it
/// would pair the newest rows only with each other, and miss the earlier ones.
fn work_table(with: &CteScope, cte: &Cte) -> Result<BoundRelation> {
    match with.work_table {
        Some(table) if !table.is_read.replace(true) => Ok(table.rows.clone()),
        _ => bail!(
            Invalid,
            "In each recursive query block of '{}', the recursive table must be referenced only once",
            cte.alias.name.value
        ),
    }
}

fn check_no_read_options(source: &TableSource, cte: &Cte) -> Result<()> {
    if !matches!(
        source,
        TableSource::Table {
            read: ReadMode::Present,
            partitions: None,
            tablets: None,
            ..
        }
    ) {
        let name = &cte.alias.name.value;
        bail!(
            Unsupported,
            "'{name}' is a common table expression, so @ forms, time travel, PARTITION and \
             TABLET are not supported on it"
        );
    }
    Ok(())
}

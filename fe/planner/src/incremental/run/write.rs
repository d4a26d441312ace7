//! Writes rows and deltas to a view's own tables.

use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use freshet_functions::call;
use freshet_types::bail;
use itertools::Itertools;

use super::PlanRun;
use super::rows::{in_groups, scan};
use crate::error::Result;
use crate::incremental::relations::{is_added, is_removed, retyped, sign, union_by_name, values};
use crate::incremental::stateful::StatefulOperator;
use crate::incremental::{ViewTable, ViewWrite};
use crate::{QueryPlan, nodes};

impl PlanRun<'_> {
    pub(super) async fn insert(
        &mut self,
        operator: &StatefulOperator,
        rows: LogicalPlan,
    ) -> Result<()> {
        let rows = nodes::project(rows, self.stored_values(operator))?;
        self.write(operator, ViewWrite::Insert, rows)
            .await
            .map(drop)
    }

    /// Writes each row under its key, or deletes its key if `deletes` is true of it.
    pub(super) async fn upsert(
        &mut self,
        operator: &StatefulOperator,
        rows: LogicalPlan,
        deletes: Expr,
    ) -> Result<()> {
        let items = [self.stored_values(operator), vec![deletes.alias("DELETES")]];
        let rows = nodes::project(rows, items.concat())?;
        self.write(operator, ViewWrite::Upsert, rows)
            .await
            .map(drop)
    }

    /// Applies a consolidated delta.
    pub(super) async fn apply(
        &mut self,
        operator: &StatefulOperator,
        delta: &LogicalPlan,
    ) -> Result<()> {
        let added = nodes::filter(delta.clone(), vec![is_added()])?;
        let removed = nodes::filter(delta.clone(), vec![is_removed()])?;
        let Some(key) = self.key(operator) else {
            self.remove(operator, removed).await?;
            return self.insert(operator, added).await;
        };
        // A key that gets a new row is not deleted first, so that the binlog shows an update.
        let columns = operator.stored.columns();
        let key = key.into_iter().map(|it| &columns[it]).collect_vec();
        let renamed = key
            .iter()
            .map(|it| nodes::named(Column::clone(it).into(), &other(it)));
        let written = nodes::project(added.clone(), renamed.collect())?;
        let own = key.into_iter().cloned().collect_vec();
        let same = nodes::same_values(&nodes::columns(&written), &values(&own));
        let deleted = nodes::join(written, removed, JoinType::RightAnti, same)?;
        let rows = union_by_name(vec![deleted, added], &[columns, vec![sign()]].concat())?;
        self.upsert(operator, rows, is_removed()).await
    }

    /// Removes one stored copy for each of the rows, from a table that has no key. The copies on
    /// each side are numbered, so that the nth takes the nth.
    async fn remove(&mut self, operator: &StatefulOperator, rows: LogicalPlan) -> Result<()> {
        let rows = self
            .hold(nodes::project(rows, self.stored_values(operator))?)
            .await?;
        if rows.count == 0 {
            return Ok(());
        }
        let (own, copy) = (
            rows.scan.schema().columns(),
            Column::new_unqualified("COPY"),
        );
        let stored = scan(self.tables.rows(operator.table)?)?;
        let (mut items, mut address) = (Vec::new(), Vec::new());
        for (position, value) in nodes::columns(&stored).into_iter().enumerate() {
            items.push(match own.get(position) {
                Some(column) => {
                    let types =
                        [&stored, &rows.scan].map(|it| it.schema().field(position).data_type());
                    nodes::named(retyped(value, types[0], types[1])?, &other(column))
                }
                None => {
                    address.push(Column::new_unqualified(format!("ADDRESS {position}")));
                    nodes::named(value, &address[address.len() - 1])
                }
            });
        }
        let stored = in_groups(
            nodes::project(stored, items)?,
            &[other(&hash())],
            &rows.scan,
            &[hash()],
        )?;
        let stored = nodes::number_rows(
            stored,
            vec![other(&hash()).into()],
            Vec::new(),
            &other(&copy),
        )?;
        let wanted = nodes::number_rows(rows.scan, vec![hash().into()], Vec::new(), &copy)?;
        let compared = [own, vec![copy]].concat();
        let same = nodes::same_values(
            &values(&compared),
            &values(&compared.iter().map(other).collect_vec()),
        );
        let found = nodes::project(
            nodes::join(wanted, stored, JoinType::Inner, same)?,
            values(&address),
        )?;
        if self.write(operator, ViewWrite::Remove, found).await? != rows.count as u64 {
            bail!(
                Internal,
                "a row to remove is not among the view's stored rows"
            );
        }
        Ok(())
    }

    async fn write(
        &mut self,
        operator: &StatefulOperator,
        write: ViewWrite,
        rows: LogicalPlan,
    ) -> Result<u64> {
        let query = self.query(rows);
        Ok(self.tables.write(operator.table, write, query).await?)
    }

    fn key(&self, operator: &StatefulOperator) -> Option<Vec<usize>> {
        match operator.table {
            ViewTable::Result => self.tables.result_key(),
            _ => operator.key.clone(),
        }
    }

    /// The operator's columns, and the hash if its table has one.
    fn stored_values(&self, operator: &StatefulOperator) -> Vec<Expr> {
        with_hash(
            values(&operator.stored.columns()),
            self.key(operator).as_deref(),
        )
    }
}

impl QueryPlan {
    /// Adds the hash that a view's table with this key has, if it has one.
    pub fn with_row_hash(&self, key: Option<&[usize]>) -> freshet_types::Result<Self> {
        let items = with_hash(nodes::columns(self.logical()), key);
        Ok(self.with_plan(nodes::project(self.logical().clone(), items)?))
    }
}

fn with_hash(mut items: Vec<Expr>, key: Option<&[usize]>) -> Vec<Expr> {
    let hashed = match key {
        Some([_, ..]) => return items,
        None if !items.is_empty() => call("row_hash", items.clone()),
        _ => lit(0_i64),
    };
    items.push(nodes::named(hashed, &hash()));
    items
}

fn hash() -> Column {
    Column::new_unqualified("HASH")
}

/// The name of a column on the other side of a join.
fn other(column: &Column) -> Column {
    Column::new_unqualified(format!("OTHER {}", column.name))
}

//! Writes the rows of an INSERT. The frontend makes one write of them, unless the query is
//! distributed and the backends stage writes of their own.

use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::BatchStream;
use freshet_client::write::ColumnList;
use freshet_exec::distributed::DistributedSink;
use freshet_meta::{MetaSnapshot, Table};
use freshet_planner::{QueryOutput, QueryPlan};
use freshet_syntax::AssignedValue;
use freshet_types::Result;
use futures::TryStreamExt;

use super::writer::{CatalogPlacement, CatalogWriter, finish_write};
use super::{receipts, values};
use crate::context::StatementContext;
use crate::read::AttemptResult;

const VALUES_PER_BATCH: usize = 8192;

pub struct InsertStager<'a> {
    placement: CatalogPlacement,
    partitions: Option<&'a [String]>,
    column_list: &'a ColumnList,
    last_lsn: i64,
    timeout: Duration,
    based_on: Option<MetaSnapshot>,
}

impl<'a> InsertStager<'a> {
    pub fn new(
        context: &StatementContext<'_>,
        table: &Arc<Table>,
        partitions: Option<&'a [String]>,
        column_list: &'a ColumnList,
    ) -> Self {
        Self {
            placement: CatalogPlacement::of(context, table),
            partitions,
            column_list,
            last_lsn: context.work.last_lsn,
            timeout: context.cluster.settings.limits.transaction_timeout,
            based_on: column_list
                .new_key_error()
                .map(|_| context.snapshot.clone()),
        }
    }

    pub async fn values(
        self,
        context: &mut StatementContext<'_>,
        rows: &[Vec<AssignedValue>],
    ) -> AttemptResult<u64> {
        let mut writer = self.writer()?;
        for chunk in rows.chunks(VALUES_PER_BATCH) {
            let columns = values::columns(context, self.column_list, chunk).await?;
            let filled = self.column_list.fill(&columns, chunk.len())?;
            writer.write(filled).await?;
        }
        finish_write(writer, &mut context.work, self.based_on).await?;
        Ok(rows.len() as u64)
    }

    pub async fn query(self, context: &mut StatementContext<'_>, plan: &QueryPlan) -> Result<u64> {
        self.column_list
            .check_width(plan.columns().len(), "in the query")?;
        let output = match self.placement.can_delegate() {
            true => plan.execute_into(&|| self.sink()).await?,
            false => QueryOutput::Rows(plan.execute().await?),
        };
        match output {
            QueryOutput::Rows(batches) => self.rows(context, batches).await,
            QueryOutput::Receipts(batches) => {
                receipts::adopt_all(&self.placement, batches, &mut context.work, self.based_on)
                    .await
            }
        }
    }

    async fn rows(
        self,
        context: &mut StatementContext<'_>,
        mut batches: BatchStream,
    ) -> Result<u64> {
        let mut writer = self.writer()?;
        let mut count = 0;
        while let Some(batch) = batches.try_next().await? {
            let filled = self.column_list.fill(batch.columns(), batch.num_rows())?;
            writer.write(filled).await?;
            count += batch.num_rows() as u64;
        }
        finish_write(writer, &mut context.work, self.based_on).await?;
        Ok(count)
    }

    fn writer(&self) -> Result<CatalogWriter> {
        let (placement, kind) = (self.placement.clone(), self.column_list.write_kind());
        placement.open(self.partitions, kind, self.timeout, self.last_lsn)
    }

    pub fn sink(&self) -> Result<DistributedSink> {
        let (placement, column_list) = (&self.placement, self.column_list.clone());
        Ok(DistributedSink {
            delegated_write: Arc::new(placement.delegate(
                self.partitions,
                column_list,
                self.timeout,
            )?),
            change: None,
            last_lsn: self.last_lsn,
        })
    }
}

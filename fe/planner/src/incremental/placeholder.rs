//! Stands for one of a view's sources while its query is bound.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::internal_err;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;

#[derive(Clone, Debug)]
pub struct SourcePlaceholder {
    /// The source's position among the view's.
    pub position: usize,
    pub schema: SchemaRef,
    /// The positions of the columns that identify a row, if the schema has such columns.
    pub key: Option<Vec<usize>>,
}

pub(super) fn placeholder_of(scan: &TableScan) -> Option<SourcePlaceholder> {
    let provider = source_as_provider(&scan.source).ok()?;
    provider.downcast_ref::<SourcePlaceholder>().cloned()
}

#[async_trait]
impl TableProvider for SourcePlaceholder {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        internal_err!("a placeholder has no rows")
    }
}

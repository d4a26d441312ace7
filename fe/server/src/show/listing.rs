//! A small result that is built in memory, such as that of a SHOW statement or a system table.

use std::fmt::Display;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{Field, Schema};
use datafusion::datasource::MemTable;
use freshet_common::schema::{Column, ColumnType, ResultColumn};
use freshet_common::{ColumnId, Error, Result, value};
use freshet_mysql::Response;
use freshet_planner::{Relation, RelationColumn, mark_caseless};
use freshet_syntax::{Filter, Name};
use futures::{StreamExt, stream};
use sqlparser::ast::{Expr, Ident, Value};

use crate::context::Context;
use crate::read;

pub struct Listing {
    columns: Vec<(String, ColumnType)>,
    caseless: &'static [&'static str],
    /// Each cell as text.
    rows: Vec<Vec<Option<String>>>,
}

/// The cells of a row.
macro_rules! cells {
    ($($value:expr),+ $(,)?) => {
        vec![$($crate::show::listing::ToCell::to_cell(&$value)),+]
    };
}
pub(super) use cells;

pub const NULL: Option<&str> = None;

/// Takes whatever has a text, or an `Option` of that. `Kind` only keeps the two apart.
pub trait ToCell<Kind> {
    fn to_cell(&self) -> Option<String>;
}

impl<T: Display + ?Sized> ToCell<()> for T {
    fn to_cell(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl<T: Display> ToCell<Option<()>> for Option<T> {
    fn to_cell(&self) -> Option<String> {
        self.as_ref().map(T::to_string)
    }
}

impl Listing {
    pub fn new(columns: &[(&str, ColumnType)]) -> Self {
        let columns = columns
            .iter()
            .map(|(name, column_type)| (name.to_string(), *column_type));
        Self {
            columns: columns.collect(),
            caseless: &[],
            rows: Vec::new(),
        }
    }

    pub fn of_text(names: &[&str]) -> Self {
        Self::new(
            &names
                .iter()
                .map(|name| (*name, ColumnType::String))
                .collect::<Vec<_>>(),
        )
    }

    /// Makes comparisons with these columns ignore letter case.
    pub fn ignoring_case_in(self, caseless: &'static [&'static str]) -> Self {
        Self { caseless, ..self }
    }

    pub fn push(&mut self, row: Vec<Option<String>>) {
        assert_eq!(row.len(), self.columns.len());
        self.rows.push(row);
    }

    pub fn into_response(self) -> Result<Response> {
        let batch = self.batch()?;
        let columns = self
            .columns
            .into_iter()
            .map(|(name, column_type)| ResultColumn {
                name,
                origin: None,
                declared: Some(column_type),
                data_type: column_type.arrow(),
                nullable: true,
            });
        Ok(Response::Rows {
            columns: columns.collect(),
            batches: stream::iter([Ok(batch)]).boxed(),
        })
    }

    /// The rows that a SHOW statement's filter keeps. LIKE applies to the first column.
    pub async fn filtered(
        self,
        context: &Context<'_>,
        filter: Option<&Filter>,
    ) -> Result<Response> {
        let condition = match filter {
            None => return self.into_response(),
            Some(Filter::Where(condition)) => (**condition).clone(),
            Some(Filter::Like(pattern)) => Expr::Like {
                negated: false,
                any: false,
                expr: Box::new(Expr::Identifier(Ident::with_quote('`', &self.columns[0].0))),
                pattern: Box::new(Expr::value(Value::SingleQuotedString(pattern.clone()))),
                escape_char: None,
            },
        };
        let query = read::select_all(
            Name {
                database: None,
                name: "shown".to_owned(),
            },
            Some(condition),
        );
        let plan = read::plan_over(context, &query, self.into_relation()?)?;
        Ok(Response::Rows {
            columns: plan.columns().to_vec(),
            batches: plan.execute().await?,
        })
    }

    pub fn into_relation(self) -> Result<Relation> {
        let batch = self.batch()?;
        let provider =
            MemTable::try_new(batch.schema(), vec![vec![batch]]).map_err(Error::internal)?;
        let columns = self
            .columns
            .into_iter()
            .map(|(name, declared)| RelationColumn {
                name,
                declared,
                hidden: false,
            });
        Ok(Relation::Table {
            provider: Arc::new(provider),
            columns: columns.collect(),
        })
    }

    fn batch(&self) -> Result<RecordBatch> {
        let mut fields = Vec::new();
        let mut arrays = Vec::new();
        for (index, (name, column_type)) in self.columns.iter().enumerate() {
            let texts: ArrayRef = Arc::new(StringArray::from_iter(
                self.rows.iter().map(|row| row[index].as_deref()),
            ));
            // Text goes unchecked: a name of 64 characters may have more than 64 bytes.
            arrays.push(match column_type.bytes_max() {
                Some(_) => texts,
                None => value::convert(&texts, &Column::new(ColumnId(0), name, *column_type))?,
            });
            let field = Field::new(name.to_lowercase(), column_type.arrow(), true);
            fields.push(match self.caseless.contains(&name.as_str()) {
                true => mark_caseless(field),
                false => field,
            });
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)
    }
}

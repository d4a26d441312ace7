//! The LIKE and WHERE clauses of SHOW statements.

use freshet_syntax::{QualifiedName, ShowFilter};
use freshet_types::Result;
use sqlparser::ast::{Expr, Ident, Value};

use crate::context::StatementContext;
use crate::listing::Listing;
use crate::read;
use crate::result::StatementResult;

/// Returns the rows that pass a SHOW statement's filter. LIKE applies to the first column.
pub async fn filtered(
    listing: Listing,
    context: &StatementContext<'_>,
    filter: Option<&ShowFilter>,
) -> Result<StatementResult> {
    let condition = match filter {
        None => return listing.into_result(),
        Some(ShowFilter::Where(condition)) => (**condition).clone(),
        Some(ShowFilter::Like(pattern)) => Expr::Like {
            negated: false,
            any: false,
            expr: Box::new(Expr::Identifier(Ident::with_quote(
                '`',
                listing.first_column_name(),
            ))),
            pattern: Box::new(Expr::value(Value::SingleQuotedString(pattern.clone()))),
            escape_char: None,
        },
    };
    let query = read::select_all(
        QualifiedName {
            database: None,
            name: "shown".to_owned(),
        },
        Some(condition),
    );
    let plan = read::plan_over(context, &query, listing.into_relation()?)?;
    Ok(StatementResult::Rows {
        columns: plan.columns().to_vec(),
        batches: plan.execute().await?,
    })
}

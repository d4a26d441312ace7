//! The rows of `INSERT ... VALUES`, as columns of text. Literals never meet the query planner.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringBuilder};
use freshet_common::Result;
use freshet_common::value::to_text;
use freshet_syntax::Cell;
use futures::TryStreamExt;

use super::shape::Shape;
use crate::context::Context;
use crate::read::{self, Purpose};

/// How many expressions one query evaluates. Planning a wider one costs more for each.
const EXPRESSIONS_PER_QUERY: usize = 128;

pub async fn columns(
    context: &mut Context<'_>,
    shape: &Shape,
    rows: &[Vec<Cell>],
) -> Result<Vec<ArrayRef>> {
    let mut computed = evaluate(context, rows).await?.into_iter();
    let mut builders: Vec<_> = (0..shape.width())
        .map(|_| StringBuilder::with_capacity(rows.len(), 0))
        .collect();
    for row in rows {
        for (input, builder) in builders.iter_mut().enumerate() {
            match row.get(input).unwrap_or(&Cell::Default) {
                Cell::Null => builder.append_null(),
                Cell::Default => builder.append_option(shape.default_of(input)),
                Cell::Bool(value) => builder.append_value(if *value { "1" } else { "0" }),
                Cell::Number(text) | Cell::Text(text) => builder.append_value(text),
                Cell::Expr(_) => {
                    builder.append_option(computed.next().expect("each was evaluated"))
                }
            }
        }
    }
    Ok(builders
        .iter_mut()
        .map(|builder| Arc::new(builder.finish()) as ArrayRef)
        .collect())
}

/// The value of each cell that is an expression, in order.
async fn evaluate(context: &mut Context<'_>, rows: &[Vec<Cell>]) -> Result<Vec<Option<String>>> {
    let mut expressions = Vec::new();
    for cell in rows.iter().flatten() {
        if let Cell::Expr(expression) = cell {
            expressions.push(&**expression);
        }
    }
    let mut texts = Vec::new();
    for chunk in expressions.chunks(EXPRESSIONS_PER_QUERY) {
        let query = read::select(chunk.iter().copied().cloned(), Vec::new(), None);
        let mut batches = read::plan(context, &query, Purpose::Write)?
            .execute()
            .await?;
        while let Some(batch) = batches.try_next().await? {
            for column in batch.columns() {
                texts.extend(to_text(column)?.iter().map(|text| text.map(str::to_owned)));
            }
        }
    }
    Ok(texts)
}

//! Turns the rows of `INSERT ... VALUES` into columns of text. Plain literals bypass the planner.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringBuilder};
use freshet_client::write::ColumnList;
use freshet_syntax::AssignedValue;
use freshet_types::value::to_text;
use futures::TryStreamExt;

use crate::context::StatementContext;
use crate::read;
use crate::read::{AttemptResult, QueryPurpose};

/// How many expressions one query evaluates. In a wider query, each costs more to plan.
const EXPRESSIONS_PER_QUERY: usize = 128;

pub async fn columns(
    context: &mut StatementContext<'_>,
    column_list: &ColumnList,
    rows: &[Vec<AssignedValue>],
) -> AttemptResult<Vec<ArrayRef>> {
    let mut computed = evaluate(context, column_list, rows).await?.into_iter();
    let mut builders: Vec<_> = (0..column_list.width())
        .map(|_| StringBuilder::with_capacity(rows.len(), 0))
        .collect();
    for row in rows {
        for (input, builder) in builders.iter_mut().enumerate() {
            match row.get(input).unwrap_or(&AssignedValue::Default) {
                AssignedValue::Number(text) if !needs_normalizing(text, column_list, input) => {
                    builder.append_value(text)
                }
                AssignedValue::Null => builder.append_null(),
                AssignedValue::Default => builder.append_option(column_list.default_of(input)),
                AssignedValue::Bool(value) => builder.append_value(if *value { "1" } else { "0" }),
                AssignedValue::Text(text) => builder.append_value(text),
                AssignedValue::Number(_) | AssignedValue::Expr(_) => {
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

/// Whether a number goes into a text column and is not in its canonical form, like `1.5e0` or
/// `007`. Such a number is evaluated, so that the column gets the text that a SELECT would show.
fn needs_normalizing(number: &str, column_list: &ColumnList, input: usize) -> bool {
    column_list.takes_text(input)
        && (number.contains(['e', 'E'])
            || matches!(
                number.trim_start_matches('-').as_bytes(),
                [b'.', ..] | [b'0', b'0'..=b'9', ..] | [.., b'.']
            ))
}

/// Evaluates each cell that is an expression or needs normalizing, and returns the texts in order.
async fn evaluate(
    context: &mut StatementContext<'_>,
    column_list: &ColumnList,
    rows: &[Vec<AssignedValue>],
) -> AttemptResult<Vec<Option<String>>> {
    let mut expressions = Vec::new();
    for (input, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        if matches!(cell, AssignedValue::Expr(_))
            || matches!(cell, AssignedValue::Number(text) if needs_normalizing(text, column_list, input))
        {
            expressions.push(cell);
        }
    }
    let mut texts = Vec::new();
    for chunk in expressions.chunks(EXPRESSIONS_PER_QUERY) {
        let values = chunk.iter().flat_map(|&cell| cell.clone().into_expr());
        let query = read::select(values, Vec::new(), None);
        let mut batches = read::bind(context, &query, QueryPurpose::Write)?
            .add_to(&mut context.work)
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

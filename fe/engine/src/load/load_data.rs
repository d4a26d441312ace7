//! `LOAD DATA LOCAL INFILE`: a write like INSERT, whose rows come from the client's file.

use std::ops::ControlFlow;

use freshet_load::{
    CsvDialect, CsvFormat, ErrorTolerance, FileDecoder, FileFormat, LoadCounts, TableSink,
};
use freshet_syntax::LoadData;
use freshet_types::Result;
use freshet_types::schema::{DELETE_SIGN, KeyModel, column_position};
use sqlparser::ast::{Expr, visit_expressions_mut};

use super::mapping::LoadColumns;
use crate::context::StatementContext;
use crate::result::StatementResult;
use crate::write::{CatalogPlacement, check_new_keys, finish_write};

pub async fn load_data(
    context: &mut StatementContext<'_>,
    load: &LoadData,
) -> Result<StatementResult> {
    let table = context.names().table(&load.table, None)?.clone();
    let columns = load.fields.iter().filter(|name| !name.starts_with('@'));
    for name in columns.chain(load.assignments.iter().map(|(name, _)| name)) {
        if !name.eq_ignore_ascii_case(DELETE_SIGN) {
            column_position(table.schema(), name, &table.name)?;
        }
    }
    let specification = LoadColumns {
        fields: load.fields.clone(),
        derived: assignments(load),
        is_partial: context.variables.enable_unique_key_partial_update
            && table.schema().model == KeyModel::Unique,
        refuses_new_keys: context.variables.refuses_new_keys,
        ..LoadColumns::default()
    };
    let (mapping, column_list) = specification.plan(&table, &context.environment)?;
    let format = FileFormat::Csv(CsvFormat {
        separator: load.separator.clone().into(),
        line_delimiter: load.line_delimiter.clone().into(),
        line_prefix: load.line_prefix.clone().into(),
        enclose: load.enclose,
        escape: load.escape,
        skip_lines: load.ignored_lines,
        ..CsvFormat::new(CsvDialect::MySql)
    });
    let resources = context.engine.load_resources.clone();
    let decoder = FileDecoder::new(format, mapping, ErrorTolerance::NONE, resources)?;
    let writer = CatalogPlacement::of(context, &table).open(
        load.partitions.as_deref(),
        column_list.write_kind(),
        context.cluster.settings.limits.transaction_timeout,
        context.work.last_lsn,
    )?;

    let (mut sink, mut counts) = (
        TableSink {
            column_list,
            writer,
        },
        LoadCounts::default(),
    );
    let file = context.client.files.open(&load.file).await?;
    decoder
        .run(file, &mut sink, &mut counts, &context.client.execution)
        .await?;
    let based_on = sink
        .column_list
        .new_key_error()
        .map(|_| context.snapshot.clone());
    finish_write(sink.writer, &mut context.work, based_on).await?;
    check_new_keys(context, &sink.column_list).await?;
    let rows = counts.loaded_rows;
    Ok(StatementResult::Done {
        affected_rows: rows,
        info: format!("Records: {rows}  Deleted: 0  Skipped: 0  Warnings: 0"),
    })
}

/// Returns the SET assignments. Each `@variable` that receives a field is quoted, so that it binds
/// to that field and not to a session variable.
fn assignments(load: &LoadData) -> Vec<(String, Expr)> {
    let mut assignments = load.assignments.clone();
    for (_, value) in &mut assignments {
        let _ = visit_expressions_mut(value, |part| {
            if let Expr::Identifier(name) = part
                && load
                    .fields
                    .iter()
                    .any(|field| field.eq_ignore_ascii_case(&name.value))
            {
                name.quote_style = Some('`');
            }
            ControlFlow::<()>::Continue(())
        });
    }
    assignments
}

//! Reading a stream, and noting what a write consumes of it.
//!
//! A batch is fixed by one snapshot, the pin: each partition's window runs from the offset in that
//! snapshot to the head in it. The commit moves the offsets on the condition that they still stand
//! where they were read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use freshet_common::backend::{ScanColumn, Source, Window};
use freshet_common::schema::ColumnType;
use freshet_common::{Result, Tso, bail};
use freshet_meta::{OffsetMove, Position, Stream, Table};
use freshet_planner::Relation;
use freshet_scan::Output;
use freshet_syntax::Read;
use futures::TryStreamExt;

use super::history::require_old_values;
use super::provider::{Columns, TableRead};
use super::resolver::Resolver;
use super::{Purpose, plan_over};
use crate::names::Names;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Changes,
    Snapshot,
    Reset,
}

impl Resolver<'_, '_> {
    pub(super) fn stream(
        &mut self,
        names: Names<'_>,
        stream: &Stream,
        read: &Read,
        partitions: Option<&[String]>,
        tablets: Option<&[u64]>,
    ) -> Result<Relation> {
        let table = names.base_table(stream)?;
        let form = form_of(read, &stream.name)?;
        if tablets.is_some() {
            bail!(
                Unsupported,
                "TABLET is not supported on stream '{}'",
                stream.name
            );
        }
        let consumes = self.purpose == Purpose::Write && form != Form::Snapshot;
        if consumes && !self.context.node.settings.enable_feature_binlog {
            bail!(
                Invalid,
                "Insert plan with Table stream failed. should enable binlog feature in FE config."
            );
        }
        let mut columns = Columns::visible(table.schema(), true);
        match form {
            Form::Changes => add_virtual_columns(&mut columns),
            Form::Snapshot => require_old_values(table, "@snapshot()")?,
            Form::Reset => {}
        }

        let pin = self
            .context
            .earlier
            .pins
            .get(&stream.id)
            .unwrap_or(&self.context.snapshot)
            .clone();
        let mut relation = TableRead::new(&stream.name, table, columns);
        let mut moves = Vec::new();
        let mut pinned = pin.state.table(table.id)?.partitions.clone();
        if partitions.is_some() {
            // The statement uses today's names, which may have changed since the batch was pinned.
            let named = table.select_partitions(partitions)?;
            let bounds: BTreeSet<_> = named.iter().map(|partition| &partition.bounds).collect();
            pinned.retain(|partition| bounds.contains(&partition.bounds));
        }
        for partition in pinned {
            let head = pin.state.head(&partition);
            let from = pin.state.offset(stream.id, partition.id).position;
            let offset = from.tso().unwrap_or(Tso::ZERO);
            let owes_rows = form == Form::Changes && from == Position::OwesInitialRows;
            let source = match form {
                Form::Snapshot => Source::RowsAt(offset),
                Form::Changes if !owes_rows => Source::Changes(
                    Window {
                        after: offset,
                        through: Tso::MAX,
                    },
                    stream.mode,
                ),
                Form::Changes | Form::Reset => Source::Rows { staged: Vec::new() },
            };
            let initial_rows_at = head.filter(|_| owes_rows);
            relation.add(
                &partition,
                self.partition(&pin.state, &partition, |_| source.clone(), initial_rows_at)?,
            );
            moves.push(OffsetMove {
                partition: partition.id,
                from,
                to: Position::caught_up(head),
            });
        }

        let earlier = self.context.earlier;
        let may_pin = earlier.spans_statements && !earlier.pins.contains_key(&stream.id);
        let is_behind = moves.iter().any(|step| step.from.tso() != step.to.tso());
        if self.purpose == Purpose::Select && may_pin && is_behind {
            let records = self.records(table, &moves)?;
            self.unpinned.push((stream.id, records));
        }
        let work = &mut self.context.work;
        if self.purpose == Purpose::Write {
            work.pins.insert(stream.id, pin);
        }
        if consumes {
            let consumed = work.consumed.entry(stream.id).or_default();
            consumed.extend(moves.into_iter().map(|step| (step.partition, step)));
        }
        Ok(relation.into_relation())
    }

    /// A SELECT that finds no records pins nothing, so that a client can poll with autocommit off.
    /// Only the backends can tell: a head also moves for a write that leaves no record, such as one
    /// that loses on the sequence column.
    pub(super) async fn pin_streams_with_records(self) -> Result<()> {
        for (stream, records) in self.unpinned {
            let query = freshet_syntax::parse_query("SELECT 1 FROM records LIMIT 1")?;
            let mut batches = plan_over(self.context, &query, records)?.execute().await?;
            while let Some(batch) = batches.try_next().await? {
                if batch.num_rows() > 0 {
                    let pin = self.context.snapshot.clone();
                    self.context.work.pins.insert(stream, pin);
                }
            }
        }
        Ok(())
    }

    /// The records, or the initial rows, that these moves pass over in the statement's snapshot.
    fn records(&self, table: &Arc<Table>, moves: &[OffsetMove]) -> Result<Relation> {
        let state = &self.context.snapshot.state;
        let starts: BTreeMap<_, _> = moves
            .iter()
            .map(|step| (step.partition, step.from))
            .collect();
        let mut read = TableRead::new(&table.name, table, Columns::visible(table.schema(), false));
        for partition in &state.table(table.id)?.partitions {
            let source = match starts.get(&partition.id) {
                None => continue,
                Some(Position::OwesInitialRows) => Source::Rows { staged: Vec::new() },
                Some(start) => Source::Records(Window {
                    after: start.tso().unwrap_or(Tso::ZERO),
                    through: Tso::MAX,
                }),
            };
            read.add(
                partition,
                self.partition(state, partition, |_| source.clone(), None)?,
            );
        }
        Ok(read.into_relation())
    }
}

fn form_of(read: &Read, stream: &str) -> Result<Form> {
    match read {
        Read::Present => Ok(Form::Changes),
        Read::Form { name, parameters } => {
            let form = match name.as_str() {
                "snapshot" => Form::Snapshot,
                "reset" => Form::Reset,
                _ => bail!(
                    Invalid,
                    "Invalid param type for olap table stream: '{stream}' has no @{name}(), only \
                     @snapshot() and @reset()"
                ),
            };
            if !parameters.is_empty() {
                bail!(Invalid, "@{name} does not accept parameters");
            }
            Ok(form)
        }
        Read::AsOfVersion(_) | Read::AsOfTime(_) => {
            bail!(
                Unsupported,
                "Time travel is not supported on stream '{stream}'; read its base table"
            )
        }
    }
}

fn add_virtual_columns(columns: &mut Columns) {
    columns.add(
        "__DORIS_STREAM_CHANGE_TYPE_COL__",
        ColumnType::String,
        Output::ChangeType,
        true,
    );
    columns.add(
        "__DORIS_STREAM_SEQUENCE_COL__",
        ColumnType::BigInt,
        Output::Stored(ScanColumn::Tso),
        true,
    );
    columns.add(
        "__DORIS_STREAM_LSN_COL__",
        ColumnType::BigInt,
        Output::ChangeLsn,
        true,
    );
}

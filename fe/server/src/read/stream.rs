//! Reading a stream, and noting what a statement consumes of it.
//!
//! A batch is fixed by a [`Pin`]: each partition's window runs from the offset in the pin's snapshot
//! to the head in it, or to the pin's end. The commit moves the offsets on the condition that they
//! still stand where they were read.

use freshet_common::backend::{ScanColumn, Source, Window};
use freshet_common::schema::ColumnType;
use freshet_common::{Result, Tso, bail};
use freshet_meta::{OffsetMove, Position, Stream};
use freshet_planner::Relation;
use freshet_scan::Output;
use freshet_syntax::Read;

use super::Purpose;
use super::history::require_old_values;
use super::next::Next;
use super::pending::Windows;
use super::provider::{Columns, TableRead};
use super::resolver::Resolver;
use crate::access::authorize_consume;
use crate::names::Names;
use crate::transaction::Pin;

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
        let consumes = self.purpose.consumes() && form != Form::Snapshot;
        if consumes {
            authorize_consume(self.context, stream)?;
        }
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

        let (earlier, measured) = (self.context.earlier, &self.context.measured);
        let pinned = earlier
            .pins
            .get(&stream.id)
            .or(measured.get(&stream.id))
            .cloned();
        let is_fixed = pinned.is_some();
        let pin = pinned.unwrap_or_else(|| Pin::whole(self.context.snapshot.clone()));
        if self.purpose != Purpose::Describe {
            check_readable(&pin, stream, form, partitions.is_some())?;
        }
        let named = partitions
            .map(|_| table.select_partitions(partitions))
            .transpose()?;
        let mut windows = Windows::of(&pin.snapshot, stream.id)?;
        windows.narrow(named.as_deref());
        if let Read::Form { parameters, .. } = read
            && form == Form::Changes
        {
            let next = Next::new(stream, named, parameters)?;
            if !is_fixed && self.purpose.runs() {
                self.unmeasured.get_or_insert(next);
            }
        }

        let mut relation = TableRead::new(&stream.name, table, columns);
        let mut moves = Vec::new();
        let (state, through) = (&pin.snapshot.state, pin.end.unwrap_or(Tso::MAX));
        for (partition, from) in &windows.starts {
            let (head, after) = (state.head(partition), from.tso().unwrap_or(Tso::ZERO));
            let owes_rows = *from == Position::OwesInitialRows;
            let mut step = OffsetMove {
                partition: partition.id,
                from: *from,
                to: *from,
            };
            if owes_rows && through < windows.initial_rows_at {
                moves.push(step);
                continue;
            }
            let source = match form {
                Form::Snapshot => Source::RowsAt(after),
                Form::Changes if !owes_rows => {
                    Source::Changes(Window { after, through }, stream.mode)
                }
                Form::Changes | Form::Reset => Source::Rows { staged: Vec::new() },
            };
            let initial_rows_at = head.filter(|_| owes_rows && form == Form::Changes);
            relation.add(
                partition,
                self.partition(state, partition, |_| source.clone(), initial_rows_at)?,
            );
            step.to = Position::caught_up(head.map(|head| head.min(through).max(after)));
            moves.push(step);
        }

        let work = &mut self.context.work;
        if self.purpose.consumes() {
            work.pins.insert(stream.id, pin);
        } else if self.purpose == Purpose::Select
            && earlier.spans_statements
            && !earlier.pins.contains_key(&stream.id)
        {
            self.unpinned.push((stream.id, pin, windows));
        }
        if consumes {
            let consumed = work.consumed.entry(stream.id).or_default();
            consumed.resets |= form == Form::Reset;
            consumed.resets_all |= form == Form::Reset && partitions.is_none();
            (consumed.moves).extend(moves.into_iter().map(|step| (step.partition, step)));
        }
        Ok(relation.into_relation())
    }

    /// A SELECT that finds no records pins nothing, so that a client can poll with autocommit off.
    pub(super) async fn pin_streams_with_records(self) -> Result<()> {
        for (stream, pin, windows) in self.unpinned {
            if windows.have_records(self.context.node).await? {
                self.context.work.pins.insert(stream, pin);
            }
        }
        Ok(())
    }
}

fn check_readable(pin: &Pin, stream: &Stream, form: Form, is_partial: bool) -> Result<()> {
    let name = &stream.name;
    if let Some(reason) = &pin.snapshot.state.stream(stream.id)?.stale
        && (form != Form::Reset || is_partial)
    {
        bail!(
            Invalid,
            "Stream '{name}' is stale. {reason}. Consume all of {name}@reset(), or use ALTER STREAM {name} SEEK"
        );
    }
    if form == Form::Reset && pin.end.is_some() {
        bail!(
            Invalid,
            "{name}@reset() cannot be read along with a batch that @next has shortened"
        );
    }
    Ok(())
}

fn form_of(read: &Read, stream: &str) -> Result<Form> {
    match read {
        Read::Present => Ok(Form::Changes),
        Read::Form { name, parameters } => {
            let form = match name.as_str() {
                "next" => return Ok(Form::Changes),
                "snapshot" => Form::Snapshot,
                "reset" => Form::Reset,
                _ => bail!(
                    Invalid,
                    "Invalid param type for olap table stream: '{stream}' has no @{name}(), only \
                     @next(), @snapshot() and @reset()"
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

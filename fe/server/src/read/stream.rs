//! Reading a stream, and noting what a statement consumes of it.
//!
//! A batch is fixed by a [`Pin`]: each partition's window runs from the offset in the pin's snapshot
//! to the head in it, or to the pin's end. The commit moves the offsets on the condition that they
//! still stand where they were read.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_api::backend::ScanColumn;
use freshet_exec::Output;
use freshet_meta::{Claim, OffsetMove, Partition, Stream, Table};
use freshet_planner::Relation;
use freshet_syntax::Read;
use freshet_types::schema::ColumnType;
use freshet_types::{Result, bail};

use super::Purpose;
use super::batch::{Batch, Form};
use super::history::require_old_values;
use super::next::Next;
use super::pending::Windows;
use super::provider::{Columns, TableRead};
use super::resolver::Resolver;
use crate::access::authorize_consume;
use crate::names::Names;
use crate::transaction::{Consumed, Pin, Redelivery, Transaction};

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
        let hidden = !self.context.variables.show_hidden_columns;
        match form {
            Form::Changes => add_virtual_columns(&mut columns, hidden),
            Form::Snapshot => require_old_values(table, "@snapshot()")?,
            Form::Reset => {}
        }

        let (earlier, measured) = (self.context.earlier, &self.context.measured);
        let fixed = earlier.pins.get(&stream.id).or(measured.get(&stream.id));
        let is_fixed = fixed.is_some();
        let pinned = self.context.work.pins.get(&stream.id).or(fixed).cloned();
        let mut pin = pinned.unwrap_or_else(|| Pin::whole(self.context.snapshot.clone()));
        if self.purpose != Purpose::Describe {
            check_readable(&pin, stream, form, partitions.is_some())?;
        }
        let named = partitions
            .map(|names| self.named_partitions(stream, table, names))
            .transpose()?;
        let mut windows = Windows::of(&pin.snapshot, stream.id)?;
        let overlapping_delivered = match windows.has_delivered() {
            true => windows.overlapping(|partition| windows.delivered(partition).is_some()),
            false => BTreeSet::new(),
        };
        windows.narrow(named.as_deref());
        if let Read::Form { parameters, .. } = read
            && form == Form::Changes
        {
            let next = Next::new(stream, named, parameters, consumes)?;
            if !is_fixed && self.purpose.runs() {
                self.unmeasured.get_or_insert(next);
            }
        }
        let has_consumed = |work: &Transaction| work.consumed.contains_key(&stream.id);
        let is_first_consumer =
            consumes && !has_consumed(earlier) && !has_consumed(&self.context.work);
        if is_first_consumer && form == Form::Changes && !overlapping_delivered.is_empty() {
            pin.redelivery = match windows.has_delivered() {
                true => Redelivery::Only,
                false => Redelivery::Also,
            };
        }

        let state = &pin.snapshot.state;
        let batch = Batch {
            pin: &pin,
            stream: state.stream(stream.id)?,
            table,
            windows: &windows,
            overlapping_delivered: &overlapping_delivered,
        };
        let mut relation = TableRead::new(&stream.name, table, columns);
        let mut moves = Vec::new();
        for ((partition, _), (pieces, step)) in windows.starts.iter().zip(batch.read(form)?) {
            if !pieces.is_empty() {
                relation.add(
                    partition,
                    self.partition(state, table, partition, |_| pieces.clone())?,
                );
            }
            moves.push(step);
        }

        if consumes {
            self.consume(stream, form, partitions, moves)?;
        }
        if self.purpose.consumes() {
            self.context.work.pins.insert(stream.id, pin);
        } else if self.purpose == Purpose::Select
            && earlier.spans_statements
            && !earlier.pins.contains_key(&stream.id)
        {
            self.unpinned.push((stream.id, pin, windows));
        }
        Ok(relation.into_relation())
    }

    /// In the order of their bounds. A dropped partition keeps its name until its deletes are
    /// consumed. A new job cannot use that, since it would fail from then on.
    fn named_partitions(
        &self,
        stream: &Stream,
        table: &Table,
        names: &[String],
    ) -> Result<Vec<Arc<Partition>>> {
        let mut named = Vec::new();
        for name in names {
            match table.partition(name) {
                Ok(partition) => named.push(partition.clone()),
                Err(unknown) => {
                    let retired = self
                        .context
                        .state
                        .retired_ahead_of(stream)
                        .map(|it| &it.partition);
                    let dropped = retired
                        .filter(|it| it.name.eq_ignore_ascii_case(name))
                        .cloned();
                    let dropped: Vec<_> = dropped.collect();
                    if dropped.is_empty() || self.purpose == Purpose::Rehearse {
                        return Err(unknown);
                    }
                    named.extend(dropped);
                }
            }
        }
        named.sort_by(|one, other| one.bounds.cmp(&other.bounds));
        Ok(named)
    }

    fn consume(
        &mut self,
        stream: &Stream,
        form: Form,
        partitions: Option<&[String]>,
        moves: Vec<OffsetMove>,
    ) -> Result<()> {
        let named =
            partitions.map(|names| names.iter().map(|name| name.to_ascii_lowercase()).collect());
        // The commit checks this too, but FOR UPDATE would have sent its rows by then. A job's
        // own rule is in its commit alone.
        if self.purpose.runs() && self.context.client.job.is_none() {
            self.context
                .state
                .check_unowned(&Claim::new(stream, named.clone()))?;
        }
        self.context.work.add_consumed(
            stream.id,
            Consumed {
                moves: moves
                    .into_iter()
                    .map(|step| (step.partition, step))
                    .collect(),
                resets: form == Form::Reset,
                resets_all: form == Form::Reset && partitions.is_none(),
                named,
            },
        );
        Ok(())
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
    if form == Form::Reset && pin.redelivery != Redelivery::None {
        bail!(
            Invalid,
            "{name}@reset() cannot be read along with a batch that is being repeated"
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

/// In Doris's order.
fn add_virtual_columns(columns: &mut Columns, hidden: bool) {
    columns.add(
        "__DORIS_STREAM_SEQUENCE_COL__",
        ColumnType::BigInt,
        Output::Stored(ScanColumn::Tso),
        hidden,
    );
    columns.add(
        "__DORIS_STREAM_CHANGE_TYPE_COL__",
        ColumnType::String,
        Output::ChangeType,
        hidden,
    );
    columns.add(
        "__DORIS_STREAM_LSN_COL__",
        ColumnType::BigInt,
        Output::ChangeLsn,
        hidden,
    );
}

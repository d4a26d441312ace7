//! Reading a stream, and noting what a statement consumes of it.
//!
//! A [`PinnedBatch`] pins the batch. Each partition's TSO range runs from its offset in the pinned
//! snapshot to its head there, or to the batch's end if that is earlier. The commit moves the
//! offsets only if they still stand where they were read.

use std::sync::Arc;

use freshet_api::backend::ScanColumn;
use freshet_cluster::StreamBacklog;
use freshet_exec::ScanOutput;
use freshet_meta::{OffsetMove, Stream, StreamClaim, Table};
use freshet_planner::Relation;
use freshet_syntax::ReadMode;
use freshet_types::partition::Partition;
use freshet_types::schema::ColumnType;
use freshet_types::{Result, bail};

use super::QueryPurpose;
use super::batch::{StreamBatch, StreamReadMode};
use super::history::require_old_values;
use super::next::NextBatch;
use super::provider::{OutputColumns, TableRead};
use super::resolver::TableResolver;
use crate::access::authorize_consume;
use crate::catalog::NameScope;
use crate::transaction::{ConsumedBatch, PinnedBatch, Redelivery};

impl TableResolver<'_> {
    pub(super) fn stream(
        &mut self,
        names: NameScope<'_>,
        stream: &Stream,
        read: &ReadMode,
        partitions: Option<&[String]>,
        tablets: Option<&[u64]>,
    ) -> Result<Relation> {
        let table = names.base_table(stream)?;
        let mode = mode_of(read, &stream.name)?;
        if tablets.is_some() {
            bail!(
                Unsupported,
                "TABLET is not supported on stream '{}'",
                stream.name
            );
        }
        let consumes = self.purpose.consumes() && mode != StreamReadMode::Snapshot;
        if consumes {
            let job = self.context.client.job.as_deref();
            authorize_consume(&self.context.state, &self.context.privileges, job, stream)?;
        }
        if consumes && !self.context.cluster.settings.enable_feature_binlog {
            bail!(
                Invalid,
                "Insert plan with Table stream failed. should enable binlog feature in FE config."
            );
        }
        let mut columns = OutputColumns::visible(table, true);
        let hidden = !self.context.variables.show_hidden_columns;
        match mode {
            StreamReadMode::Changes => add_virtual_columns(&mut columns, hidden),
            StreamReadMode::Snapshot => require_old_values(table, "@snapshot()")?,
            StreamReadMode::Reset => {}
        }

        let (earlier, work) = (self.context.earlier, &self.context.work);
        let pinned_earlier = earlier.streams.pins.get(&stream.id);
        let pinned_earlier = pinned_earlier.or(self.context.next_batches.get(&stream.id));
        let is_pinned_earlier = pinned_earlier.is_some();
        if !is_pinned_earlier {
            self.refresh_first(table.id);
        }
        // This query may have read the stream already, and so may an earlier one of its statement.
        let pinned = self.streams.pins.get(&stream.id);
        let pinned = pinned
            .or(work.streams.pins.get(&stream.id))
            .or(pinned_earlier)
            .cloned();
        let mut pin = pinned.unwrap_or_else(|| PinnedBatch::whole(self.context.snapshot.clone()));
        if self.purpose != QueryPurpose::Describe {
            check_readable(&pin, stream, mode, partitions.is_some())?;
        }
        let named = partitions
            .map(|names| self.named_partitions(stream, table, names))
            .transpose()?;
        let mut backlog = StreamBacklog::of(&pin.snapshot, stream.id)?;
        let overlapping_delivered = backlog.overlapping_delivered();
        if mode != StreamReadMode::Changes && named.is_none() {
            backlog.list_every_partition();
        }
        backlog.narrow(named.as_deref());
        if let ReadMode::Form { parameters, .. } = read
            && mode == StreamReadMode::Changes
        {
            let next = NextBatch::new(stream, named, parameters, consumes)?;
            if !is_pinned_earlier && self.purpose.runs() {
                self.next_batch.get_or_insert(next);
            }
        }
        let has_consumed = [&earlier.streams, &work.streams, &self.streams]
            .iter()
            .any(|reads| reads.consumed.contains_key(&stream.id));
        let is_first_consumer = consumes && !has_consumed;
        if is_first_consumer && mode == StreamReadMode::Changes && !overlapping_delivered.is_empty()
        {
            pin.redelivery = match backlog.has_delivered() {
                true => Redelivery::WholeBatch,
                false => Redelivery::InOtherPartitions,
            };
        }

        let state = &pin.snapshot.state;
        let batch = StreamBatch {
            pin: &pin,
            stream: state.stream(stream.id)?,
            table,
            backlog: &backlog,
            overlapping_delivered: &overlapping_delivered,
        };
        let mut relation = TableRead::new(&stream.name, table, columns);
        let mut moves = Vec::new();
        for ((partition, _), (scans, offset_move)) in backlog.starts.iter().zip(batch.read(mode)?) {
            if !scans.is_empty() {
                relation.add(
                    partition,
                    self.partition(state, table, partition, |_| scans.clone())?,
                );
            }
            moves.push(offset_move);
        }

        if consumes {
            self.consume(stream, mode, partitions, moves)?;
        }
        if self.purpose.consumes() {
            self.streams.pins.insert(stream.id, pin);
        } else if self.purpose == QueryPurpose::Select
            && earlier.spans_statements
            && !earlier.streams.pins.contains_key(&stream.id)
        {
            self.unpinned.push((stream.id, pin, backlog));
        }
        Ok(relation.into_relation())
    }

    /// Looks up the partitions of a PARTITION clause, and sorts them by their bounds. A dropped
    /// partition can still be named until its deletes are consumed. A new job may not name one,
    /// because the job would fail from then on.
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
                        .unconsumed_retired_partitions(stream)
                        .map(|it| &it.partition);
                    let dropped = retired
                        .filter(|it| it.name.eq_ignore_ascii_case(name))
                        .cloned();
                    let dropped: Vec<_> = dropped.collect();
                    if dropped.is_empty() || self.purpose == QueryPurpose::DryRun {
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
        mode: StreamReadMode,
        partitions: Option<&[String]>,
        moves: Vec<OffsetMove>,
    ) -> Result<()> {
        let named =
            partitions.map(|names| names.iter().map(|name| name.to_ascii_lowercase()).collect());
        // The commit checks ownership too, but FOR UPDATE would have sent its rows by then. A job's
        // run is checked only by its commit.
        if self.purpose.runs() && self.context.client.job.is_none() {
            self.context
                .state
                .check_unowned(&StreamClaim::new(stream, named.clone()))?;
        }
        self.streams.add_consumed(
            stream.id,
            ConsumedBatch {
                moves: moves
                    .into_iter()
                    .map(|offset_move| (offset_move.partition, offset_move))
                    .collect(),
                resets: mode == StreamReadMode::Reset,
                resets_all: mode == StreamReadMode::Reset && partitions.is_none(),
                named,
            },
        );
        Ok(())
    }
}

fn check_readable(
    pin: &PinnedBatch,
    stream: &Stream,
    mode: StreamReadMode,
    is_partial: bool,
) -> Result<()> {
    let name = &stream.name;
    if let Some(reason) = &pin.snapshot.state.stream(stream.id)?.stale
        && (mode != StreamReadMode::Reset || is_partial)
    {
        bail!(
            Invalid,
            "Stream '{name}' is stale. {reason}. Consume all of {name}@reset(), or use ALTER STREAM {name} SEEK"
        );
    }
    if mode == StreamReadMode::Reset && pin.end.is_some() {
        bail!(
            Invalid,
            "{name}@reset() cannot be read along with a batch that @next has shortened"
        );
    }
    if mode == StreamReadMode::Reset && pin.redelivery != Redelivery::None {
        bail!(
            Invalid,
            "{name}@reset() cannot be read along with a batch that is being repeated"
        );
    }
    Ok(())
}

fn mode_of(read: &ReadMode, stream: &str) -> Result<StreamReadMode> {
    match read {
        ReadMode::Present => Ok(StreamReadMode::Changes),
        ReadMode::Form { name, parameters } => {
            let mode = match name.as_str() {
                "next" => return Ok(StreamReadMode::Changes),
                "snapshot" => StreamReadMode::Snapshot,
                "reset" => StreamReadMode::Reset,
                _ => bail!(
                    Invalid,
                    "Invalid param type for olap table stream: '{stream}' has no @{name}(), only \
                     @next(), @snapshot() and @reset()"
                ),
            };
            if !parameters.is_empty() {
                bail!(Invalid, "@{name} does not accept parameters");
            }
            Ok(mode)
        }
        ReadMode::AsOfVersion(_) | ReadMode::AsOfTime(_) => {
            bail!(
                Unsupported,
                "Time travel is not supported on stream '{stream}'; read its base table"
            )
        }
    }
}

/// Adds a stream's virtual columns, in the order that Doris has them.
fn add_virtual_columns(columns: &mut OutputColumns, hidden: bool) {
    columns.add(
        "__DORIS_STREAM_SEQUENCE_COL__",
        ColumnType::BigInt,
        ScanOutput::Stored(ScanColumn::Tso),
        hidden,
    );
    columns.add(
        "__DORIS_STREAM_CHANGE_TYPE_COL__",
        ColumnType::String,
        ScanOutput::ChangeType,
        hidden,
    );
    columns.add(
        "__DORIS_STREAM_LSN_COL__",
        ColumnType::BigInt,
        ScanOutput::ChangeLsn,
        hidden,
    );
}

//! Compares the backlog index, and batches that leave partitions out, with the plain computation
//! over every partition.

use std::sync::Arc;

use freshet_types::partition::{Datum, Partition, PartitionBounds, Partitioning};
use freshet_types::{ClusterVersion, ColumnId, PartitionId, StreamId, TableId, TabletId, Tso};
use rand::prelude::*;

use super::{OffsetMove, SeekTarget, Stream, StreamConsumption, StreamPosition};
use crate::state::MetaState;
use crate::state::catalog::{NewPartition, TableDefinition};
use crate::state::command::{MetaCommand, Proposal};
use crate::state::commit::CommitRequest;
use crate::state::ddl::CatalogChange;
use crate::state::fixtures::{self, new_state, partition, write};

const TABLE: TableId = TableId(10);
const STREAMS: [StreamId; 2] = [StreamId(11), StreamId(12)];
const VALUES: i128 = 6;
const OPEN_BATCHES_MAX: usize = 3;

/// Two states that get the same commands, except that the batches for `plain` list every partition.
struct TwinStates {
    sparse: MetaState,
    plain: MetaState,
    random: StdRng,
    last_id: u64,
    /// The batches that have been read and not committed, in both forms.
    open: Vec<[StreamConsumption; 2]>,
}

#[test]
fn a_batch_that_leaves_partitions_out_acts_like_one_that_lists_them() {
    let (mut committed, mut refused_for_unlisted) = (0, 0);
    for seed in 0..100 {
        println!("seed {seed}");
        let mut twins = TwinStates::new(seed);
        for _ in 0..200 {
            if twins.open.len() < twins.random.random_range(1..=OPEN_BATCHES_MAX) {
                twins.step();
            } else {
                let position = twins.random.random_range(0..twins.open.len());
                let batch = twins.open.swap_remove(position);
                let mut listed = batch[0].clone();
                listed.whole_at = None;
                let passes_if_listed = twins.sparse.clone().consume(&listed) == Ok(true);
                match twins.apply_each(batch.map(consuming)) {
                    true => committed += 1,
                    false => refused_for_unlisted += u32::from(passes_if_listed),
                }
            }
            twins.check();
        }
    }
    assert!(committed > 100 && refused_for_unlisted > 0);
}

fn consuming(batch: StreamConsumption) -> MetaCommand {
    MetaCommand::Commit(CommitRequest {
        consumptions: vec![batch],
        ..CommitRequest::default()
    })
}

impl TwinStates {
    fn new(seed: u64) -> Self {
        let state = new_state();
        let like = state.tables[&fixtures::TABLE].clone();
        let stream = Stream::clone(state.streams().next().unwrap());
        let mut twins = Self {
            sparse: state.clone(),
            plain: state,
            random: StdRng::seed_from_u64(seed),
            last_id: 100,
            open: Vec::new(),
        };
        twins.apply(MetaCommand::RaiseVersion(ClusterVersion::V2));
        let definition = TableDefinition {
            partitioning: Partitioning::List {
                columns: vec![ColumnId(0)],
                auto: false,
            },
            ..TableDefinition::clone(&like.definition)
        };
        twins.change(CatalogChange::CreateTable {
            is_hidden: false,
            id: TABLE,
            database: like.database,
            name: "partitioned".into(),
            definition: Arc::new(definition),
        });
        for value in 0..VALUES / 2 {
            twins.add_partition(value);
        }
        for (id, show_initial_rows) in STREAMS.into_iter().zip([false, true]) {
            twins.change(CatalogChange::CreateStream(Arc::new(Stream {
                id,
                name: format!("s{id}"),
                table: TABLE,
                show_initial_rows,
                ..stream.clone()
            })));
        }
        twins
    }

    fn step(&mut self) {
        let stream = STREAMS[self.random.random_range(0..STREAMS.len())];
        let value = self.random.random_range(0..VALUES);
        let found = self.sparse.tables[&TABLE].partition(&format!("p{value}"));
        let Some(chosen) = found.ok().cloned() else {
            return self.add_partition(value);
        };
        match self.random.random_range(0..40) {
            0 => self.change(CatalogChange::DropPartition {
                table: TABLE,
                name: chosen.name.clone(),
                after_lsn: Some(0),
                recycles: false,
            }),
            1 => {
                let partitions = self.new_partition(value);
                self.change(CatalogChange::ReplacePartitions {
                    table: TABLE,
                    partitions,
                    after_lsn: Some(0),
                });
            }
            2 => {
                let back = Tso(self.sparse.last_tso().0 - self.random.random_range(0..10));
                self.change(CatalogChange::SeekStream(stream, SeekTarget::Version(back)));
            }
            3 => {
                self.sparse.backlog_index = Default::default();
                self.sparse.rebuild_indexes();
            }
            4 => {
                let batch = self.read_whole(stream);
                self.apply_each(batch.map(|it| MetaCommand::RecordDelivery(vec![it])));
            }
            5..15 => self.open.push(self.read_whole(stream)),
            15..20 => {
                let batch = self.batch(stream, [&chosen]);
                self.open.push([batch.clone(), batch]);
            }
            _ => {
                let mut commit = write(&[1, 2]);
                commit.writes[0].fragments[0].0 = chosen.tablets[0];
                // A consumer may write to the table that it reads.
                if self.random.random_bool(0.2) {
                    commit.consumptions = vec![self.batch(stream, [&chosen])];
                }
                self.apply(MetaCommand::Commit(commit));
            }
        }
    }

    fn check(&self) {
        let (state, table) = (&self.sparse, &self.sparse.tables[&TABLE]);
        for id in STREAMS {
            let all = table.partitions.iter();
            let behind = all.filter(|partition| !state.is_caught_up(id, partition));
            assert_eq!(state.partitions_behind(id, table), Vec::from_iter(behind));

            let offsets = state.offsets_of(id);
            let retired = offsets.filter_map(|(it, _)| state.retired_partition(TABLE, it));
            assert!(retired.eq(state.unconsumed_retired_partitions(&state.streams[&id])));

            let shown = |state: &MetaState| {
                let progress = state.stream_progress(&state.streams[&id]).into_iter();
                let rows = progress.map(|it| {
                    // A SEEK back past a removal forgets whether that partition was consumed.
                    let is_retired =
                        |it: &Arc<Partition>| state.retired_partition(TABLE, it.id).is_some();
                    let is_known = !it.partitions.iter().any(is_retired);
                    (it.name, it.offset, is_known && it.consumed_by.is_some())
                });
                rows.collect::<Vec<_>>()
            };
            assert_eq!(shown(state), shown(&self.plain));
        }
    }

    fn read_whole(&self, id: StreamId) -> [StreamConsumption; 2] {
        let (state, table) = (&self.sparse, &self.sparse.tables[&TABLE]);
        let retired = state.unconsumed_retired_partitions(&state.streams[&id]);
        let retired: Vec<_> = retired.map(|it| &it.partition).collect();
        let behind = state.partitions_behind(id, table).into_iter();
        let mut sparse = self.batch(id, behind.chain(retired.clone()));
        sparse.whole_at = Some(state.last_tso());
        [
            sparse,
            self.batch(id, table.partitions.iter().chain(retired)),
        ]
    }

    /// A batch that takes these partitions to their heads.
    fn batch<'a>(
        &self,
        stream: StreamId,
        partitions: impl IntoIterator<Item = &'a Arc<Partition>>,
    ) -> StreamConsumption {
        let moves = partitions.into_iter().map(|partition| OffsetMove {
            partition: partition.id,
            from: self.sparse.offset(stream, partition.id).position,
            to: StreamPosition::caught_up(self.sparse.head(partition)),
        });
        StreamConsumption {
            stream,
            generation: self.sparse.streams[&stream].generation,
            moves: moves.collect(),
            whole_at: None,
            resets: false,
            resets_all: false,
            named: None,
        }
    }

    fn new_partition(&mut self, value: i128) -> Vec<NewPartition> {
        self.last_id += 2;
        let mut new = partition(PartitionId(self.last_id - 1), TabletId(self.last_id));
        new[0].name = format!("p{value}");
        new[0].bounds = PartitionBounds::List(vec![vec![Datum::Number(value)]]);
        new
    }

    fn add_partition(&mut self, value: i128) {
        let partitions = self.new_partition(value);
        self.change(CatalogChange::AddPartitions {
            table: TABLE,
            partitions,
        });
    }

    fn change(&mut self, change: CatalogChange) {
        assert!(self.apply(MetaCommand::Commit(CommitRequest {
            changes: vec![change],
            ..CommitRequest::default()
        })));
    }

    fn apply(&mut self, command: MetaCommand) -> bool {
        self.apply_each([command.clone(), command])
    }

    /// Applies one command to each state, and returns whether they took effect. They must agree.
    fn apply_each(&mut self, [sparse, plain]: [MetaCommand; 2]) -> bool {
        let before = self.sparse.last_tso();
        for (state, command) in [(&mut self.sparse, sparse), (&mut self.plain, plain)] {
            let clock = Tso::ZERO;
            let _ = state.apply(&Proposal { clock, command });
        }
        assert_eq!(self.sparse.last_tso(), self.plain.last_tso());
        self.sparse.last_tso() > before
    }
}

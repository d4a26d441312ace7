//! The hazards that SQL cannot easily reach.

use freshet_api::backend::ChangeMode;
use freshet_types::partition::{Bounds, Partitioning};
use freshet_types::schema::{Column, ColumnType, KeyModel, Recording, TableSchema};
use freshet_types::{ColumnId, ErrorKind, ReplicaId};

use super::*;

const DATABASE: DatabaseId = DatabaseId(1);
pub(super) const TABLE: TableId = TableId(2);
const PARTITION: PartitionId = PartitionId(3);
pub(super) const TABLET: TabletId = TabletId(4);
const STREAM: StreamId = StreamId(5);

fn partition(id: PartitionId, tablet: TabletId) -> Vec<NewPartition> {
    let replica = |n| Replica {
        id: ReplicaId(n),
        backend: BackendId(n),
    };
    vec![NewPartition {
        id,
        name: "t".into(),
        bounds: Bounds::All,
        tablets: vec![(tablet, (1..=3).map(replica).collect())],
    }]
}

/// A table with one tablet on three backends, and a stream on it.
pub(crate) fn set_up() -> Vec<Command> {
    let schema = TableSchema {
        model: KeyModel::Duplicate,
        columns: vec![Column::new(ColumnId(0), "k", ColumnType::Int)],
        key_count: 1,
        sequence: None,
        recording: Recording::Records,
    };
    let definition = Arc::new(Definition {
        schema: Arc::new(schema),
        next_column: ColumnId(1),
        partitioning: Partitioning::None,
        hashed: Vec::new(),
        buckets: 1,
        replicas: 3,
        default_replicas: false,
        replicas_before_restore: None,
        merge_on_write: true,
        binlog: BinlogProperties::default(),
        comment: String::new(),
        inert_properties: Default::default(),
    });
    let stream = Stream {
        id: STREAM,
        database: DATABASE,
        name: "s".into(),
        table: TABLE,
        mode: ChangeMode::Detail,
        show_initial_rows: false,
        stale_on_truncate: false,
        on_truncate: None,
        is_recycled: false,
        comment: String::new(),
        generation: 0,
        stale: None,
    };
    let changes = vec![
        Change::CreateDatabase {
            id: DATABASE,
            name: "d".into(),
        },
        Change::CreateTable {
            id: TABLE,
            database: DATABASE,
            name: "t".into(),
            definition,
        },
        Change::AddPartitions {
            table: TABLE,
            partitions: partition(PARTITION, TABLET),
        },
        Change::CreateStream(Arc::new(stream)),
    ];
    let register = |n| Command::RegisterBackend {
        id: BackendId(n),
        address: BackendAddress {
            host: "be".into(),
            rpc_port: 1,
            http_port: 2,
        },
    };
    let create = Command::Commit(Commit {
        changes,
        ..Commit::default()
    });
    (1..=3).map(register).chain([create]).collect()
}

pub(crate) fn write(holders: &[u64]) -> Commit {
    let write = StagedWrite {
        id: WriteId(7),
        deadline: Tso::MAX,
        shares: vec![(TABLET, holders.iter().copied().map(ReplicaId).collect())],
    };
    Commit {
        writes: vec![write],
        ..Commit::default()
    }
}

pub(super) fn consume(through: Tso) -> Commit {
    let step = OffsetMove {
        partition: PARTITION,
        from: Position::Start,
        to: Position::At(through),
    };
    let consumptions = vec![Consumption {
        stream: STREAM,
        generation: 0,
        moves: vec![step],
        resets: false,
        resets_all: false,
        named: None,
    }];
    Commit {
        consumptions,
        ..Commit::default()
    }
}

pub(super) fn new_state() -> State {
    let mut state = State::default();
    for command in set_up() {
        state
            .apply(&Proposal {
                clock: Tso(1000),
                command,
            })
            .unwrap();
    }
    state
}

pub(super) fn accepted(state: &mut State, commit: Commit) -> Tso {
    match state.apply(&Proposal {
        clock: Tso::ZERO,
        command: Command::Commit(commit),
    }) {
        Ok(Outcome::Applied(tso)) => tso,
        other => panic!("{other:?}"),
    }
}

fn refused(state: &State, commit: Commit) -> Result<Outcome, ErrorKind> {
    let mut after = state.clone();
    let outcome = after.apply(&Proposal {
        clock: Tso::ZERO,
        command: Command::Commit(commit),
    });
    assert_eq!(after, *state);
    outcome.map_err(|error| error.kind)
}

#[test]
fn tsos_rise_when_the_clock_goes_back() {
    let mut state = new_state();
    let before = state.last_tso();
    assert_eq!(accepted(&mut state, write(&[1, 2])), before.next());
}

#[test]
fn a_write_needs_a_majority_its_deadline_and_its_versions() {
    let mut state = new_state();
    assert_eq!(refused(&state, write(&[1, 9])), Ok(Outcome::ReplicasMoved));

    let mut late = write(&[1, 2]);
    late.writes[0].deadline = state.last_tso();
    assert_eq!(refused(&state, late), Err(ErrorKind::LimitExceeded));

    let conditional = Commit {
        required_versions: vec![(TABLET, Tso::ZERO)],
        ..write(&[1, 2])
    };
    accepted(&mut state, conditional.clone());
    assert_eq!(refused(&state, conditional), Ok(Outcome::Overtaken));
}

#[test]
fn a_batch_is_consumed_once_even_if_its_partition_is_then_truncated() {
    let mut state = new_state();
    let head = accepted(&mut state, write(&[1, 2]));
    accepted(&mut state, consume(head));
    assert_eq!(refused(&state, consume(head)), Err(ErrorKind::Conflict));

    let partitions = partition(PartitionId(8), TabletId(9));
    let changes = vec![Change::ReplacePartitions {
        table: TABLE,
        partitions,
        after_lsn: None,
    }];
    accepted(
        &mut state,
        Commit {
            changes,
            ..Commit::default()
        },
    );
    assert_eq!(
        refused(&state, consume(head)),
        Ok(Outcome::PartitionDropped)
    );
    assert_eq!(
        refused(&state, write(&[1, 2])),
        Ok(Outcome::PartitionDropped)
    );
}

#[test]
fn the_feed_chains_versions_and_refuses_a_backend_that_lost_durable_commits() {
    let mut state = new_state();
    let first = accepted(&mut state, write(&[1, 2]));
    let second = accepted(&mut state, write(&[1, 2]));
    let backend = BackendId(3);
    let entries = state.feed_after(backend, Tso::ZERO).unwrap().entries;
    let chain = entries.iter().cloned().map(|mut entry| {
        let commit = &entry.take_commits()[0];
        (commit.previous, entry.tso, commit.schema.is_some())
    });
    assert_eq!(
        Vec::from_iter(chain),
        [(Tso::ZERO, first, true), (first, second, false)]
    );

    let command = Command::ForgetFeed {
        backend,
        through: first,
    };
    state
        .apply(&Proposal {
            clock: Tso::ZERO,
            command,
        })
        .unwrap();
    assert_eq!(
        state.feed_after(backend, first).unwrap().entries,
        entries[1..]
    );
    let lost = state.feed_after(backend, Tso::ZERO).unwrap_err();
    assert_eq!(lost.kind, ErrorKind::Damaged);
}

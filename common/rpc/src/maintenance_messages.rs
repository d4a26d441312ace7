//! The requests of retention and compaction, to and from their protobuf messages.

use freshet_api::backend::{Compaction, Weighing, Weight};
use freshet_proto as proto;
use freshet_types::{TabletId, Tso, Window};

pub fn encode_weighing(weighing: Weighing) -> proto::WeighRequest {
    proto::WeighRequest {
        tablet: weighing.tablet.0,
        version: weighing.version.0,
        after: weighing.window.after.0,
        through: weighing.window.through.0,
        listed_bytes: weighing.listed_bytes,
    }
}

pub fn decode_weighing(message: proto::WeighRequest) -> Weighing {
    Weighing {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        window: Window {
            after: Tso(message.after),
            through: Tso(message.through),
        },
        listed_bytes: message.listed_bytes,
    }
}

pub fn encode_weight(weight: Weight) -> proto::Weight {
    let (first, last) = weight.commits.map(|(a, b)| (a.0, b.0)).unzip();
    let commit = |(tso, bytes): (Tso, u64)| proto::weight::Commit { tso: tso.0, bytes };
    proto::Weight {
        first,
        last,
        bytes: weight.bytes,
        oldest: weight.oldest.into_iter().map(commit).collect(),
    }
}

pub fn decode_weight(message: proto::Weight) -> Weight {
    let commit = |commit: proto::weight::Commit| (Tso(commit.tso), commit.bytes);
    Weight {
        commits: message.first.map(Tso).zip(message.last.map(Tso)),
        bytes: message.bytes,
        oldest: message.oldest.into_iter().map(commit).collect(),
    }
}

pub fn encode_compaction(compaction: Compaction) -> proto::CompactRequest {
    proto::CompactRequest {
        tablets: compaction.tablets.iter().map(|tablet| tablet.0).collect(),
        after: compaction.after.0,
        oldest_snapshot: compaction.oldest_snapshot.0,
    }
}

pub fn decode_compaction(message: proto::CompactRequest) -> Compaction {
    Compaction {
        tablets: message.tablets.into_iter().map(TabletId).collect(),
        after: Tso(message.after),
        oldest_snapshot: Tso(message.oldest_snapshot),
    }
}

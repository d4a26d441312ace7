//! Converts the requests of retention and compaction to and from protobuf.

use freshet_api::backend::{BinlogSize, BinlogSizeRequest, CompactionGoal, CompactionRequest};
use freshet_proto as proto;
use freshet_types::{TabletId, Tso, TsoRange};

pub fn encode_size_request(request: BinlogSizeRequest) -> proto::BinlogSizeRequest {
    proto::BinlogSizeRequest {
        tablet: request.tablet.0,
        version: request.version.0,
        after: request.range.after.0,
        through: request.range.through.0,
        listed_bytes: request.listed_bytes,
    }
}

pub fn decode_size_request(message: proto::BinlogSizeRequest) -> BinlogSizeRequest {
    BinlogSizeRequest {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        range: TsoRange {
            after: Tso(message.after),
            through: Tso(message.through),
        },
        listed_bytes: message.listed_bytes,
    }
}

pub fn encode_binlog_size(size: BinlogSize) -> proto::BinlogSize {
    let (first, last) = size.commits.map(|(a, b)| (a.0, b.0)).unzip();
    let commit = |(tso, bytes): (Tso, u64)| proto::binlog_size::Commit { tso: tso.0, bytes };
    proto::BinlogSize {
        first,
        last,
        bytes: size.bytes,
        oldest: size.oldest.into_iter().map(commit).collect(),
    }
}

pub fn decode_binlog_size(message: proto::BinlogSize) -> BinlogSize {
    let commit = |commit: proto::binlog_size::Commit| (Tso(commit.tso), commit.bytes);
    BinlogSize {
        commits: message.first.map(Tso).zip(message.last.map(Tso)),
        bytes: message.bytes,
        oldest: message.oldest.into_iter().map(commit).collect(),
    }
}

pub fn encode_compaction(compaction: CompactionRequest) -> proto::CompactRequest {
    proto::CompactRequest {
        tablets: compaction.tablets.iter().map(|tablet| tablet.0).collect(),
        only_indexes: compaction.goal == CompactionGoal::Indexed,
        after: compaction.after.0,
        oldest_snapshot: compaction.oldest_snapshot.0,
    }
}

pub fn decode_compaction(message: proto::CompactRequest) -> CompactionRequest {
    CompactionRequest {
        tablets: message.tablets.into_iter().map(TabletId).collect(),
        goal: match message.only_indexes {
            true => CompactionGoal::Indexed,
            false => CompactionGoal::Compressed,
        },
        after: Tso(message.after),
        oldest_snapshot: Tso(message.oldest_snapshot),
    }
}

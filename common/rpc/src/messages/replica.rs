//! Converts fetches, replica reports and replica checksums to and from protobuf.

use freshet_api::backend::{
    Audit, Cut, Digest, Health, Lack, PreparedShare, ReplicaReport, Report, Sum,
};
use freshet_proto as proto;
use freshet_types::{Error, ErrorKind, Result, TabletId, Tso, WriteId};
use proto::fetch_request::Missing as MissingMessage;

use crate::encoding::{decode, decode_writes, encode, encode_writes, required};

pub fn encode_fetch(tablet: TabletId, missing: &Lack) -> proto::FetchRequest {
    let missing = match missing {
        Lack::Writes(writes) => MissingMessage::Writes(proto::Writes {
            ids: encode_writes(writes),
        }),
        Lack::Version(version) => MissingMessage::Version(version.0),
        Lack::Cut(snapshot) => MissingMessage::Snapshot(proto::TabletSnapshot {
            version: snapshot.version.0,
            schema: encode(&snapshot.schema),
            purged: snapshot.cleaned.0,
        }),
    };
    proto::FetchRequest {
        tablet: tablet.0,
        missing: Some(missing),
    }
}

pub fn decode_fetch(message: proto::FetchRequest) -> Result<(TabletId, Lack)> {
    let missing = match required(message.missing)? {
        MissingMessage::Writes(writes) => Lack::Writes(decode_writes(writes.ids)),
        MissingMessage::Version(version) => Lack::Version(Tso(version)),
        MissingMessage::Snapshot(snapshot) => Lack::Cut(Cut {
            version: Tso(snapshot.version),
            schema: decode(&snapshot.schema)?,
            cleaned: Tso(snapshot.purged),
        }),
    };
    Ok((TabletId(message.tablet), missing))
}

pub fn encode_prepared(fragments: Vec<PreparedShare>) -> proto::PreparedFragments {
    let fragment = |fragment: PreparedShare| proto::prepared_fragments::Fragment {
        write: fragment.write.0,
        tablet: fragment.tablet.0,
        deadline: fragment.deadline.0,
    };
    let fragments = fragments.into_iter().map(fragment).collect();
    proto::PreparedFragments { fragments }
}

pub fn decode_prepared(message: proto::PreparedFragments) -> Vec<PreparedShare> {
    let fragment = |fragment: proto::prepared_fragments::Fragment| PreparedShare {
        write: WriteId(fragment.write),
        tablet: TabletId(fragment.tablet),
        deadline: Tso(fragment.deadline),
    };
    message.fragments.into_iter().map(fragment).collect()
}

pub fn encode_report(report: Report) -> proto::ReportReply {
    let replica = |replica: ReplicaReport| proto::ReplicaReport {
        tablet: replica.tablet.0,
        is_behind: replica.health == Health::Behind,
        damage: match replica.health {
            Health::Damaged(cause) => Some(cause.message),
            Health::Sound | Health::Behind => None,
        },
        version: replica.version.0,
        saved_version: replica.saved_version.0,
        saved_claim: replica.saved_claim.0,
        rows: replica.rows,
        bytes: replica.bytes,
        binlog_bytes: replica.binlog_bytes,
    };
    proto::ReportReply {
        is_full: report.is_full,
        replicas: report.replicas.into_iter().map(replica).collect(),
    }
}

pub fn decode_report(message: proto::ReportReply) -> Report {
    let replica = |replica: proto::ReplicaReport| ReplicaReport {
        tablet: TabletId(replica.tablet),
        health: match replica.damage {
            Some(message) => Health::Damaged(Error::new(ErrorKind::Damaged, message)),
            None if replica.is_behind => Health::Behind,
            None => Health::Sound,
        },
        version: Tso(replica.version),
        saved_version: Tso(replica.saved_version),
        saved_claim: Tso(replica.saved_claim),
        rows: replica.rows,
        bytes: replica.bytes,
        binlog_bytes: replica.binlog_bytes,
    };
    Report {
        is_full: message.is_full,
        replicas: message.replicas.into_iter().map(replica).collect(),
    }
}

pub fn encode_checksum_request(request: &Audit) -> proto::ChecksumRequest {
    proto::ChecksumRequest {
        tablet: request.tablet.0,
        version: request.version.0,
        schema: encode(&request.schema),
        records_after: request.records_after.0,
    }
}

pub fn decode_checksum_request(message: proto::ChecksumRequest) -> Result<Audit> {
    Ok(Audit {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        schema: decode(&message.schema)?,
        records_after: Tso(message.records_after),
    })
}

pub fn encode_checksum(Digest { rows, records }: Digest) -> proto::ReplicaChecksum {
    proto::ReplicaChecksum {
        rows: rows.count,
        rows_hash: rows.hash,
        records: records.count,
        records_hash: records.hash,
    }
}

pub fn decode_checksum(message: proto::ReplicaChecksum) -> Digest {
    let sum = |count, hash| Sum { count, hash };
    Digest {
        rows: sum(message.rows, message.rows_hash),
        records: sum(message.records, message.records_hash),
    }
}

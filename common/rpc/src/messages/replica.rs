//! Converts fetches, replica reports and replica checksums to and from protobuf.

use freshet_api::backend::{
    BackendReport, ChecksumRequest, CountAndHash, MissingData, PreparedFragment, ReplicaChecksum,
    ReplicaHealth, ReplicaReport, TabletSnapshot,
};
use freshet_proto as proto;
use freshet_types::{Error, ErrorKind, Result, TabletId, Tso, WriteId};
use proto::fetch_request::Missing as MissingMessage;

use crate::encoding::{decode, decode_writes, encode, encode_writes, required};

pub fn encode_fetch(tablet: TabletId, missing: &MissingData) -> proto::FetchRequest {
    let missing = match missing {
        MissingData::Writes(writes) => MissingMessage::Writes(proto::Writes {
            ids: encode_writes(writes),
            ..Default::default()
        }),
        MissingData::Version(version) => MissingMessage::Version(version.0),
        MissingData::Snapshot(snapshot) => MissingMessage::Snapshot(proto::TabletSnapshot {
            version: snapshot.version.0,
            schema: encode(&snapshot.schema),
            purged: snapshot.purged.0,
        }),
    };
    proto::FetchRequest {
        tablet: tablet.0,
        missing: Some(missing),
    }
}

pub fn decode_fetch(message: proto::FetchRequest) -> Result<(TabletId, MissingData)> {
    let missing = match required(message.missing)? {
        MissingMessage::Writes(writes) => MissingData::Writes(decode_writes(writes.ids)),
        MissingMessage::Version(version) => MissingData::Version(Tso(version)),
        MissingMessage::Snapshot(snapshot) => MissingData::Snapshot(TabletSnapshot {
            version: Tso(snapshot.version),
            schema: decode(&snapshot.schema)?,
            purged: Tso(snapshot.purged),
        }),
    };
    Ok((TabletId(message.tablet), missing))
}

pub fn encode_prepared(fragments: Vec<PreparedFragment>) -> proto::PreparedFragments {
    let fragment = |fragment: PreparedFragment| proto::prepared_fragments::Fragment {
        write: fragment.write.0,
        tablet: fragment.tablet.0,
        deadline: fragment.deadline.0,
    };
    let fragments = fragments.into_iter().map(fragment).collect();
    proto::PreparedFragments { fragments }
}

pub fn decode_prepared(message: proto::PreparedFragments) -> Vec<PreparedFragment> {
    let fragment = |fragment: proto::prepared_fragments::Fragment| PreparedFragment {
        write: WriteId(fragment.write),
        tablet: TabletId(fragment.tablet),
        deadline: Tso(fragment.deadline),
    };
    message.fragments.into_iter().map(fragment).collect()
}

pub fn encode_report(report: BackendReport) -> proto::ReportReply {
    let replica = |replica: ReplicaReport| proto::ReplicaReport {
        tablet: replica.tablet.0,
        is_behind: replica.health == ReplicaHealth::Stalled,
        damage: match replica.health {
            ReplicaHealth::Damaged(cause) => Some(cause.message),
            ReplicaHealth::Healthy | ReplicaHealth::Stalled => None,
        },
        version: replica.version.0,
        saved_version: replica.saved_version.0,
        saved_assigned_at: replica.saved_assigned_at.0,
        rows: replica.rows,
        bytes: replica.bytes,
        binlog_bytes: replica.binlog_bytes,
    };
    proto::ReportReply {
        is_full: report.is_full,
        replicas: report.replicas.into_iter().map(replica).collect(),
    }
}

pub fn decode_report(message: proto::ReportReply) -> BackendReport {
    let replica = |replica: proto::ReplicaReport| ReplicaReport {
        tablet: TabletId(replica.tablet),
        health: match replica.damage {
            Some(message) => ReplicaHealth::Damaged(Error::new(ErrorKind::Damaged, message)),
            None if replica.is_behind => ReplicaHealth::Stalled,
            None => ReplicaHealth::Healthy,
        },
        version: Tso(replica.version),
        saved_version: Tso(replica.saved_version),
        saved_assigned_at: Tso(replica.saved_assigned_at),
        rows: replica.rows,
        bytes: replica.bytes,
        binlog_bytes: replica.binlog_bytes,
    };
    BackendReport {
        is_full: message.is_full,
        replicas: message.replicas.into_iter().map(replica).collect(),
    }
}

pub fn encode_checksum_request(request: &ChecksumRequest) -> proto::ChecksumRequest {
    proto::ChecksumRequest {
        tablet: request.tablet.0,
        version: request.version.0,
        schema: encode(&request.schema),
        records_after: request.records_after.0,
    }
}

pub fn decode_checksum_request(message: proto::ChecksumRequest) -> Result<ChecksumRequest> {
    Ok(ChecksumRequest {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        schema: decode(&message.schema)?,
        records_after: Tso(message.records_after),
    })
}

pub fn encode_checksum(
    ReplicaChecksum { rows, records }: ReplicaChecksum,
) -> proto::ReplicaChecksum {
    proto::ReplicaChecksum {
        rows: rows.count,
        rows_hash: rows.hash,
        records: records.count,
        records_hash: records.hash,
    }
}

pub fn decode_checksum(message: proto::ReplicaChecksum) -> ReplicaChecksum {
    let sum = |count, hash| CountAndHash { count, hash };
    ReplicaChecksum {
        rows: sum(message.rows, message.rows_hash),
        records: sum(message.records, message.records_hash),
    }
}

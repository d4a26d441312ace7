//! What backends ask and tell about replicas, to and from their protobuf messages.

use freshet_api::backend::{
    Audit, Cut, Digest, Health, Lack, PreparedShare, ReplicaReport, Report, Sum,
};
use freshet_proto as proto;
use freshet_types::{Error, ErrorKind, Result, TabletId, Tso, WriteId};
use proto::fetch_request::Lack as LackMessage;

use crate::encoding::{decode, decode_writes, encode, encode_writes, required};

pub fn encode_fetch(tablet: TabletId, lack: &Lack) -> proto::FetchRequest {
    let lack = match lack {
        Lack::Writes(writes) => LackMessage::Writes(proto::Writes {
            ids: encode_writes(writes),
        }),
        Lack::Version(version) => LackMessage::Version(version.0),
        Lack::Cut(cut) => LackMessage::Cut(proto::Cut {
            version: cut.version.0,
            schema: encode(&cut.schema),
            cleaned: cut.cleaned.0,
        }),
    };
    proto::FetchRequest {
        tablet: tablet.0,
        lack: Some(lack),
    }
}

pub fn decode_fetch(message: proto::FetchRequest) -> Result<(TabletId, Lack)> {
    let lack = match required(message.lack)? {
        LackMessage::Writes(writes) => Lack::Writes(decode_writes(writes.ids)),
        LackMessage::Version(version) => Lack::Version(Tso(version)),
        LackMessage::Cut(cut) => Lack::Cut(Cut {
            version: Tso(cut.version),
            schema: decode(&cut.schema)?,
            cleaned: Tso(cut.cleaned),
        }),
    };
    Ok((TabletId(message.tablet), lack))
}

pub fn encode_shares(shares: Vec<PreparedShare>) -> proto::PreparedShares {
    let share = |share: PreparedShare| proto::prepared_shares::Share {
        write: share.write.0,
        tablet: share.tablet.0,
        deadline: share.deadline.0,
    };
    let shares = shares.into_iter().map(share).collect();
    proto::PreparedShares { shares }
}

pub fn decode_shares(message: proto::PreparedShares) -> Vec<PreparedShare> {
    let share = |share: proto::prepared_shares::Share| PreparedShare {
        write: WriteId(share.write),
        tablet: TabletId(share.tablet),
        deadline: Tso(share.deadline),
    };
    message.shares.into_iter().map(share).collect()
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

pub fn encode_audit(audit: &Audit) -> proto::AuditRequest {
    proto::AuditRequest {
        tablet: audit.tablet.0,
        version: audit.version.0,
        schema: encode(&audit.schema),
        records_after: audit.records_after.0,
    }
}

pub fn decode_audit(message: proto::AuditRequest) -> Result<Audit> {
    Ok(Audit {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        schema: decode(&message.schema)?,
        records_after: Tso(message.records_after),
    })
}

pub fn encode_digest(Digest { rows, records }: Digest) -> proto::Digest {
    proto::Digest {
        rows: rows.count,
        rows_hash: rows.hash,
        records: records.count,
        records_hash: records.hash,
    }
}

pub fn decode_digest(message: proto::Digest) -> Digest {
    let sum = |count, hash| Sum { count, hash };
    Digest {
        rows: sum(message.rows, message.rows_hash),
        records: sum(message.records, message.records_hash),
    }
}

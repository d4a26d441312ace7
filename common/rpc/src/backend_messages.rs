//! The backend's requests, to and from their protobuf messages.

use freshet_api::backend::{
    Census, ChangeMode, Check, Condition, Count, Scan, ScanColumn, Source, StagePart, Tally, Write,
    WriteKind,
};
use freshet_proto as proto;
use freshet_types::{ColumnId, Result, TabletId, Tso, Window, WriteId, bail};
use proto::check_request::Condition as ConditionMessage;
use proto::scan_column::Kind as ColumnKind;
use proto::scan_request::Source as SourceMessage;
use proto::stage_request::Part;
use proto::write_header::Kind;

use crate::encoding::{
    decode, decode_batch, decode_writes, encode, encode_batch, encode_writes, required,
};

pub fn encode_header(write: &Write) -> proto::StageRequest {
    let (kind, given) = match &write.kind {
        WriteKind::Rows => (Kind::Rows, Vec::new()),
        WriteKind::Partial { given } => (Kind::Partial, given.iter().map(|id| id.0).collect()),
        WriteKind::Removal => (Kind::Removal, Vec::new()),
    };
    let header = proto::WriteHeader {
        id: write.id.0,
        deadline: write.deadline.0,
        schema: encode(&write.schema),
        kind: kind.into(),
        given,
    };
    proto::StageRequest {
        part: Some(Part::Header(header)),
    }
}

pub fn decode_header(message: proto::StageRequest) -> Result<Write> {
    let Some(Part::Header(header)) = message.part else {
        bail!(Invalid, "a staged write must start with its header");
    };
    let kind = match required(Kind::try_from(header.kind).ok())? {
        Kind::Rows => WriteKind::Rows,
        Kind::Partial => WriteKind::Partial {
            given: header.given.into_iter().map(ColumnId).collect(),
        },
        Kind::Removal => WriteKind::Removal,
    };
    Ok(Write {
        id: WriteId(header.id),
        deadline: Tso(header.deadline),
        schema: decode(&header.schema)?,
        kind,
    })
}

pub fn encode_part(part: StagePart) -> proto::StageRequest {
    let part = match part {
        StagePart::Rows { tablet, batch } => Part::Share(proto::Share {
            tablet: tablet.0,
            batch: Some(encode_batch(&batch)),
        }),
        StagePart::Seal(tallies) => {
            let tallies = tallies
                .into_iter()
                .map(|(tablet, tally)| proto::seal::Tally {
                    tablet: tablet.0,
                    rows: tally.rows,
                    checksum: tally.checksum,
                });
            Part::Seal(proto::Seal {
                tallies: tallies.collect(),
            })
        }
    };
    proto::StageRequest { part: Some(part) }
}

pub fn decode_part(message: proto::StageRequest) -> Result<StagePart> {
    Ok(match required(message.part)? {
        Part::Header(_) => bail!(Invalid, "a staged write has two headers"),
        Part::Share(share) => StagePart::Rows {
            tablet: TabletId(share.tablet),
            batch: decode_batch(required(share.batch)?)?,
        },
        Part::Seal(seal) => {
            let tally =
                |proto::seal::Tally {
                     tablet,
                     rows,
                     checksum,
                 }| { (TabletId(tablet), Tally { rows, checksum }) };
            StagePart::Seal(seal.tallies.into_iter().map(tally).collect())
        }
    })
}

pub fn encode_scan(scan: &Scan) -> proto::ScanRequest {
    let window = |window: &Window| proto::Window {
        after: window.after.0,
        through: window.through.0,
    };
    let source = match &scan.source {
        Source::Rows { staged } => SourceMessage::Rows(proto::Writes {
            ids: encode_writes(staged),
        }),
        Source::RowsAt(tso) => SourceMessage::RowsAt(tso.0),
        Source::Records(range) => SourceMessage::Records(window(range)),
        Source::Changes(range, ChangeMode::AppendOnly) => SourceMessage::AppendOnly(window(range)),
        Source::Changes(range, ChangeMode::MinDelta) => SourceMessage::MinDelta(window(range)),
        Source::Changes(range, ChangeMode::Detail) => SourceMessage::Detail(window(range)),
        Source::Deletes(range) => SourceMessage::Deletes(window(range)),
    };
    let columns = scan.columns.iter().map(|column| {
        let (kind, id) = match column {
            ScanColumn::Value(id) => (ColumnKind::Value, id.0),
            ScanColumn::Before(id) => (ColumnKind::Before, id.0),
            ScanColumn::Op => (ColumnKind::Op, 0),
            ScanColumn::Tso => (ColumnKind::Tso, 0),
            ScanColumn::Lsn => (ColumnKind::Lsn, 0),
        };
        proto::ScanColumn {
            kind: kind.into(),
            id,
        }
    });
    proto::ScanRequest {
        tablet: scan.tablet.0,
        version: scan.version.0,
        schema: encode(&scan.schema),
        source: Some(source),
        columns: columns.collect(),
        filters: encode(&scan.filters),
    }
}

pub fn decode_scan(message: proto::ScanRequest) -> Result<Scan> {
    let window = |window: proto::Window| Window {
        after: Tso(window.after),
        through: Tso(window.through),
    };
    let source = match required(message.source)? {
        SourceMessage::Rows(staged) => Source::Rows {
            staged: decode_writes(staged.ids),
        },
        SourceMessage::RowsAt(tso) => Source::RowsAt(Tso(tso)),
        SourceMessage::Records(range) => Source::Records(window(range)),
        SourceMessage::AppendOnly(range) => Source::Changes(window(range), ChangeMode::AppendOnly),
        SourceMessage::MinDelta(range) => Source::Changes(window(range), ChangeMode::MinDelta),
        SourceMessage::Detail(range) => Source::Changes(window(range), ChangeMode::Detail),
        SourceMessage::Deletes(range) => Source::Deletes(window(range)),
    };
    let columns = message.columns.iter().map(|column| {
        Ok(match required(ColumnKind::try_from(column.kind).ok())? {
            ColumnKind::Value => ScanColumn::Value(ColumnId(column.id)),
            ColumnKind::Before => ScanColumn::Before(ColumnId(column.id)),
            ColumnKind::Op => ScanColumn::Op,
            ColumnKind::Tso => ScanColumn::Tso,
            ColumnKind::Lsn => ScanColumn::Lsn,
        })
    });
    Ok(Scan {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        schema: decode(&message.schema)?,
        source,
        columns: columns.collect::<Result<_>>()?,
        filters: decode(&message.filters)?,
    })
}

pub fn encode_check(check: &Check) -> proto::CheckRequest {
    let condition = match &check.condition {
        Condition::UnchangedSince(version) => ConditionMessage::UnchangedSince(version.0),
        Condition::KeysLive { earlier } => ConditionMessage::KeysLive(proto::Writes {
            ids: encode_writes(earlier),
        }),
    };
    proto::CheckRequest {
        tablet: check.tablet.0,
        version: check.version.0,
        schema: encode(&check.schema),
        write: check.write.0,
        condition: Some(condition),
    }
}

pub fn decode_check(message: proto::CheckRequest) -> Result<Check> {
    let condition = match required(message.condition)? {
        ConditionMessage::UnchangedSince(version) => Condition::UnchangedSince(Tso(version)),
        ConditionMessage::KeysLive(earlier) => Condition::KeysLive {
            earlier: decode_writes(earlier.ids),
        },
    };
    Ok(Check {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        schema: decode(&message.schema)?,
        write: WriteId(message.write),
        condition,
    })
}

pub fn encode_count(count: Count) -> proto::CountRequest {
    proto::CountRequest {
        tablet: count.tablet.0,
        version: count.version.0,
        after: count.after.0,
        listed_max: count.listed_max,
    }
}

pub fn decode_count(message: proto::CountRequest) -> Count {
    Count {
        tablet: TabletId(message.tablet),
        version: Tso(message.version),
        after: Tso(message.after),
        listed_max: message.listed_max,
    }
}

pub fn encode_census(census: Census) -> proto::CountReply {
    let size = |(Tso(tso), records)| proto::CommitSize { tso, records };
    proto::CountReply {
        records: census.records,
        first: census.first.into_iter().map(size).collect(),
    }
}

pub fn decode_census(message: proto::CountReply) -> Census {
    let first = message.first.into_iter();
    Census {
        records: message.records,
        first: first.map(|size| (Tso(size.tso), size.records)).collect(),
    }
}

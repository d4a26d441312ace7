//! Converts the commit feed and tablets' locations to and from protobuf.

use freshet_api::frontend::{
    BackendAddress, FeedBatch, FeedEntry, TabletCommit, TabletLocation, WritePresence,
};
use freshet_proto as proto;
use freshet_types::{BackendId, Result, TabletId, Tso, error};
use proto::locate_tablet_reply::ReplicaHost;
use proto::tablet_commit::Presence as PresenceMessage;

use crate::encoding::{decode, decode_fragments, encode, encode_fragments, required};

pub fn encode_feed(batch: FeedBatch) -> proto::FeedBatch {
    let ids = |tablets: &[TabletId]| tablets.iter().map(|tablet| tablet.0).collect();
    let version = |(tablet, version): &(TabletId, Tso)| proto::TabletVersion {
        tablet: tablet.0,
        version: version.0,
    };
    let commit = |commit: &TabletCommit| {
        let writes = encode_fragments(&commit.writes);
        proto::TabletCommit {
            tablet: commit.tablet.0,
            previous: commit.previous.0,
            schema: commit.schema.as_ref().map(encode),
            writes: writes.ids,
            inline: writes.inline,
            tombstones_expired: commit.tombstones_expired.map(|tso| tso.0),
            keeps_before_images: commit.keeps_before_images,
            presence: i32::from(match commit.presence {
                WritePresence::All => PresenceMessage::All,
                WritePresence::Here => PresenceMessage::Here,
                WritePresence::Elsewhere => PresenceMessage::Elsewhere,
            }),
        }
    };
    let schema = |(schema, tablets): &(_, Vec<_>)| proto::SharedSchema {
        schema: encode(schema),
        tablets: ids(tablets),
    };
    let entry = |entry: &FeedEntry| proto::FeedEntry {
        tso: entry.tso.0,
        commits: entry.commits.iter().map(commit).collect(),
        schemas: entry.schemas.iter().map(schema).collect(),
        catch_up_to: entry.catch_up_to.iter().map(version).collect(),
        purged: entry.purged.iter().map(version).collect(),
        dropped: ids(&entry.dropped),
        indexes: (!entry.indexes.is_empty()).then(|| encode(&entry.indexes)),
        kept: entry
            .kept
            .as_ref()
            .map(|kept| proto::Tablets { ids: ids(kept) }),
    };
    proto::FeedBatch {
        entries: batch.entries.iter().map(entry).collect(),
        through: batch.through.0,
    }
}

pub fn decode_feed(message: proto::FeedBatch) -> Result<FeedBatch> {
    let ids = |tablets: Vec<u64>| tablets.into_iter().map(TabletId).collect();
    let version = |it: proto::TabletVersion| (TabletId(it.tablet), Tso(it.version));
    let commit = |commit: proto::TabletCommit| {
        Ok(TabletCommit {
            tablet: TabletId(commit.tablet),
            previous: Tso(commit.previous),
            schema: commit.schema.as_deref().map(decode).transpose()?,
            writes: decode_fragments(proto::Writes {
                ids: commit.writes,
                inline: commit.inline,
            })?,
            tombstones_expired: commit.tombstones_expired.map(Tso),
            keeps_before_images: commit.keeps_before_images,
            presence: match required(PresenceMessage::try_from(commit.presence).ok())? {
                PresenceMessage::All => WritePresence::All,
                PresenceMessage::Here => WritePresence::Here,
                PresenceMessage::Elsewhere => WritePresence::Elsewhere,
            },
        })
    };
    let schema = |it: proto::SharedSchema| Ok((decode(&it.schema)?, ids(it.tablets)));
    let entry = |entry: proto::FeedEntry| {
        Ok(FeedEntry {
            tso: Tso(entry.tso),
            commits: entry
                .commits
                .into_iter()
                .map(commit)
                .collect::<Result<_>>()?,
            schemas: entry
                .schemas
                .into_iter()
                .map(schema)
                .collect::<Result<_>>()?,
            catch_up_to: entry.catch_up_to.into_iter().map(version).collect(),
            purged: entry.purged.into_iter().map(version).collect(),
            dropped: ids(entry.dropped),
            indexes: (entry.indexes.as_deref()).map_or(Ok(Vec::new()), decode)?,
            kept: entry.kept.map(|kept| ids(kept.ids)),
        })
    };
    Ok(FeedBatch {
        entries: message
            .entries
            .into_iter()
            .map(entry)
            .collect::<Result<_>>()?,
        through: Tso(message.through),
    })
}

pub fn encode_location(location: Option<TabletLocation>) -> proto::LocateTabletReply {
    let host = |(backend, address): (BackendId, BackendAddress)| ReplicaHost {
        backend: backend.0,
        host: address.host,
        rpc_port: address.rpc_port.into(),
        http_port: address.http_port.into(),
    };
    location.map_or_else(Default::default, |location| proto::LocateTabletReply {
        version: Some(location.version.0),
        backends: location.backends.into_iter().map(host).collect(),
    })
}

pub fn decode_location(message: proto::LocateTabletReply) -> Result<Option<TabletLocation>> {
    let host = |replica: ReplicaHost| {
        let address = decode_address(replica.host, replica.rpc_port, replica.http_port)?;
        Ok((BackendId(replica.backend), address))
    };
    let backends = message.backends.into_iter().map(host);
    let backends = backends.collect::<Result<_>>()?;
    Ok(message.version.map(|version| TabletLocation {
        version: Tso(version),
        backends,
    }))
}

pub fn decode_address(host: String, rpc_port: u32, http_port: u32) -> Result<BackendAddress> {
    let port = |port| u16::try_from(port).map_err(|_| error!(Invalid, "{port} is not a port"));
    Ok(BackendAddress {
        host,
        rpc_port: port(rpc_port)?,
        http_port: port(http_port)?,
    })
}

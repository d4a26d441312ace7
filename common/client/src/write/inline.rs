//! A small write, whose rows stay with its transaction and travel in the commit.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use freshet_api::backend::{Backend, InlineRows, WriteHeader, WriteKind};
use freshet_api::frontend::TabletDestination;
use freshet_types::{BackendId, Result, TabletId, WriteId};

use super::{DurableWrite, Stager};

pub struct InlineWrite {
    pub header: WriteHeader,
    pub fragments: BTreeMap<TabletId, Arc<InlineRows>>,
    pub last_lsn: i64,
}

impl InlineWrite {
    pub fn bytes(&self) -> usize {
        self.fragments.values().map(|rows| rows.bytes()).sum()
    }

    /// Whether the table's next write would have the same effect as a part of this one. Partial
    /// updates never do, because only one row of a write counts for each key.
    pub fn can_append(&self, next: &Self) -> bool {
        let (own, next) = (&self.header, &next.header);
        own.kind == next.kind
            && !matches!(own.kind, WriteKind::Partial { .. })
            && own.schema == next.schema
    }

    pub fn append(&mut self, next: &Self) {
        self.last_lsn = next.last_lsn;
        for (tablet, rows) in &next.fragments {
            match self.fragments.entry(*tablet) {
                Entry::Occupied(own) => Arc::make_mut(own.into_mut()).append(rows),
                Entry::Vacant(slot) => drop(slot.insert(Arc::clone(rows))),
            }
        }
    }

    /// Stages the rows after all. Each attempt is a write with a new id.
    ///
    /// `destination` returns `None` for a tablet that no longer exists. Its fragment is listed with
    /// no replica, so that the commit is refused.
    pub async fn stage(
        &self,
        destination: impl Fn(TabletId) -> Option<TabletDestination>,
        connect: impl Fn(BackendId) -> Result<Arc<dyn Backend>>,
    ) -> Result<DurableWrite> {
        let mut stager = Stager::new(WriteHeader {
            id: WriteId::random(),
            ..self.header.clone()
        });
        let mut fragments = BTreeMap::new();
        for (tablet, rows) in &self.fragments {
            let mut replicas = Vec::new();
            if let Some(destination) = destination(*tablet) {
                let batch = InlineRows::decode(&[rows])?;
                stager
                    .send(*tablet, &destination.replica_set, &connect, batch)
                    .await?;
                replicas = destination.replicas;
            }
            fragments.insert(*tablet, replicas);
        }
        Ok(DurableWrite {
            staged: stager.seal().await?,
            deadline: self.header.deadline,
            fragments,
            last_lsn: self.last_lsn,
        })
    }
}

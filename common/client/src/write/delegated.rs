//! A write that a frontend delegates to a backend, so that its rows need not pass through the
//! frontend.
//!
//! The frontend sends a [`Commission`]. The backend stages the rows with an ordinary
//! [`TableWriter`], and returns a [`Receipt`], with which the frontend commits the write.
//!
//! Until the write has ended, the frontend must hold the snapshot from which it took the layout,
//! because the writer knows nothing of replica moves that begin later.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use freshet_api::backend::{Backend, Write};
use freshet_api::frontend::{Destination, Frontend, Layout};
use freshet_rpc::Connections;
use freshet_types::partition::{Partition, Replica, Tuple};
use freshet_types::{BackendId, Result, TableId, TabletId, Tso, WriteId, error};
use serde::{Deserialize, Serialize};

use super::{Placement, Sealed, Shape, TableWriter};

/// Everything that a backend needs to know to stage a write for a frontend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commission {
    #[serde(rename = "shape")]
    pub shape: Shape,
    pub deadline: Tso,
    pub layout: Layout,
    /// Rows may go only to the layout's partitions.
    pub is_confined: bool,
    /// The table is created in the same commit as the write, so no frontend can be asked for more
    /// of its partitions.
    pub is_table_new: bool,
}

/// The connections that a backend needs to carry out delegated writes.
#[derive(Clone)]
pub struct Site {
    pub frontend: Arc<dyn Frontend>,
    pub connections: Connections,
}

/// What a frontend needs to commit a write that a backend has staged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub write: WriteId,
    pub deadline: Tso,
    /// Each tablet that was written, with the replicas on which its fragment is durable.
    #[serde(rename = "shares")]
    pub shares: BTreeMap<TabletId, Vec<Replica>>,
    /// Every backend that was sent rows. Some may not have finished receiving them.
    pub backends: BTreeSet<BackendId>,
    pub last_lsn: i64,
}

impl Commission {
    /// Starts the write. Its first row gets the LSN after `last_lsn`.
    pub fn open(&self, context: &Site, id: WriteId, last_lsn: i64) -> TableWriter<LayoutPlacement> {
        let target = self.shape.target().clone();
        let write = Write {
            id,
            deadline: self.deadline,
            schema: target.schema.clone(),
            kind: self.shape.write_kind(),
        };
        let placement = LayoutPlacement {
            context: context.clone(),
            published: (!self.is_table_new).then_some(target.table),
            tablets: self.layout.tablets.clone(),
            addresses: self.layout.addresses.clone(),
        };
        let partitions = self.layout.partitions.clone();
        TableWriter::new(
            target,
            write,
            placement,
            partitions,
            self.is_confined,
            last_lsn,
        )
    }
}

impl Sealed {
    /// Hands the write over to whoever gets the receipt: from now on, only they abort it. If the
    /// receipt is lost, the backends drop the write at its deadline.
    pub fn into_receipt(mut self) -> Receipt {
        self.staged.set_may_be_committed(true);
        let sent = self.shares.values().flatten();
        let backends = sent.map(|replica| replica.backend).collect();
        for replicas in self.shares.values_mut() {
            replicas.retain(|replica| self.staged.is_held_by(replica.backend));
        }
        Receipt {
            write: self.staged.id(),
            deadline: self.deadline,
            shares: self.shares,
            backends,
            last_lsn: self.last_lsn,
        }
    }
}

/// The placement of a delegated write. It starts from the layout that came with the write, and asks
/// a frontend for any other partition.
pub struct LayoutPlacement {
    context: Site,
    /// The table to ask a frontend about, or `None` if the table is not committed yet.
    published: Option<TableId>,
    tablets: BTreeMap<TabletId, Destination>,
    addresses: BTreeMap<BackendId, String>,
}

#[async_trait]
impl Placement for LayoutPlacement {
    fn destination(&self, tablet: TabletId) -> Destination {
        self.tablets[&tablet].clone()
    }

    fn connect(&self, backend: BackendId) -> Result<Arc<dyn Backend>> {
        let address = self.addresses.get(&backend);
        let address = address.ok_or_else(|| error!(Internal, "backend {backend} is unknown"))?;
        self.context.connections.connect(backend, address)
    }

    async fn partitions_for(&mut self, tuples: &BTreeSet<Tuple>) -> Result<Vec<Arc<Partition>>> {
        let Some(table) = self.published else {
            return Ok(Vec::new());
        };
        let more = self.context.frontend.partitions_for(table, tuples).await?;
        self.tablets.extend(more.tablets);
        self.addresses.extend(more.addresses);
        Ok(more.partitions)
    }
}

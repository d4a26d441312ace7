//! Lists the tablets of a plain table reference, which reads the present rows.
//!
//! A partition's tablets are listed only once pruning has kept it, so a lookup costs the same
//! however many the table has.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_api::backend::ScanSource;
use freshet_api::backend::WriteFragment;
use freshet_cluster::ClusterManager;
use freshet_exec::{PartitionRead, TabletRead, TabletSource};
use freshet_meta::MetaState;
use freshet_types::partition::Partitions;
use freshet_types::{Result, TabletId, Tso};
use itertools::Either;

use super::selection::TableSelection;
use crate::context::StatementContext;

pub struct PresentRows {
    cluster: Arc<ClusterManager>,
    state: Arc<MetaState>,
    partitions: Partitions,
    /// The tablets that a TABLET clause names.
    named: Option<Vec<TabletId>>,
    /// What the transaction has written to each tablet.
    written: HashMap<TabletId, Vec<WriteFragment>>,
}

impl PresentRows {
    pub fn new(context: &StatementContext<'_>, selection: &TableSelection) -> Self {
        let (table, overlay) = (selection.table.id, &context.overlay);
        let writes = [context.earlier, &context.work, &overlay.work].map(|it| it.writes.iter());
        let own = writes.into_iter().flatten().filter(|it| it.table == table);
        let mut written = HashMap::<_, Vec<_>>::new();
        for (tablet, fragment) in own.flat_map(|write| write.fragments()) {
            written.entry(tablet).or_default().push(fragment);
        }
        Self {
            cluster: context.cluster.clone(),
            state: overlay.state_for(table).unwrap_or(&context.state).clone(),
            partitions: selection.partitions.clone(),
            named: selection.tablets.clone(),
            written,
        }
    }
}

impl TabletSource for PresentRows {
    fn read(&self, position: usize, buckets: Option<&[usize]>) -> Result<PartitionRead> {
        let partition = &self.partitions[position];
        let ids = match buckets {
            Some(buckets) => Either::Left(buckets.iter().map(|it| &partition.tablets[*it])),
            None => Either::Right(partition.tablets.iter()),
        };
        let mut tablets = Vec::new();
        for id in ids.filter(|id| self.named.as_ref().is_none_or(|it| it.contains(id))) {
            let tablet = self.state.tablet(*id).expect("a partition's tablets exist");
            let staged = self.written.get(id).cloned().unwrap_or_default();
            if staged.is_empty() && tablet.version == Tso::ZERO {
                continue;
            }
            tablets.push(Arc::new(TabletRead {
                tablet: *id,
                version: tablet.version,
                source: ScanSource::Rows { staged },
                initial_rows_at: None,
                removal: None,
                group: None,
                replicas: self.cluster.backends.replicas(&self.state, tablet)?,
            }));
        }
        let head = self.state.head(partition).unwrap_or_default();
        Ok(PartitionRead {
            name: partition.name.clone(),
            description: format!("rows at TSO {head}"),
            tablets,
        })
    }
}

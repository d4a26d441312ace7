//! How far a stream has got in each partition, as operators are shown it.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_types::Tso;
use freshet_types::partition::Partition;
use serde::{Deserialize, Serialize};

use super::stream::Stream;
use crate::state::MetaState;

/// A stream's progress in one partition, together with the retired partitions that had the same
/// bounds. A dropped partition that the stream still needs is listed too.
pub struct PartitionProgress {
    /// The partitions that have had these bounds, oldest first.
    pub partitions: Vec<Arc<Partition>>,
    pub name: String,
    pub offset: Option<Tso>,
    pub head: Option<Tso>,
    pub consumed_by: Option<Tso>,
}

/// When a stream was last consumed as a whole. It stands for the partitions that the batch did not
/// list, so that their offsets need not be rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WholeConsumption {
    pub(super) committed: Tso,
    /// Partitions that were created after this TSO have not been consumed in this way.
    pub(super) read_at: Tso,
}

impl MetaState {
    /// A stream's progress, in order of partition bounds. It is empty if the base table was
    /// dropped.
    pub fn stream_progress(&self, stream: &Stream) -> Vec<PartitionProgress> {
        let Ok(table) = self.table(stream.table) else {
            return Vec::new();
        };
        let retired = self
            .unconsumed_retired_partitions(stream)
            .filter(|it| self.needs_retired(stream, it));
        let mut retired: Vec<_> = retired.collect();
        retired.sort_by_key(|it| it.at);
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for partition in retired
            .into_iter()
            .map(|it| &it.partition)
            .chain(&table.partitions)
        {
            places
                .entry(&partition.bounds)
                .or_default()
                .push(partition.clone());
        }
        let progress = places.into_values().map(|partitions| {
            let offset = |partition: &Arc<Partition>| self.offset(stream.id, partition.id);
            PartitionProgress {
                name: partitions[partitions.len() - 1].name.clone(),
                offset: offset(&partitions[0]).position.tso(),
                head: partitions.iter().filter_map(|it| self.head(it)).max(),
                consumed_by: partitions
                    .iter()
                    .filter_map(|it| self.consumed_by(stream, it))
                    .max(),
                partitions,
            }
        });
        progress.collect()
    }

    /// The last commit that consumed a partition, even if its batch had no records there.
    fn consumed_by(&self, stream: &Stream, partition: &Partition) -> Option<Tso> {
        let whole = self.whole_consumptions.get(&stream.id);
        let whole = whole.filter(|whole| self.was_created_by(partition, whole.read_at));
        let listed = self.offset(stream.id, partition.id).consumed_by;
        listed.max(whole.map(|whole| whole.committed))
    }
}

//! A table's partitions as one value, so that a statement's cost does not grow with their number.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize, Serializer};

use super::{Datum, Partition, PartitionBounds, PartitionTuple};
use crate::{PartitionId, TabletId};

/// A list of partitions that is cheap to clone. Its searches require the partitions to be sorted by
/// their bounds, and not to overlap.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<Arc<Partition>>")]
pub struct Partitions(Arc<IndexedPartitions>);

#[derive(Debug, Default)]
struct IndexedPartitions {
    all: Vec<Arc<Partition>>,
    lookups: PartitionLookups,
}

/// Maps to positions in the list. Each is built when first needed.
#[derive(Debug, Default)]
struct PartitionLookups {
    /// The list partition that holds each tuple.
    listed: OnceLock<HashMap<PartitionTuple, usize>>,
    ids: OnceLock<HashMap<PartitionId, usize>>,
    /// The names are in lower case.
    names: OnceLock<HashMap<String, usize>>,
    /// Each tablet's partition and bucket.
    tablets: OnceLock<HashMap<TabletId, (usize, usize)>>,
}

/// The list is copied only to be changed, which would outdate the lookups.
impl Clone for IndexedPartitions {
    fn clone(&self) -> Self {
        let (all, lookups) = (self.all.clone(), PartitionLookups::default());
        Self { all, lookups }
    }
}

impl Partitions {
    /// Returns the position of the partition that holds a tuple.
    pub fn find(&self, tuple: &PartitionTuple) -> Option<usize> {
        match &self.first()?.bounds {
            PartitionBounds::All => Some(0),
            PartitionBounds::Range { .. } => {
                let next = self.partition_point(|it| ends(it).1 <= &tuple[..]);
                (ends(self.get(next)?).0 <= &tuple[..]).then_some(next)
            }
            PartitionBounds::List(_) => self.listed().get(tuple).copied(),
        }
    }

    /// Returns the positions of the range partitions that may hold a row whose first partition
    /// column is from `low` to `high`, both included.
    pub fn spanning(&self, low: &Datum, high: &Datum) -> Range<usize> {
        let ends_below = |partition: &Arc<Partition>| {
            let (end, rest) = ends(partition).1.split_first().expect("it has a column");
            end < low || end == low && rest.iter().all(|it| *it == Datum::Min)
        };
        self.partition_point(ends_below)..self.partition_point(|it| ends(it).0[0] <= *high)
    }

    pub fn position_of(&self, id: PartitionId) -> Option<usize> {
        let build = || self.iter().map(|it| it.id).zip(0..).collect();
        self.0.lookups.ids.get_or_init(build).get(&id).copied()
    }

    /// Finds a partition by name, ignoring letter case.
    pub fn named(&self, name: &str) -> Option<&Arc<Partition>> {
        let names = self.0.lookups.names.get_or_init(|| {
            let names = self.iter().map(|it| it.name.to_ascii_lowercase());
            names.zip(0..).collect()
        });
        names.get(&name.to_ascii_lowercase()).map(|at| &self[*at])
    }

    /// Returns the position of a tablet's partition, and the tablet's bucket.
    pub fn place_of(&self, tablet: TabletId) -> Option<(usize, usize)> {
        let places = self.0.lookups.tablets.get_or_init(|| {
            let mut places = HashMap::new();
            for (position, partition) in self.iter().enumerate() {
                let buckets = partition.tablets.iter().enumerate();
                places.extend(buckets.map(|(bucket, id)| (*id, (position, bucket))));
            }
            places
        });
        places.get(&tablet).copied()
    }

    fn listed(&self) -> &HashMap<PartitionTuple, usize> {
        self.0.lookups.listed.get_or_init(|| {
            let mut listed = HashMap::new();
            for (position, partition) in self.iter().enumerate() {
                if let PartitionBounds::List(tuples) = &partition.bounds {
                    listed.extend(tuples.iter().map(|tuple| (tuple.clone(), position)));
                }
            }
            listed
        })
    }
}

fn ends(partition: &Partition) -> (&[Datum], &[Datum]) {
    match &partition.bounds {
        PartitionBounds::Range { low, high } => (low, high),
        PartitionBounds::All | PartitionBounds::List(_) => (&[Datum::Min], &[Datum::Max]),
    }
}

impl Deref for Partitions {
    type Target = Vec<Arc<Partition>>;

    fn deref(&self) -> &Self::Target {
        &self.0.all
    }
}

/// Copies the list first if a clone shares it.
impl DerefMut for Partitions {
    fn deref_mut(&mut self) -> &mut Self::Target {
        let list = Arc::make_mut(&mut self.0);
        list.lookups = PartitionLookups::default();
        &mut list.all
    }
}

impl PartialEq for Partitions {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || **self == **other
    }
}

impl Eq for Partitions {}

impl From<Vec<Arc<Partition>>> for Partitions {
    fn from(all: Vec<Arc<Partition>>) -> Self {
        let lookups = PartitionLookups::default();
        Self(Arc::new(IndexedPartitions { all, lookups }))
    }
}

impl<'a> IntoIterator for &'a Partitions {
    type Item = &'a Arc<Partition>;
    type IntoIter = std::slice::Iter<'a, Arc<Partition>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl Serialize for Partitions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.all.serialize(serializer)
    }
}

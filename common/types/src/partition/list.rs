//! A table's partitions as one value, so that a statement's cost does not grow with their number.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize, Serializer};

use super::{Datum, Partition, PartitionBounds, PartitionTuple};

/// A list of partitions that is cheap to clone. Its searches require the partitions to be sorted by
/// their bounds, and not to overlap.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<Arc<Partition>>")]
pub struct Partitions(Arc<IndexedPartitions>);

#[derive(Clone, Debug, Default)]
struct IndexedPartitions {
    all: Vec<Arc<Partition>>,
    /// The position of the list partition that holds each tuple. It is built when first needed.
    listed: OnceLock<HashMap<PartitionTuple, usize>>,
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

    fn listed(&self) -> &HashMap<PartitionTuple, usize> {
        self.0.listed.get_or_init(|| {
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
        list.listed.take();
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
        let listed = OnceLock::new();
        Self(Arc::new(IndexedPartitions { all, listed }))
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

//! Prunes a scan: decides which partitions and buckets can hold the rows that pass its filters.
//!
//! Nothing here visits a partition that a search of the bounds can rule out, so a lookup costs the
//! same however many partitions its table has.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use datafusion::common::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use freshet_api::backend::ColumnFilter;
use freshet_client::write::bucket_of_each;
use freshet_functions::external;
use freshet_types::schema::{IndexDefinition, KeyModel, TableSchema};
use freshet_types::{ColumnId, TabletId};
use itertools::{Either, Itertools};

use super::filters::{combinations, points_of};
use super::{PartitionRead, ScanProvider, ScanTarget, TabletRead, partitions};

/// A scan with its filters, and the partitions that those leave.
#[derive(Clone, Debug)]
pub struct ScanSelection {
    pub(super) provider: ScanProvider,
    /// There is at most one for each column.
    pub(super) filters: Vec<ColumnFilter>,
    /// The sorted positions of the partitions to read. `None` means all of them.
    positions: Option<Vec<usize>>,
}

/// The tablets that a scan reads.
#[derive(Debug, Default)]
pub(super) struct TabletList {
    pub partitions: Vec<PartitionRead>,
    /// The filters of the tablets that need only their own bucket's share of the keys.
    pub bucket_filters: HashMap<TabletId, Arc<[ColumnFilter]>>,
}

/// The buckets that can hold a scan's rows, in order, each with its own filters if it has any.
type BucketChoice = (Vec<usize>, Vec<Option<Arc<[ColumnFilter]>>>);

impl ScanSelection {
    /// The conditions must have been simplified.
    pub fn new(
        provider: &ScanProvider,
        conditions: &[Expr],
        options: &Arc<ConfigOptions>,
    ) -> Result<Self> {
        let mut selection = Self {
            provider: provider.clone(),
            filters: Vec::new(),
            positions: None,
        };
        let (target, operands) = (&*provider.target, provider.operands(conditions.iter()));
        for operand in &operands {
            selection.filters.extend(operand.filter(conditions)?);
        }
        let is_exact = selection.search_partitions()?;
        let partitioned_by = &target.table.partitioned_by;
        if !is_exact && (operands.iter()).any(|it| partitioned_by.contains(&it.column.id)) {
            let candidates = selection.positions().collect();
            selection.positions = Some(partitions::prune(target, candidates, conditions, options)?);
        }
        Ok(selection)
    }

    pub fn provider(&self) -> &ScanProvider {
        &self.provider
    }

    /// Returns the selection with another filter, which replaces any on the same column.
    pub(super) fn with_filter(&self, filter: ColumnFilter) -> Result<Self> {
        let mut selection = self.clone();
        selection.filters.retain(|it| it.column != filter.column);
        selection.filters.push(filter);
        selection.search_partitions()?;
        Ok(selection)
    }

    /// Narrows the partitions by searching their bounds. Returns whether each one that is left
    /// holds a value that the filters list.
    fn search_partitions(&mut self) -> Result<bool> {
        let Some((mut found, is_exact)) = partitions::search(self.target(), &self.filters)? else {
            return Ok(false);
        };
        if let Some(earlier) = &self.positions {
            found.retain(|position| earlier.binary_search(position).is_ok());
        }
        self.positions = Some(found);
        Ok(is_exact)
    }

    pub(super) fn target(&self) -> &ScanTarget {
        &self.provider.target
    }

    pub(super) fn schema(&self) -> &Arc<TableSchema> {
        &self.target().table.schema
    }

    pub(super) fn positions(&self) -> impl ExactSizeIterator<Item = usize> + DoubleEndedIterator {
        match &self.positions {
            Some(positions) => Either::Left(positions.iter().copied()),
            None => Either::Right(0..self.target().partitions.len()),
        }
    }

    /// Returns the most keys that the scan can read, if its filters list the values of every key
    /// column of a Unique Key table.
    pub fn keys_max(&self) -> Option<u64> {
        let mut keys = self.schema().keys().iter();
        let first = (self.schema().model == KeyModel::Unique).then_some(1_u64)?;
        keys.try_fold(first, |count, key| {
            Some(count.saturating_mul(points_of(&self.filters, key.id)?.len() as u64))
        })
    }

    /// Whether the values of the `joined` columns, with those that the filters list, identify one
    /// row.
    pub fn is_unique_by(&self, joined: &[ColumnId]) -> bool {
        let is_known = |id| joined.contains(&id) || points_of(&self.filters, id).is_some();
        let schema = self.schema();
        schema.model == KeyModel::Unique && schema.keys().iter().all(|key| is_known(key.id))
    }

    /// Whether backends can search for given values of the `joined` columns, by key or by an index.
    pub fn can_search(&self, joined: &[ColumnId]) -> bool {
        let leads = |columns: &mut dyn Iterator<Item = ColumnId>| {
            let mut open = columns
                .skip_while(|id| !joined.contains(id) && points_of(&self.filters, *id).is_some());
            open.next().is_some_and(|id| joined.contains(&id))
        };
        let mut indexes = self.schema().indexes.iter();
        leads(&mut self.schema().keys().iter().map(|key| key.id))
            || indexes.any(|index| leads(&mut index.columns.iter().copied()))
    }

    /// The indexes whose first column has a filter.
    pub(super) fn indexes(&self) -> impl Iterator<Item = &IndexDefinition> {
        let indexes = self.schema().indexes.iter();
        indexes.filter(|index| self.filters.iter().any(|it| it.column == index.columns[0]))
    }

    /// Lists the reads of the partitions at these positions, in the buckets that are not ruled out.
    pub(super) fn list(&self, positions: impl Iterator<Item = usize>) -> Result<TabletList> {
        let (target, mut list) = (self.target(), TabletList::default());
        let hashed = combinations(&target.table.hashed, &self.filters)?;
        // Partitions may differ in their number of buckets.
        let mut choices: Vec<(usize, BucketChoice)> = Vec::new();
        for position in positions {
            let tablets = &target.partitions[position].tablets;
            let mut buckets = None;
            if let Some(hashed) = &hashed {
                let known = choices.iter().position(|it| it.0 == tablets.len());
                if known.is_none() {
                    choices.push((tablets.len(), self.choose_buckets(hashed, tablets.len())?));
                }
                let (_, (chosen, filters)) = &choices[known.unwrap_or(choices.len() - 1)];
                let own = chosen.iter().zip(filters);
                let own = own.filter_map(|(at, filters)| Some((tablets[*at], filters.clone()?)));
                list.bucket_filters.extend(own);
                buckets = Some(&chosen[..]);
            }
            let read = target.source.read(position, buckets);
            list.partitions.push(read.map_err(external)?);
        }
        Ok(list)
    }

    /// `hashed` has every combination of values of the distribution columns that can pass.
    fn choose_buckets(&self, hashed: &[ArrayRef], count: usize) -> Result<BucketChoice> {
        let of_each = bucket_of_each(hashed, hashed[0].len(), count);
        let chosen = of_each.iter().copied().sorted_unstable().dedup();
        let chosen = chosen.collect_vec();
        let mut filters = vec![None; chosen.len()];
        if let ([column], 2..) = (&self.target().table.hashed[..], chosen.len()) {
            let mut shares = of_each.into_iter().zip(0_u32..).into_group_map();
            for (bucket, filters) in chosen.iter().zip(&mut filters) {
                let rows = UInt32Array::from(shares.remove(bucket).unwrap_or_default());
                let keys = take(&hashed[0], &rows, None)?;
                let own = ColumnFilter::of_points(*column, &keys).map_err(external)?;
                let others = self.filters.iter().filter(|it| it.column != *column);
                *filters = Some(others.cloned().chain([own]).collect());
            }
        }
        Ok((chosen, filters))
    }
}

impl TabletList {
    pub fn tablets(&self) -> impl Iterator<Item = &Arc<TabletRead>> {
        let partitions = self.partitions.iter();
        partitions.flat_map(|partition| &partition.tablets)
    }

    /// Splits the reads into units that one stream must read together. Each pairing group is a
    /// unit, and so is each read that belongs to no group.
    pub fn units(&self) -> Vec<Vec<Arc<TabletRead>>> {
        let (mut units, mut groups) = (Vec::new(), HashMap::new());
        for read in self.tablets() {
            let unit = match read.group {
                Some(group) => *groups.entry(group.id).or_insert(units.len()),
                None => units.len(),
            };
            units.resize_with(units.len().max(unit + 1), Vec::new);
            units[unit].push(read.clone());
        }
        units
    }

    /// Returns the filters for a unit, given those of the whole scan. The tablets of a pairing
    /// group may come from partitions with different buckets, so a group gets the whole scan's.
    pub fn filters_of<'a>(
        &'a self,
        read: &TabletRead,
        all: &'a Arc<[ColumnFilter]>,
    ) -> &'a Arc<[ColumnFilter]> {
        let own = self.bucket_filters.get(&read.tablet);
        own.filter(|_| read.group.is_none()).unwrap_or(all)
    }
}

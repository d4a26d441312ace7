//! Pairs up the changes that different tablets have for the same row.
//!
//! A backend computes the net change of each key within one tablet. But after a truncation, a key's
//! delete is in the old tablet and its append is in the new one, and the two may be on different
//! backends. So the frontend puts the reads of such tablets in a [`PairingGroup`]. The group's rows
//! are sorted together, and `matcher` pairs each delete with its append. `bypass` keeps most rows
//! out of that sort.
//!
//! Rows are paired by *identity*, which is the key, or all the values in a Duplicate Key table.

mod bypass;
mod matcher;

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::error::Result;
use freshet_api::backend::{ScanColumn, ScanSource};
use freshet_types::schema::{Column, KeyModel};
use futures::{StreamExt, TryStreamExt, future, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::bypass::bypass;
use self::matcher::ChangeMatcher;
use crate::TabletRead;
use crate::scan::{ScanReader, position};
use crate::stream::RowStream;
use crate::stream::sort::sorted;

/// Marks the reads of a scan whose changes must be paired with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairingGroup {
    /// Distinguishes the group from the other groups of its scan.
    pub id: (usize, usize),
    pub pairing: Pairing,
}

/// What becomes of a delete and an append with the same identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pairing {
    /// They cancel out if their values are equal, and are the two rows of an update otherwise.
    Net,
    /// They become the two rows of an update.
    Detail,
    /// They become one binlog record of an update.
    Records,
    /// They are an update, and are left out because only appends are wanted.
    Appends,
    /// The rows of removed partitions are not read as deletes. An append replaces its key's older
    /// changes.
    Latest,
}

/// The columns that a group reads, and the positions of those that pairing looks at.
struct PairingColumns {
    /// The first `wanted` of these are the columns that the caller asked for.
    columns: Vec<ScanColumn>,
    wanted: usize,
    identity: Vec<usize>,
    /// The values that must be equal for a pair to cancel out.
    compared: Vec<usize>,
    op: usize,
    tso: usize,
    lsn: Option<usize>,
}

impl Pairing {
    pub(crate) async fn read(
        self,
        reader: &ScanReader,
        reads: &[Arc<TabletRead>],
        columns: &[ScanColumn],
    ) -> Result<RowStream> {
        let layout = PairingColumns::new(reader, self, columns);
        let is_delete = |read: &Arc<TabletRead>| {
            read.removal.is_some() || matches!(read.source, ScanSource::Deletes(_))
        };
        let (deletes, appends): (Vec<_>, Vec<_>) = reads.iter().cloned().partition(is_delete);
        let [deletes, appends] =
            [deletes, appends].map(|reads| one_after_another(reader, reads, &layout.columns));
        let (unpaired, candidates) = match self {
            Self::Latest => (stream::empty().boxed(), appends),
            _ => bypass(appends, deletes, layout.identity.clone()).await?,
        };
        let schema = reader.batch_schema(&layout.columns)?;
        let candidates = sorted(
            candidates,
            schema.clone(),
            layout.order(),
            reader.context.clone(),
        )?;
        let matcher = ChangeMatcher::new(self, reader.table.model, &schema, layout)?;
        let finish = matcher.finisher();
        let unpaired = unpaired.and_then(move |batch| future::ready(finish(batch)));
        Ok(stream::select(unpaired, matcher.run(candidates)).boxed())
    }
}

fn one_after_another(
    reader: &ScanReader,
    reads: Vec<Arc<TabletRead>>,
    columns: &[ScanColumn],
) -> RowStream {
    let (reader, columns) = (reader.clone(), Arc::<[_]>::from(columns));
    let open = move |read: Arc<TabletRead>| {
        let (reader, columns) = (reader.clone(), columns.clone());
        async move { reader.rows(&read, &columns).await }
    };
    stream::iter(reads).then(open).try_flatten().boxed()
}

impl PairingColumns {
    fn new(reader: &ScanReader, pairing: Pairing, wanted: &[ScanColumn]) -> Self {
        let table = &reader.table;
        let value = |column: &Column| ScanColumn::Value(column.id);
        let visible =
            |columns: &[Column]| columns.iter().filter(|it| !it.hidden).map(value).collect();
        // The key of a view with at most one row is hidden.
        let keys = || table.keys().iter().map(value).collect();
        let (identity, compared): (Vec<_>, Vec<_>) = match (table.model, pairing) {
            (KeyModel::Duplicate, _) => (visible(&table.columns), Vec::new()),
            (KeyModel::Unique, Pairing::Net) => (keys(), visible(table.values())),
            (KeyModel::Unique, _) => (keys(), Vec::new()),
        };
        let needed = identity
            .iter()
            .chain(&compared)
            .chain(&[ScanColumn::Op, ScanColumn::Tso]);
        let columns: Vec<_> = wanted.iter().chain(needed).copied().unique().collect();
        let positions =
            |some: &[ScanColumn]| some.iter().map(|it| position(&columns, *it)).collect();
        Self {
            wanted: wanted.len(),
            identity: positions(&identity),
            compared: positions(&compared),
            op: position(&columns, ScanColumn::Op),
            tso: position(&columns, ScanColumn::Tso),
            lsn: columns.iter().position(|column| *column == ScanColumn::Lsn),
            columns,
        }
    }

    /// Sorts by identity and then by age. Within one commit a delete must come before an append,
    /// whose op code is 0, so op codes sort in descending order.
    fn order(&self) -> Vec<(usize, SortOptions)> {
        let rising = |position: &usize| (*position, SortOptions::default());
        let order = self.identity.iter().chain([&self.tso]).map(rising);
        let order = order.chain([(self.op, SortOptions::default().desc())]);
        order.chain(self.lsn.iter().map(rising)).collect()
    }
}

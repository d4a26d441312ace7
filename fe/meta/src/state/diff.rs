//! Compares two states, so that a frontend wakes only the readers and jobs that a commit concerns.

use std::collections::BTreeSet;

use freshet_types::TableId;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;

use super::MetaState;

impl MetaState {
    /// The tables whose streams may have more to read than in the `old` state, or may have become
    /// unreadable. The time taken is in proportion to the differences between the states.
    pub fn tables_changed_since(&self, old: &Self) -> BTreeSet<TableId> {
        let written = changed(&old.tablets, &self.tablets).map(|tablet| tablet.table);
        let altered = changed(&old.tables, &self.tables).map(|table| table.id);
        let moved = changed(&old.streams, &self.streams).map(|stream| stream.table);
        let views = changed(&old.materialized_views, &self.materialized_views);
        let views = views.map(|view| view.table);
        written.chain(altered).chain(moved).chain(views).collect()
    }

    /// Whether the jobs and materialized views are the same. Their progress is not compared.
    pub fn has_same_jobs_as(&self, other: &Self) -> bool {
        let mut views = changed(&other.materialized_views, &self.materialized_views);
        changed(&other.jobs, &self.jobs).next().is_none() && views.next().is_none()
    }
}

fn changed<'a, K: Ord, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = &'a V> {
    old.diff(new).map(|item| match item {
        DiffItem::Add(_, value) | DiffItem::Remove(_, value) => value,
        DiffItem::Update { new, .. } => new.1,
    })
}

//! What `information_schema` says of a stream's progress, compared with the reference's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use freshet_integration_tests::TextRows;

use super::ModelTest;
use super::reference::{ModelPartition, ModelPosition};
use super::rows::{ANY, compare_rows};

impl ModelTest<'_> {
    pub fn check_progress(&mut self) -> Result<()> {
        let Some(id) = self.pick_stream() else {
            return self.check_table();
        };
        self.learn_tsos(self.reference.streams[&id].table)?;
        let (stream, table) = self.reference.stream(id);
        let mut by_bounds: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for partition in &table.partitions {
            let at = stream.position(table, partition);
            if partition.is_live() || at.progress.offset < partition.head() {
                let bounds = (partition.parts.start, partition.parts.end);
                by_bounds.entry(bounds).or_default().push((partition, at));
            }
        }
        let (mut expected, mut open_units) = (TextRows::new(), BTreeSet::new());
        for members in by_bounds.values() {
            let (last, at) = members[members.len() - 1];
            let pending: usize = members.iter().map(|(it, at)| at.size(it)).sum();
            if !last.is_live() && at.size(last) == 0 {
                // A dropped partition with no changes to give may be listed until it is consumed.
                open_units.extend(members.iter().map(|(it, _)| &it.name));
            }
            let mut row = vec![last.name.clone()];
            row.extend(match members.len() {
                1 => self.offset_cells(last, at),
                _ => [ANY; 3].map(str::to_owned),
            });
            row.push(pending.to_string());
            expected.push(row);
        }
        let sql = format!(
            "SELECT UNIT, CONSUMPTION_STATUS, LAG, LAST_CONSUMPTION_TIME <> -1, PENDING_RECORDS
             FROM information_schema.table_stream_consumption WHERE STREAM_NAME = '{}'",
            stream.name
        );
        let mut rows = self.sessions.observe(&sql)?;
        for side in [&mut expected, &mut rows] {
            side.retain(|row| !open_units.contains(&row[0]));
        }
        // Retention may have purged some of a stale stream's pending records.
        if !stream.is_stale || table.purged_through().is_none() {
            compare_rows(&sql, expected, rows)?;
        }

        let sql = format!(
            "SELECT IS_STALE FROM information_schema.table_streams WHERE STREAM_NAME = '{}'",
            stream.name
        );
        let expected = vec![vec![u8::from(stream.is_stale).to_string()]];
        compare_rows(&sql, expected, self.sessions.observe(&sql)?)
    }

    /// The expected cells for the offset, the lag, and whether the partition was ever consumed.
    fn offset_cells(&self, partition: &ModelPartition, at: ModelPosition) -> [String; 3] {
        let (offset, head) = (at.progress.offset, partition.head());
        // A truncated partition is shown as a new one, unless the stream has yet to give its
        // deletes.
        let is_truncated = partition.removals(offset..).count() > 0;
        let gives_deletes = at.sees_removals
            && at.fresh_start.is_none()
            && partition.has_records(offset..=offset)
            && partition.removals(offset..=offset).count() == 0;
        if is_truncated && !gives_deletes {
            return [ANY; 3].map(str::to_owned);
        }
        // A write that left no record may or may not count as the head, so any TSO is accepted.
        let [offset_tso, head_tso] = [offset, head]
            .map(|commit| self.tso_text(partition.has_records(commit..=commit).then_some(commit)));
        let (status, lag) = match (offset, offset_tso.parse::<i64>(), head_tso.parse::<i64>()) {
            (0, ..) if head == 0 => ("N/A", "0".to_owned()),
            (0, ..) if partition.has_records(..) => ("N/A", "N/A".to_owned()),
            (0, ..) => ("N/A", ANY.to_owned()),
            _ if offset == head => (&*offset_tso, "0".to_owned()),
            (_, Ok(offset), Ok(head)) => (&*offset_tso, (head - offset).to_string()),
            _ => (&*offset_tso, ANY.to_owned()),
        };
        let consumed = match partition.removals(..).next() {
            Some(_) => ANY.to_owned(),
            None => u8::from(at.progress.ever_consumed).to_string(),
        };
        [status.to_owned(), lag, consumed]
    }
}

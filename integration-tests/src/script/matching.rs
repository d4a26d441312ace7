//! Compares a result with the lines that a script expects.

use itertools::Itertools;

#[derive(Clone, Copy, Debug)]
pub enum RowMatching {
    InOrder,
    AnyOrder,
    /// Each line occurs somewhere in the result's text.
    Contains,
}

impl RowMatching {
    pub fn accepts(self, expected: &[String], rows: &[Vec<String>]) -> bool {
        let wanted = expected.iter().map(|line| line.split(" | ").collect_vec());
        match self {
            Self::Contains => {
                let text = rows.iter().map(|row| row.join(" | ")).join("\n");
                expected.iter().all(|line| text.contains(line))
            }
            _ if expected.len() != rows.len() => false,
            Self::InOrder => wanted.zip(rows).all(|(want, row)| row_matches(&want, row)),
            Self::AnyOrder => {
                let mut left = rows.iter().collect_vec();
                // Match the rows with the fewest wildcards first, so that a wildcard does not take
                // the row that an exact line needs.
                wanted
                    .sorted_by_key(|want| want.iter().filter(|cell| **cell == "_").count())
                    .all(|want| {
                        let found = left.iter().position(|row| row_matches(&want, row));
                        found.map(|index| left.remove(index)).is_some()
                    })
            }
        }
    }
}

fn row_matches(want: &[&str], row: &[String]) -> bool {
    want.len() == row.len()
        && want
            .iter()
            .zip(row)
            .all(|(want, got)| *want == "_" || want == got)
}

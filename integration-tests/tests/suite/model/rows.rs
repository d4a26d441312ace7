//! Rows as the server's text, and how they are compared.

use anyhow::{Result, bail, ensure};
use freshet_integration_tests::Rows;
use freshet_integration_tests::script::Comparison;
use itertools::Itertools;

use super::predicate::Predicate;
use super::reference::{Row, Table, Value};

/// In an expected row, matches any cell.
pub const ANY: &str = "_";

pub fn text(value: Value) -> String {
    value.map_or("NULL".to_owned(), |value| value.to_string())
}

pub fn shown(table: &Table, rows: &[Row], filter: &Predicate) -> Rows {
    let rows = rows.iter().filter(|row| filter.holds(row));
    rows.map(|row| table.values(row).into_iter().map(text).collect())
        .collect()
}

/// Order does not matter.
pub fn compare_rows(sql: &str, mut expected: Rows, mut rows: Rows) -> Result<()> {
    // Sorted, each expected row finds its match at once.
    expected.sort();
    rows.sort();
    let lines = |rows: &Rows| rows.iter().map(|row| row.join(" | ")).collect_vec();
    let expected = lines(&expected);
    if !Comparison::AnyOrder.accepts(&expected, &rows) {
        bail!(
            "{sql}\nexpected:\n{}\ngot:\n{}",
            expected.join("\n"),
            lines(&rows).join("\n")
        );
    }
    Ok(())
}

/// Removes the last column, the LSN. If `distinct`, no two rows may share it and the TSO before it.
pub fn take_lsns(rows: &mut Rows, distinct: bool) -> Result<()> {
    let places = rows
        .iter_mut()
        .map(|row| (row.pop(), row.last().cloned()))
        .collect_vec();
    let repeat = places.iter().duplicates().next();
    ensure!(
        !distinct || repeat.is_none(),
        "two rows have the LSN and TSO {repeat:?}"
    );
    Ok(())
}

//! Names for the columns of a plan.
//!
//! Every column of a statement gets a name of its own, such as `price#7`. DataFusion therefore
//! never has to resolve a qualified or ambiguous name, and a rewrite can move an expression without
//! renaming the columns that it reads.

use datafusion::common::Column;

#[derive(Default)]
pub struct ColumnNameGenerator {
    issued: usize,
}

impl ColumnNameGenerator {
    /// Returns a name that the statement has not used. The label is only for EXPLAIN and errors.
    pub fn fresh(&mut self, label: &str) -> Column {
        self.issued += 1;
        Column::new_unqualified(format!("{label:.64}#{}", self.issued))
    }
}

/// Returns the label that [`ColumnNameGenerator::fresh`] was given.
pub fn label(column: &Column) -> &str {
    let parts = column.name.rsplit_once('#');
    parts.map_or(&column.name, |(label, _)| label)
}

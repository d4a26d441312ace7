//! What a statement gives back to its client.

use freshet_api::backend::BatchStream;
use freshet_types::schema::ResultColumn;

pub enum StatementResult {
    Done {
        affected_rows: u64,
        info: String,
    },
    /// There is at least one column, and each batch has one array for each.
    Rows {
        columns: Vec<ResultColumn>,
        batches: BatchStream,
    },
}

impl StatementResult {
    pub(crate) fn done(affected_rows: u64) -> Self {
        Self::Done {
            affected_rows,
            info: String::new(),
        }
    }
}

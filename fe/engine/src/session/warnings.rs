//! The warnings of a session's last statement.

use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch, StringArray};
use freshet_functions::QueryWarnings;
use freshet_planner::LossyConversions;
use freshet_types::Result;
use futures::{StreamExt, stream};

use crate::dialect::ErrorCode;
use crate::result::StatementResult;
use crate::show;

#[derive(Default)]
pub struct StatementWarnings {
    /// Those that have no code of their own.
    pub general: Vec<String>,
    /// A query goes on adding to these while its rows are sent.
    guesses: QueryWarnings,
}

impl StatementWarnings {
    pub fn new(general: Vec<String>, guesses: &LossyConversions) -> Self {
        let guesses = match guesses {
            LossyConversions::Warn(warnings) => warnings.clone(),
            LossyConversions::Ignore | LossyConversions::Fail => QueryWarnings::default(),
        };
        Self { general, guesses }
    }

    /// Adds those of a query that has ended.
    pub fn absorb(&mut self, query: Self) {
        self.general.extend(query.general);
        (self.guesses).merge(query.guesses.count(), query.guesses.listed());
    }

    /// It can exceed the number that are shown.
    pub fn count(&self) -> u64 {
        self.general.len() as u64 + self.guesses.count()
    }

    pub fn show(&self) -> Result<StatementResult> {
        let mut result = show::warnings(&self.general)?;
        if let StatementResult::Rows { batches, .. } = &mut result {
            let general = std::mem::replace(batches, stream::empty().boxed());
            *batches = general.chain(stream::iter([self.guess_rows()])).boxed();
        }
        Ok(result)
    }

    fn guess_rows(&self) -> Result<RecordBatch> {
        let listed = self.guesses.listed();
        let levels = StringArray::from(vec!["Warning"; listed.len()]);
        let codes = listed.iter().map(|it| ErrorCode::of(it.kind).number.into());
        let messages = StringArray::from_iter_values(listed.iter().map(|it| &it.message));
        Ok(RecordBatch::try_from_iter([
            ("Level", Arc::new(levels) as _),
            ("Code", Arc::new(Int32Array::from_iter_values(codes)) as _),
            ("Message", Arc::new(messages) as _),
        ])?)
    }
}

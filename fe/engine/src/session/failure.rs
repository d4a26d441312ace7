//! Handles a transaction in which a statement hit an internal error or panicked.
//!
//! Nobody knows how much of the statement was done, so the transaction's work is dropped. If the
//! transaction ended there too, the client's next statements would commit one by one without the
//! earlier ones. So it stays open, and refuses them until the client ends it.

use freshet_syntax::Statement;
use freshet_types::{Result, bail};

use super::Session;
use crate::result::StatementResult;
use crate::transaction::Transaction;

impl Session {
    /// Discards the transaction's work and marks it as failed. With autocommit off, the failed
    /// statement counts as the start of a transaction.
    pub(super) fn fail_transaction(&mut self) {
        if self.has_failed || self.is_transactional() {
            self.end_transaction();
            (self.transaction, self.has_failed) = (Some(Transaction::default()), true);
        }
    }

    pub(super) fn run_after_failure(&mut self, statement: &Statement) -> Result<StatementResult> {
        if let Statement::Commit | Statement::Rollback = statement {
            self.end_transaction();
            self.has_failed = false;
        }
        match statement {
            Statement::Rollback => Ok(StatementResult::done(0)),
            Statement::Commit => bail!(
                Invalid,
                "The transaction was rolled back, because one of its statements had an internal error"
            ),
            _ => bail!(
                Invalid,
                "The transaction has failed with an internal error, and takes no more statements; \
                 end it with ROLLBACK"
            ),
        }
    }
}

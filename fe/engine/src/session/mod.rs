//! A session: one client's open transaction, and how each of its statements is run.
//!
//! A protocol server calls the methods in `api.rs`. Statements that change only the session, such
//! as BEGIN and SET, are handled here. Any other goes through two loops. The inner one makes
//! attempts until one finishes: each takes a new snapshot, has `execute.rs` carry the statement
//! out, and commits nothing. The outer one commits an autocommit statement's work, and starts again
//! if another commit made it outdated. Within a transaction, the work is kept for COMMIT instead.

mod api;
mod deadline;
mod execute;
mod failure;
mod indexes;
mod job;
mod request;
mod views;
mod warnings;

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_cluster::{SYSTEM_DATABASE, is_system_database};

use freshet_syntax::{QualifiedName, SetItem, ShowStatement, Statement};
use freshet_types::{ErrorKind, Result};
use tokio::time::Instant;

pub use self::job::SkippedHeads;
pub use self::request::{BoundParameters, SessionStatus, StatementDescription, StatementRequest};

use self::deadline::TransactionDeadline;
use self::warnings::StatementWarnings;
use crate::access::AccountPrivileges;
use crate::client::{ClientState, SessionVariables, expression_of, only_value};
use crate::context::{StatementContext, lossy_conversion_policy};
use crate::engine::Engine;
use crate::read;
use crate::read::Unfinished;
use crate::result::StatementResult;
use crate::transaction::{ConflictLock, Transaction, TransactionResult};

/// A statement runs again when what it read has changed. Its second attempt holds a write lock, so
/// further ones are only needed if it then writes other keys, or while DDL replaces its table.
const ATTEMPTS_MAX: usize = 20;

pub struct Session {
    engine: Arc<Engine>,
    client: ClientState,
    transaction: Option<Transaction>,
    /// The transaction hit an internal error. It is still open, holds nothing and can only be
    /// ended.
    has_failed: bool,
    deadline: TransactionDeadline,
    /// The warnings of the last statement.
    warnings: StatementWarnings,
    /// Whether the last statement read a stream `FOR UPDATE`. Once such a batch is acknowledged,
    /// the stream never sends its rows again, so a result that would lose characters must fail.
    is_delivering: bool,
}

/// The result of a successful statement, and its work, which is not yet committed.
struct FinishedStatement {
    result: StatementResult,
    work: Transaction,
    warnings: StatementWarnings,
    /// When the statement's last attempt began, which is after any wait for a stream.
    began: Instant,
}

impl Session {
    fn new(engine: Arc<Engine>, client: ClientState) -> Self {
        Self {
            deadline: TransactionDeadline::new(engine.cluster.settings.limits.transaction_timeout),
            engine,
            client,
            transaction: None,
            has_failed: false,
            warnings: StatementWarnings::default(),
            is_delivering: false,
        }
    }

    async fn run(&mut self, statement: &Statement) -> Result<StatementResult> {
        self.is_delivering = matches!(statement, Statement::QueryForUpdate(_));
        if *statement == Statement::Show(ShowStatement::Warnings) {
            return self.warnings.show();
        }
        self.warnings = StatementWarnings::default();
        if self.has_failed {
            return self.run_after_failure(statement);
        }
        if let Some(cause) = self.client.execution.cause().cloned() {
            self.note_failure(statement);
            return Err(cause);
        }
        match statement {
            Statement::Empty => {}
            Statement::Begin => {
                self.commit_implicitly().await?;
                self.transaction = Some(Transaction::default());
            }
            Statement::Commit => self.commit().await?,
            Statement::Rollback => drop(self.end_transaction()),
            Statement::Kill {
                connection,
                query_only,
            } => {
                let state = self.engine.cluster.snapshot().await?.state;
                let privileges = AccountPrivileges::of(&state, &self.client.identity)?;
                let owner = privileges.restricted_to_user();
                self.engine
                    .processes
                    .kill(*connection, *query_only, owner)
                    .await?
            }
            Statement::Use { database } => self.use_database(database).await?,
            Statement::CompactTable(name) => {
                self.commit_implicitly().await?;
                let compaction = Box::pin(self.compact(statement, name));
                self.client.execution.run(compaction).await??
            }
            Statement::RefreshMaterializedView { name, method } => {
                self.commit_implicitly().await?;
                Box::pin(self.refresh_view(statement, name, *method)).await?
            }
            Statement::Set(settings) => self.set(settings).await?,
            Statement::Show(_)
            | Statement::Describe(_)
            | Statement::Explain(_)
            | Statement::ExplainAnalyze(_)
            | Statement::Sync => {
                let none = Transaction::default();
                let earlier = self.transaction.as_ref().unwrap_or(&none);
                return Ok(self.attempt(statement, earlier, None).await?.result);
            }
            Statement::Query(_)
            | Statement::QueryForUpdate(_)
            | Statement::Insert(_)
            | Statement::Update(_)
            | Statement::Delete(_)
            | Statement::Merge(_)
            | Statement::LoadData(_) => {
                return match self.is_transactional() {
                    true => self.run_in_transaction(statement).await,
                    false => self.run_with_autocommit(statement).await,
                };
            }
            _ => {
                self.commit_implicitly().await?;
                let result = self.run_with_autocommit(statement).await?;
                Box::pin(self.wait_for_indexes(statement)).await?;
                Box::pin(self.build_view(statement)).await?;
                return Ok(result);
            }
        }
        Ok(StatementResult::done(0))
    }

    /// Whether the next query or write joins a transaction, or opens one.
    fn is_transactional(&self) -> bool {
        self.transaction.is_some() || !self.client.variables.autocommit
    }

    async fn run_with_autocommit(&mut self, statement: &Statement) -> Result<StatementResult> {
        let mut lock = ConflictLock::default();
        let mut attempts = 0;
        loop {
            attempts += 1;
            let none = Transaction::default();
            let finished = self.attempt(statement, &none, Some(&lock)).await?;
            let (cluster, execution) = (&self.engine.cluster, &self.client.execution);
            let error = match finished
                .work
                .try_commit(cluster, &mut lock, execution)
                .await?
            {
                TransactionResult::Committed => {
                    self.warnings = finished.warnings;
                    return Ok(finished.result);
                }
                TransactionResult::Outdated(error) | TransactionResult::CatalogChanged(error) => {
                    error
                }
            };
            if attempts == ATTEMPTS_MAX {
                return Err(error);
            }
        }
    }

    async fn run_in_transaction(&mut self, statement: &Statement) -> Result<StatementResult> {
        // The transaction is borrowed and not moved out, so that a panic cannot drop it.
        let transaction = self.transaction.get_or_insert_default();
        transaction.spans_statements = true;
        let (cluster, execution) = (&self.engine.cluster, &self.client.execution);
        let limited = transaction.writes.limit_inline(cluster, execution).await;
        limited.inspect_err(|_| self.note_failure(statement))?;
        let transaction = self.transaction.as_ref().expect("it was just opened");
        let attempt = tokio::select! {
            biased;
            () = self.deadline.reached() => Err(self.deadline.error()),
            attempt = self.attempt(statement, transaction, None) => attempt,
        };
        let result = attempt.map(|finished| {
            let transaction = self.transaction.as_mut().expect("it is still open");
            transaction.absorb(finished.work);
            self.deadline.watch(transaction, finished.began);
            self.warnings = finished.warnings;
            finished.result
        });
        result.inspect_err(|_| self.note_failure(statement))
    }

    fn note_failure(&mut self, statement: &Statement) {
        let database = self.client.database.as_deref();
        if self.is_transactional()
            && read::consumes(statement, &self.engine.cluster.meta.latest(), database)
        {
            self.transaction.get_or_insert_default().missed_batch = true;
        }
    }

    /// Runs a statement without committing, so KILL or a timeout can stop it at any point. DROP
    /// FRONTEND and DECOMMISSION BACKEND take effect without a commit, so they are never stopped.
    async fn attempt(
        &self,
        statement: &Statement,
        earlier: &Transaction,
        lock: Option<&ConflictLock>,
    ) -> Result<FinishedStatement> {
        // Waiting for a stream while holding a write lock would block other writers.
        let may_wait = !lock.is_some_and(ConflictLock::is_held);
        let attempt = self.attempt_until_finished(statement, earlier, may_wait);
        if let Statement::DropFrontend { .. } | Statement::DecommissionBackend { .. } = statement {
            return attempt.await;
        }
        self.client.execution.run(attempt).await?
    }

    async fn attempt_until_finished(
        &self,
        statement: &Statement,
        earlier: &Transaction,
        may_wait: bool,
    ) -> Result<FinishedStatement> {
        let (mut may_distribute, mut next_batches) = (true, BTreeMap::new());
        let (mut may_refresh, mut caught_up) = (may_wait, None);
        loop {
            let began = Instant::now();
            let (snapshot, overlay) = match caught_up.take() {
                Some(caught_up) => caught_up,
                None => (self.engine.cluster.snapshot().await?, Arc::default()),
            };
            let mut context = StatementContext::at(&self.engine, &self.client, earlier, snapshot)?;
            (context.overlay, context.may_refresh) = (overlay, may_refresh);
            (context.may_distribute, context.next_batches) = (may_distribute, next_batches.clone());
            context.environment.lossy_conversions =
                lossy_conversion_policy(&context.state, writes(statement));
            let unfinished = match Box::pin(execute::execute(&mut context, statement)).await {
                Ok(result) => {
                    return Ok(FinishedStatement {
                        result,
                        work: context.work,
                        warnings: StatementWarnings::new(
                            context.warnings,
                            &context.environment.lossy_conversions,
                        ),
                        began,
                    });
                }
                Err(unfinished) => unfinished,
            };
            if let Unfinished::CatchUp(mut behind) = unfinished {
                behind.extend(context.overlay.is_caught_up.keys());
                let snapshot = context.snapshot.clone();
                let overlay =
                    crate::views::overlay(&self.engine, &self.client, snapshot.clone(), &behind);
                caught_up = Some((snapshot, Arc::new(Box::pin(overlay).await?)));
                continue;
            }
            // Release the snapshot before waiting, since backends keep old rows while it is held.
            drop(context);
            match unfinished {
                Unfinished::WaitForTso(tso) => self.engine.cluster.wait_for_tso(tso).await?,
                Unfinished::WaitForBatch(next) => {
                    let _idle = self.client.execution.idle();
                    let batch = Box::pin(next.wait(&self.engine, may_wait)).await?;
                    next_batches.insert(next.stream, batch);
                }
                Unfinished::CatchUp(_) => unreachable!("it keeps the snapshot"),
                Unfinished::Refresh(views) => {
                    Box::pin(self.refresh_for_binlog(views)).await?;
                    may_refresh = false;
                }
                Unfinished::StageLost(_) if may_distribute => {
                    tracing::warn!("a statement runs again on the frontend");
                    may_distribute = false;
                }
                Unfinished::StageLost(error) | Unfinished::Failed(error) => return Err(error),
            }
        }
    }

    /// Compacts a table. The statement's snapshot is released first, since it would keep alive the
    /// files that the compaction is meant to remove.
    async fn compact(&self, statement: &Statement, name: &QualifiedName) -> Result<()> {
        let none = Transaction::default();
        let context = StatementContext::new(&self.engine, &self.client, &none).await?;
        context.authorize(statement)?;
        let table = context.names().stored(name)?.id;
        drop(context);
        self.engine.cluster.compact_table(table).await
    }

    /// Commits implicitly, as BEGIN and DDL do. The client has not ended the transaction itself, so
    /// after an internal error or a panic it stays open, marked as failed.
    async fn commit_implicitly(&mut self) -> Result<()> {
        self.has_failed = self.transaction.is_some();
        let outcome = self.commit().await;
        self.has_failed &= matches!(&outcome, Err(error) if error.kind == ErrorKind::Internal);
        outcome
    }

    async fn commit(&mut self) -> Result<()> {
        let has_expired = self.deadline.has_passed();
        match self.end_transaction() {
            Some(_) if has_expired => Err(self.deadline.error()),
            Some(transaction) => {
                transaction
                    .commit(&self.engine.cluster, &self.client.execution)
                    .await
            }
            None => Ok(()),
        }
    }

    fn end_transaction(&mut self) -> Option<Transaction> {
        self.deadline.clear();
        self.transaction.take()
    }

    /// Frees what an expired transaction holds. It stays open and fails each query and write, so
    /// that the client's later statements cannot commit without the earlier ones.
    fn expire(&mut self) {
        self.transaction = Some(Transaction::default());
    }

    pub async fn use_database(&mut self, name: &str) -> Result<()> {
        let name = if is_system_database(name) {
            SYSTEM_DATABASE
        } else {
            let state = self.engine.cluster.snapshot().await?.state;
            AccountPrivileges::of(&state, &self.client.identity)?.require_database(name)?;
            state.database(name)?;
            name
        };
        self.client.database = Some(name.to_owned());
        Ok(())
    }

    /// Applies all items of a SET, or none if one fails.
    async fn set(&mut self, settings: &[SetItem]) -> Result<()> {
        let mut variables = SessionVariables::clone(&self.client.variables);
        for setting in settings {
            let value = match expression_of(setting) {
                Some(expression) => {
                    let query = Statement::Query(read::select([expression], Vec::new(), None));
                    let none = Transaction::default();
                    let earlier = self.transaction.as_ref().unwrap_or(&none);
                    let finished = self.attempt(&query, earlier, None).await?;
                    let value = only_value(finished.result).await?;
                    self.warnings.absorb(finished.warnings);
                    Some(value)
                }
                None => None,
            };
            self.warnings.general.extend(variables.set(setting, value)?);
        }
        if variables.autocommit && !self.client.variables.autocommit {
            self.commit_implicitly().await?;
        }
        self.client.variables = Arc::new(variables);
        Ok(())
    }
}

/// Whether what a statement computes is stored, or would be without EXPLAIN.
fn writes(statement: &Statement) -> bool {
    match statement {
        Statement::Explain(statement) | Statement::ExplainAnalyze(statement) => writes(statement),
        Statement::Insert(_)
        | Statement::Update(_)
        | Statement::Delete(_)
        | Statement::Merge(_)
        | Statement::LoadData(_)
        | Statement::CreateTable(_) => true,
        _ => false,
    }
}

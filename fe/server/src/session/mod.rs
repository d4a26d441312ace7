//! One client's connection: its settings, its open transaction, and how its statements are run.

mod execute;
mod expiry;
mod failure;
mod job;
mod protocol;
mod variables;
mod warnings;

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_env::execution::Execution;
use freshet_meta::{Identity, Job};
use freshet_mysql::{ClientFiles, Login, Response};
use freshet_syntax::{Name, Setting, Show, Statement};
use freshet_types::{ErrorKind, Result};
use tokio::time::Instant;

use expiry::Expiry;
pub use job::PassedOver;
pub use variables::{CHARACTER_SET, COLLATION, Variables};
use warnings::StatementWarnings;

use crate::access::Rights;
use crate::context::{Context, guesses};
use crate::names::{SYSTEM_DATABASE, is_system_database};
use crate::node::{Node, Turn};
use crate::transaction::{Transaction, Verdict};
use crate::{access, read};

/// A statement runs again when what it read has changed. Rows cannot change during its second
/// attempt, so further ones are only needed while DDL keeps replacing its table.
const ATTEMPTS_MAX: usize = 20;

pub struct Session {
    node: Arc<Node>,
    client: Client,
    transaction: Option<Transaction>,
    /// An internal error struck the transaction. It is open, holds nothing and can only be ended.
    has_failed: bool,
    expiry: Expiry,
    /// Those of the last statement.
    warnings: StatementWarnings,
    /// The last statement was `FOR UPDATE`, so its rows are not sent again once they are acknowledged.
    is_delivering: bool,
}

/// Who is connected, and what they have set.
pub struct Client {
    pub login: Login,
    pub identity: Identity,
    /// Set in the session that runs a job.
    pub job: Option<Arc<Job>>,
    pub database: Option<String>,
    pub variables: Arc<Variables>,
    /// These two belong to the running statement.
    pub files: ClientFiles,
    pub execution: Execution,
}

/// What a statement that succeeded has to show for it.
struct Finished {
    response: Response,
    work: Transaction,
    warnings: StatementWarnings,
    /// When its last attempt began, which is after any wait for a stream.
    began: Instant,
}

pub fn done(affected_rows: u64) -> Response {
    Response::Done {
        affected_rows,
        info: String::new(),
    }
}

impl Client {
    pub fn new(node: &Node, login: &Login, identity: Identity) -> Self {
        Self {
            login: login.clone(),
            identity,
            job: None,
            database: None,
            variables: Arc::new(Variables::new(node.settings.limits)),
            files: ClientFiles::default(),
            execution: Execution::start(),
        }
    }
}

impl Session {
    pub fn new(node: Arc<Node>, login: &Login, identity: Identity) -> Self {
        let client = Client::new(&node, login, identity);
        Self::of_client(node, client)
    }

    fn of_client(node: Arc<Node>, client: Client) -> Self {
        Self {
            expiry: Expiry::new(node.settings.limits.transaction_timeout),
            node,
            client,
            transaction: None,
            has_failed: false,
            warnings: StatementWarnings::default(),
            is_delivering: false,
        }
    }

    async fn run(&mut self, statement: &Statement) -> Result<Response> {
        self.is_delivering = matches!(statement, Statement::QueryForUpdate(_));
        if *statement == Statement::Show(Show::Warnings) {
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
                self.commit().await?;
                self.transaction = Some(Transaction::default());
            }
            Statement::Commit => self.end_by_commit().await?,
            Statement::Rollback => drop(self.end_transaction()),
            Statement::Kill {
                connection,
                query_only,
            } => {
                let state = self.node.snapshot().await?.state;
                let rights = Rights::of(&state, &self.client.identity)?;
                let owner = rights.confined_to();
                self.node.kill(*connection, *query_only, owner).await?
            }
            Statement::Use { database } => self.select_database(database).await?,
            Statement::CompactTable(name) => {
                self.commit().await?;
                let compaction = Box::pin(self.compact(statement, name));
                self.client.execution.run(compaction).await??
            }
            Statement::Set(settings) => self.set(settings).await?,
            Statement::Show(_)
            | Statement::Describe(_)
            | Statement::Explain(_)
            | Statement::Sync => {
                let none = Transaction::default();
                let earlier = self.transaction.as_ref().unwrap_or(&none);
                return Ok(self.attempt(statement, earlier, None).await?.response);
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
                    false => self.run_alone(statement).await,
                };
            }
            _ => {
                self.commit().await?;
                return self.run_alone(statement).await;
            }
        }
        Ok(done(0))
    }

    /// Whether the next query or write joins a transaction, or opens one.
    fn is_transactional(&self) -> bool {
        self.transaction.is_some() || !self.client.variables.autocommit
    }

    async fn run_alone(&mut self, statement: &Statement) -> Result<Response> {
        let mut turn = None;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let none = Transaction::default();
            let finished = self.attempt(statement, &none, turn.as_ref()).await?;
            let is_ddl = !finished.work.changes.is_empty() && finished.work.consumed.is_empty();
            let error = match finished
                .work
                .try_commit(&self.node, &mut turn, &self.client.execution)
                .await
            {
                Ok(Verdict::Committed) => {
                    self.warnings = finished.warnings;
                    return Ok(finished.response);
                }
                Ok(Verdict::Outdated(error)) => error,
                // The changes were valid in the snapshot, so other DDL got in between.
                Err(error) if is_ddl && is_catalog_refusal(error.kind) => error,
                Err(error) => return Err(error),
            };
            if attempts == ATTEMPTS_MAX {
                return Err(error);
            }
        }
    }

    async fn run_in_transaction(&mut self, statement: &Statement) -> Result<Response> {
        // It stays in the session, where a panic cannot drop it.
        self.transaction.get_or_insert_default().spans_statements = true;
        let transaction = self.transaction.as_ref().expect("it was just opened");
        let attempt = tokio::select! {
            biased;
            () = self.expiry.reached() => Err(self.expiry.error()),
            attempt = self.attempt(statement, transaction, None) => attempt,
        };
        let response = attempt.map(|finished| {
            let transaction = self.transaction.as_mut().expect("it is still open");
            transaction.absorb(finished.work);
            self.expiry.watch(transaction, finished.began);
            self.warnings = finished.warnings;
            finished.response
        });
        response.inspect_err(|_| self.note_failure(statement))
    }

    fn note_failure(&mut self, statement: &Statement) {
        let database = self.client.database.as_deref();
        if self.is_transactional() && read::consumes(statement, &self.node.meta.latest(), database)
        {
            self.transaction.get_or_insert_default().missed_batch = true;
        }
    }

    /// Nothing has been committed when this returns, so KILL or a timeout can stop it anywhere.
    /// A change to the cluster's nodes takes effect by itself, and is seen through.
    async fn attempt(
        &self,
        statement: &Statement,
        earlier: &Transaction,
        turn: Option<&Turn>,
    ) -> Result<Finished> {
        // To wait for a stream within a turn would hold up other writers.
        let attempt = self.attempt_until_settled(statement, earlier, turn.is_none());
        if let Statement::DropFrontend { .. } | Statement::DecommissionBackend { .. } = statement {
            return attempt.await;
        }
        self.client.execution.run(attempt).await?
    }

    async fn attempt_until_settled(
        &self,
        statement: &Statement,
        earlier: &Transaction,
        may_wait: bool,
    ) -> Result<Finished> {
        let (mut may_spread, mut measured) = (true, BTreeMap::new());
        loop {
            let began = Instant::now();
            let mut context = Context::new(&self.node, &self.client, earlier).await?;
            (context.may_spread, context.measured) = (may_spread, measured.clone());
            context.environment.guesses = guesses(&context.state, writes(statement));
            let response = Box::pin(execute::execute(&mut context, statement)).await;
            if may_spread && matches!(&response, Err(error) if error.kind == ErrorKind::StageLost) {
                // Here each scan can turn to another replica.
                tracing::warn!("a statement runs again on the frontend");
                may_spread = false;
                continue;
            }
            if let Some(tso) = context.unsettled {
                self.node.settle(tso).await?;
            } else if let Some(next) = context.unmeasured.take() {
                drop(context);
                let _idle = self.client.execution.idle();
                let pin = Box::pin(next.measure(&self.node, may_wait)).await?;
                measured.insert(next.stream, pin);
            } else {
                return Ok(Finished {
                    response: response?,
                    work: context.work,
                    warnings: StatementWarnings::new(
                        context.warnings,
                        &context.environment.guesses,
                    ),
                    began,
                });
            }
        }
    }

    /// It lets go of its snapshot first, which would keep the files that it is meant to remove.
    async fn compact(&self, statement: &Statement, name: &Name) -> Result<()> {
        let none = Transaction::default();
        let context = Context::new(&self.node, &self.client, &none).await?;
        access::authorize(&context, statement)?;
        let table = context.names().table(name, None)?.id;
        drop(context);
        self.node.compact_table(table).await
    }

    /// The commit that another statement implies. The client has not ended the transaction, so after
    /// an internal error, or a panic, it is still open.
    async fn commit(&mut self) -> Result<()> {
        self.has_failed = self.transaction.is_some();
        let outcome = self.end_by_commit().await;
        self.has_failed &= matches!(&outcome, Err(error) if error.kind == ErrorKind::Internal);
        outcome
    }

    async fn end_by_commit(&mut self) -> Result<()> {
        let has_expired = self.expiry.has_passed();
        match self.end_transaction() {
            Some(_) if has_expired => Err(self.expiry.error()),
            Some(transaction) => transaction.commit(&self.node, &self.client.execution).await,
            None => Ok(()),
        }
    }

    fn end_transaction(&mut self) -> Option<Transaction> {
        self.expiry.clear();
        self.transaction.take()
    }

    /// Frees what the transaction holds. It stays open and fails each query and write, so that the
    /// client's next ones cannot commit without the earlier ones.
    fn expire(&mut self) {
        self.transaction = Some(Transaction::default());
    }

    async fn select_database(&mut self, name: &str) -> Result<()> {
        let name = if is_system_database(name) {
            SYSTEM_DATABASE
        } else {
            let state = self.node.snapshot().await?.state;
            Rights::of(&state, &self.client.identity)?.require_database(name)?;
            state.database(name)?;
            name
        };
        self.client.database = Some(name.to_owned());
        Ok(())
    }

    /// Makes all of the settings, or none.
    async fn set(&mut self, settings: &[Setting]) -> Result<()> {
        let mut variables = Variables::clone(&self.client.variables);
        for setting in settings {
            let value = match variables::expression_of(setting) {
                Some(expression) => {
                    let query = Statement::Query(read::select([expression], Vec::new(), None));
                    let none = Transaction::default();
                    let earlier = self.transaction.as_ref().unwrap_or(&none);
                    let finished = self.attempt(&query, earlier, None).await?;
                    let value = variables::only_value(finished.response).await?;
                    self.warnings.absorb(finished.warnings);
                    Some(value)
                }
                None => None,
            };
            self.warnings.general.extend(variables.set(setting, value)?);
        }
        if variables.autocommit && !self.client.variables.autocommit {
            self.commit().await?;
        }
        self.client.variables = Arc::new(variables);
        Ok(())
    }
}

/// Whether what a statement computes is stored, or would be without EXPLAIN.
fn writes(statement: &Statement) -> bool {
    match statement {
        Statement::Explain(statement) => writes(statement),
        Statement::Insert(_)
        | Statement::Update(_)
        | Statement::Delete(_)
        | Statement::Merge(_)
        | Statement::LoadData(_)
        | Statement::CreateTable(_) => true,
        _ => false,
    }
}

fn is_catalog_refusal(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        Conflict
            | DatabaseExists
            | TableExists
            | DuplicatePartition
            | UnknownDatabase
            | UnknownTable
            | UnknownPartition
    )
}

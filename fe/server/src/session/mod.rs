//! One client's connection: its settings, its open transaction, and how its statements are run.

mod execute;
mod variables;

use std::sync::Arc;

use async_trait::async_trait;
use freshet_common::schema::ResultColumn;
use freshet_common::{ErrorKind, Result};
use freshet_mysql::{Login, Response, Status};
use freshet_syntax::{Setting, Show, Statement};

pub use variables::Variables;

use crate::context::Context;
use crate::names::{SYSTEM_DATABASE, is_system_database};
use crate::node::Node;
use crate::transaction::{Transaction, Verdict};
use crate::{read, show};

/// A statement runs again when what it read has changed. Rows cannot change during its second
/// attempt, so further ones are only needed while DDL keeps replacing its table.
const ATTEMPTS_MAX: usize = 20;

pub struct Session {
    node: Arc<Node>,
    client: Client,
    transaction: Option<Transaction>,
    /// Those of the last statement.
    warnings: Vec<String>,
}

/// Who is connected, and what they have set.
pub struct Client {
    pub user: String,
    pub connection_id: u32,
    pub database: Option<String>,
    pub variables: Arc<Variables>,
}

/// What a statement that succeeded has to show for it.
struct Finished {
    response: Response,
    work: Transaction,
    warnings: Vec<String>,
}

pub fn done(affected_rows: u64) -> Response {
    Response::Done {
        affected_rows,
        info: String::new(),
    }
}

impl Session {
    pub fn new(node: Arc<Node>, login: &Login) -> Self {
        let client = Client {
            user: format!("{}@{}", login.user, login.peer.ip()),
            connection_id: login.connection_id,
            database: None,
            variables: Arc::default(),
        };
        Self {
            node,
            client,
            transaction: None,
            warnings: Vec::new(),
        }
    }

    async fn run(&mut self, statement: &Statement) -> Result<Response> {
        if *statement == Statement::Show(Show::Warnings) {
            return show::warnings(&self.warnings);
        }
        self.warnings.clear();
        match statement {
            Statement::Empty => {}
            Statement::Begin => {
                self.commit().await?;
                self.transaction = Some(Transaction::default());
            }
            Statement::Commit => self.commit().await?,
            Statement::Rollback => self.transaction = None,
            Statement::Use { database } => self.select_database(database).await?,
            Statement::Set(settings) => self.set(settings).await?,
            Statement::Show(_) | Statement::Describe(_) | Statement::Explain(_) => {
                let none = Transaction::default();
                let earlier = self.transaction.as_ref().unwrap_or(&none);
                return Ok(self.attempt(statement, earlier).await?.response);
            }
            Statement::Query(_)
            | Statement::Insert(_)
            | Statement::Update(_)
            | Statement::Delete(_)
            | Statement::Merge(_) => {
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

    /// A consuming statement leaves its target without the batch even if it never ran.
    fn note_unparsed(&mut self, sql: &str) {
        let database = self.client.database.as_deref();
        if self.is_transactional() && read::may_consume(sql, &self.node.meta.latest(), database) {
            self.transaction.get_or_insert_default().missed_batch = true;
        }
    }

    async fn run_alone(&mut self, statement: &Statement) -> Result<Response> {
        let mut turn = None;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let finished = self.attempt(statement, &Transaction::default()).await?;
            let is_ddl = !finished.work.changes.is_empty() && finished.work.consumed.is_empty();
            let error = match finished.work.try_commit(&self.node, &mut turn).await {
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
        let mut transaction = self.transaction.take().unwrap_or_default();
        transaction.spans_statements = true;
        let response = match self.attempt(statement, &transaction).await {
            Ok(finished) => {
                transaction.absorb(finished.work);
                self.warnings = finished.warnings;
                Ok(finished.response)
            }
            Err(error) => {
                let database = self.client.database.as_deref();
                transaction.missed_batch |=
                    read::consumes(statement, &self.node.meta.latest(), database);
                Err(error)
            }
        };
        self.transaction = Some(transaction);
        response
    }

    async fn attempt(&self, statement: &Statement, earlier: &Transaction) -> Result<Finished> {
        let mut may_spread = true;
        loop {
            let mut context = Context::new(&self.node, &self.client, earlier).await?;
            context.may_spread = may_spread;
            let response = execute::execute(&mut context, statement).await;
            if may_spread && matches!(&response, Err(error) if error.kind == ErrorKind::StageLost) {
                // Here each scan can turn to another replica.
                tracing::warn!("a statement runs again on the frontend");
                may_spread = false;
                continue;
            }
            let Context {
                work,
                warnings,
                unsettled,
                ..
            } = context;
            match unsettled {
                Some(tso) => self.node.settle(tso).await?,
                None => {
                    return Ok(Finished {
                        response: response?,
                        work,
                        warnings,
                    });
                }
            }
        }
    }

    async fn commit(&mut self) -> Result<()> {
        match self.transaction.take() {
            Some(transaction) => transaction.commit(&self.node).await,
            None => Ok(()),
        }
    }

    async fn select_database(&mut self, name: &str) -> Result<()> {
        let name = if is_system_database(name) {
            SYSTEM_DATABASE
        } else {
            self.node.snapshot().await?.state.database(name)?;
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
                    Some(
                        variables::only_value(self.attempt(&query, earlier).await?.response)
                            .await?,
                    )
                }
                None => None,
            };
            variables.set(setting, value)?;
        }
        if variables.autocommit && !self.client.variables.autocommit {
            self.commit().await?;
        }
        self.client.variables = Arc::new(variables);
        Ok(())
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

#[async_trait]
impl freshet_mysql::Session for Session {
    async fn query(&mut self, sql: &str) -> Result<Response> {
        let statement = freshet_syntax::parse(sql).inspect_err(|_| self.note_unparsed(sql))?;
        let response = self.run(&statement).await?;
        if let Statement::DropDatabase { name, .. } = &statement {
            self.client.database.take_if(|current| current == name);
        }
        Ok(response)
    }

    async fn use_database(&mut self, name: &str) -> Result<()> {
        self.select_database(name).await
    }

    async fn reset(&mut self) {
        self.transaction = None;
        self.client.variables = Arc::default();
        self.warnings.clear();
    }

    async fn table_columns(&mut self, table: &str) -> Result<Vec<ResultColumn>> {
        let none = Transaction::default();
        let mut context = Context::new(&self.node, &self.client, &none).await?;
        read::columns_of(
            &mut context,
            &freshet_syntax::Name {
                database: None,
                name: table.to_owned(),
            },
        )
    }

    fn status(&self) -> Status {
        Status {
            autocommit: self.client.variables.autocommit,
            in_transaction: self.transaction.is_some(),
            warnings: u16::try_from(self.warnings.len()).unwrap_or(u16::MAX),
        }
    }
}

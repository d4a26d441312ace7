//! A session as the MySQL protocol drives it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_mysql::{CharacterSet, CharacterSets, Prepared, Request, Response, Status};
use freshet_syntax::{Name, Parameters, Statement};
use freshet_types::schema::ResultColumn;
use freshet_types::{ErrorKind, Result, bail};
use futures::future::BoxFuture;
use tokio::task::block_in_place;

use super::{Session, StatementWarnings, Variables};
use crate::context::Context;
use crate::read::{self, Purpose};
use crate::transaction::Transaction;

const SHORT_STATEMENT_BYTES: usize = 2 << 10;

impl Session {
    fn parse(&self, sql: &str, parameters: &Parameters) -> Result<Statement> {
        freshet_syntax::parse(sql, parameters, self.node.settings.limits.nesting_max)
    }

    /// The whole statement was read in the client's character set, so a string that claims to be in
    /// another would now hold other characters.
    fn check_introducers(&self, sql: &str) -> Result<()> {
        let set = self.client.variables.character_sets().client;
        if !set.is_utf8()
            && let Some(string) = freshet_syntax::first_introduced_string(sql)
        {
            bail!(
                Unsupported,
                "The string {string:.64} names a character set of its own, which is not supported \
                 on a connection in '{}'; write it in hex, or use utf8mb4",
                set.name()
            );
        }
        Ok(())
    }

    /// Boxed here, and not by `async_trait`, under whose bounds the compiler takes minutes to prove
    /// that a future which holds a syntax tree is `Send`.
    fn answer<'a>(&'a mut self, request: Request<'a>) -> BoxFuture<'a, Result<Response>> {
        Box::pin(async move {
            self.client.execution = request.execution.clone();
            let hinted = freshet_syntax::max_execution_time(request.sql);
            self.client.variables.limit_time(&request.execution, hinted);
            self.client.files = request.files.clone();
            let current = request.binding.map(|binding| {
                let prepared_in = binding.database.map(str::to_owned);
                std::mem::replace(&mut self.client.database, prepared_in)
            });
            let ran = aside_if_long(request.sql, self.parse_and_run(&request)).await;
            if let Some(current) = current
                && !matches!(ran, Ok((Statement::Use { .. }, _)))
            {
                self.client.database = current;
            }
            let (statement, response) = ran?;
            if let Statement::DropDatabase { name, .. } = &statement {
                self.client.database.take_if(|current| current == name);
            }
            Ok(response)
        })
    }

    fn describe_aside<'a>(&'a self, sql: &'a str) -> BoxFuture<'a, Result<Prepared>> {
        Box::pin(aside_if_long(sql, self.describe(sql)))
    }

    async fn parse_and_run(&mut self, request: &Request<'_>) -> Result<(Statement, Response)> {
        let sql = request.sql;
        let parsed = match request.binding {
            Some(binding) => Parameters::bound(sql, binding.parameters)
                .and_then(|parameters| self.parse(sql, &parameters)),
            None => (self.check_introducers(sql)).and_then(|()| self.parse(sql, Parameters::NONE)),
        };
        let statement = parsed.inspect_err(|_| freshet_mysql::Session::note_unrun(self, sql))?;
        let response = self.run(&statement).await?;
        Ok((statement, response))
    }

    async fn describe(&self, sql: &str) -> Result<Prepared> {
        self.check_introducers(sql)?;
        let parameters = Parameters::unbound(sql);
        let mut columns = Vec::new();
        if let Statement::Query(query) | Statement::QueryForUpdate(query) =
            self.parse(sql, &parameters)?
        {
            let none = Transaction::default();
            let mut context = Context::new(&self.node, &self.client, &none).await?;
            match read::plan(&mut context, &query, Purpose::Show) {
                Ok(plan) => columns = plan.columns().to_vec(),
                Err(error) if parameters.count() == 0 || is_about_names(error.kind) => {
                    return Err(error);
                }
                // What stands in for a value may be at fault, as in `@incr("startTimestamp" = ?)`.
                Err(_) => {}
            }
        }
        Ok(Prepared {
            parameters: parameters.count(),
            columns,
        })
    }
}

#[async_trait]
impl freshet_mysql::Session for Session {
    async fn query(&mut self, request: Request<'_>) -> Result<Response> {
        self.answer(request).await
    }

    async fn prepare(&mut self, sql: &str) -> Result<Prepared> {
        self.describe_aside(sql).await
    }

    fn character_sets(&self) -> CharacterSets {
        self.client.variables.character_sets()
    }

    fn set_names(&mut self, set: CharacterSet) {
        Arc::make_mut(&mut self.client.variables).set_names(set);
    }

    fn note_replaced_characters(&mut self) -> Result<()> {
        let set = self.client.variables.character_sets().results.name();
        let cause = format!("The result has characters that character set '{set}' lacks");
        if self.is_delivering {
            bail!(
                BadValue,
                "{cause}, and acknowledging the batch would lose them; use utf8mb4"
            );
        }
        let warning = format!("{cause}, and each was sent as '?'");
        self.warnings.general.push(warning);
        Ok(())
    }

    fn split<'a>(&self, sql: &'a str) -> (&'a str, Option<&'a str>) {
        freshet_syntax::split(sql)
    }

    /// A consuming statement leaves its target without the batch even if it never ran.
    fn note_unrun(&mut self, sql: &str) {
        let database = self.client.database.as_deref();
        if self.is_transactional() && read::may_consume(sql, &self.node.meta.latest(), database) {
            self.transaction.get_or_insert_default().missed_batch = true;
        }
    }

    fn note_internal_error(&mut self) {
        self.fail_transaction();
    }

    async fn idle(&mut self) {
        self.expiry.reached().await;
        self.expire();
    }

    async fn use_database(&mut self, name: &str) -> Result<()> {
        self.select_database(name).await
    }

    fn database(&self) -> Option<&str> {
        self.client.database.as_deref()
    }

    async fn reset(&mut self) {
        self.end_transaction();
        self.has_failed = false;
        self.client.variables = Arc::new(Variables::new(self.node.settings.limits));
        self.warnings = StatementWarnings::default();
    }

    async fn table_columns(&mut self, table: &str) -> Result<Vec<ResultColumn>> {
        let none = Transaction::default();
        let mut context = Context::new(&self.node, &self.client, &none).await?;
        let name = Name {
            database: None,
            name: table.to_owned(),
        };
        read::columns_of(&mut context, &name)
    }

    fn write_timeout(&self) -> Duration {
        self.client.variables.write_timeout
    }

    fn status(&self) -> Status {
        Status {
            autocommit: self.client.variables.autocommit,
            in_transaction: self.transaction.is_some(),
            warnings: u16::try_from(self.warnings.count()).unwrap_or(u16::MAX),
        }
    }
}

/// Parsing and planning never yield, so a long statement gives up its place among the runtime's
/// workers while it is polled. Otherwise a few of them would hold up other clients, and Raft.
async fn aside_if_long<T>(sql: &str, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    match sql.len() > SHORT_STATEMENT_BYTES {
        true => poll_fn(|task| block_in_place(|| work.as_mut().poll(task))).await,
        false => work.await,
    }
}

fn is_about_names(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        AccessDenied
            | AmbiguousColumn
            | NoDatabaseSelected
            | PrivilegeDenied
            | UnknownColumn
            | UnknownDatabase
            | UnknownFunction
            | UnknownTable
    )
}

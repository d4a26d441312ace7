//! A blocking MySQL client that keeps each cell as the text that the server sent.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Row, Value};
use tokio::runtime::{Builder, Runtime};

use crate::TEST_TIMEOUT;

/// One connection, as `root` by default. Dropping it closes the socket without sending COM_QUIT.
pub struct Client {
    connection: Conn,
    runtime: Runtime,
}

/// Rows of text, as scripts write them: `NULL` for SQL NULL and `(empty)` for the empty string.
pub type TextRows = Vec<Vec<String>>;

#[derive(Debug)]
pub struct SqlReply {
    /// The number of rows affected by a write, or returned by a query.
    pub count: u64,
    pub rows: TextRows,
}

#[derive(Debug, thiserror::Error)]
pub enum SqlError {
    #[error("error {code} ({state}): {message}")]
    Server {
        code: u16,
        state: String,
        message: String,
    },
    /// The server gave no answer, so the statement may or may not have run.
    #[error("no answer: {0}")]
    NoAnswer(String),
}

impl Client {
    pub fn connect(port: u16, database: Option<&str>) -> Result<Self> {
        Self::log_in(port, "root", "", database)
    }

    pub fn log_in(port: u16, user: &str, password: &str, database: Option<&str>) -> Result<Self> {
        Self::log_in_at((Ipv4Addr::LOCALHOST, port).into(), user, password, database)
    }

    pub fn log_in_at(
        address: SocketAddr,
        user: &str,
        password: &str,
        database: Option<&str>,
    ) -> Result<Self> {
        let options = OptsBuilder::default()
            .ip_or_hostname(address.ip().to_string())
            .tcp_port(address.port())
            .user(Some(user))
            .pass(Some(password))
            .db_name(database)
            .prefer_socket(false);
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let connection = block_on(&runtime, Conn::new(options)).context("cannot connect")?;
        Ok(Self {
            connection,
            runtime,
        })
    }

    /// Sets the contents of the file that the next `LOAD DATA LOCAL INFILE` sends.
    pub fn offer_file(&mut self, text: &str) {
        let file = tokio_stream::iter([Ok(text.to_owned().into())]);
        self.connection
            .set_infile_handler(async { Ok(Box::pin(file) as _) });
    }

    pub fn id(&self) -> u32 {
        self.connection.id()
    }

    /// The number of warnings that the last reply reported.
    pub fn warning_count(&self) -> u16 {
        self.connection.get_warnings()
    }

    /// Runs a statement, and returns any error as a [`SqlError`] for the caller to inspect.
    pub fn attempt(&mut self, sql: &str) -> Result<SqlReply, SqlError> {
        let rows: Vec<Row> = block_on(&self.runtime, self.connection.query(sql))?;
        let cells = |row: Row| row.unwrap().into_iter().map(cell).collect();
        Ok(SqlReply {
            count: self.connection.affected_rows().max(rows.len() as u64),
            rows: rows.into_iter().map(cells).collect(),
        })
    }

    /// Runs a statement that must succeed, and returns the number of rows affected.
    pub fn execute(&mut self, sql: &str) -> Result<u64> {
        Ok(self.attempt(sql).with_context(|| sql.to_owned())?.count)
    }

    pub fn query(&mut self, sql: &str) -> Result<TextRows> {
        Ok(self.attempt(sql).with_context(|| sql.to_owned())?.rows)
    }

    /// Runs a prepared statement, which the driver keeps for the next call with the same text.
    pub fn prepared(&mut self, sql: &str, values: Vec<Value>) -> Result<Vec<Vec<Value>>, SqlError> {
        let rows: Vec<Row> = block_on(&self.runtime, self.connection.exec(sql, values))?;
        Ok(rows.into_iter().map(Row::unwrap).collect())
    }

    /// Streams a result to `each`. A slow `each` makes this a slow reader.
    pub fn for_each_row(&mut self, sql: &str, mut each: impl FnMut(Vec<String>)) -> Result<()> {
        let read = async {
            let result = self.connection.query_iter(sql).await?;
            let take = |row: Row| each(row.unwrap().into_iter().map(cell).collect());
            result.for_each_and_drop(take).await
        };
        block_on(&self.runtime, read).with_context(|| sql.to_owned())
    }

    /// Starts a query and leaves its rows unread. The next statement drains them first.
    pub fn leave_unread(&mut self, sql: &str) -> Result<(), SqlError> {
        block_on(&self.runtime, self.connection.query_iter(sql)).map(drop)
    }

    /// Runs a query whose result is a single integer.
    pub fn number(&mut self, sql: &str) -> Result<i64> {
        let text = self.query(sql)?.concat().join(" | ");
        text.parse()
            .with_context(|| format!("{sql}: {text:?} is not one number"))
    }

    /// Checks the result against rows written as in a script, in order.
    pub fn expect_rows(&mut self, sql: &str, expected: &[&str]) -> Result<()> {
        let rows: Vec<_> = self.query(sql)?.iter().map(|row| row.join(" | ")).collect();
        ensure!(
            rows == expected,
            "{sql}: expected {expected:?}, got {rows:?}"
        );
        Ok(())
    }

    /// Checks that `sql` fails with `text` in its message, and that the connection is still usable.
    pub fn expect_error(&mut self, sql: &str, text: &str) -> Result<SqlError> {
        let Err(error) = self.attempt(sql) else {
            bail!("{sql}: expected an error with {text:?}, but it succeeded");
        };
        ensure!(
            error.mentions(text),
            "{sql}: expected an error with {text:?}, got {error}"
        );
        self.execute("SELECT 1")?;
        Ok(error)
    }
}

impl SqlError {
    /// Whether the server's message contains `text`, ignoring case.
    pub fn mentions(&self, text: &str) -> bool {
        matches!(self, Self::Server { message, .. } if message.to_lowercase().contains(&text.to_lowercase()))
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Server { code, .. } => Some(*code),
            Self::NoAnswer(_) => None,
        }
    }
}

fn block_on<T>(
    runtime: &Runtime,
    request: impl Future<Output = mysql_async::Result<T>>,
) -> Result<T, SqlError> {
    match runtime.block_on(async { tokio::time::timeout(TEST_TIMEOUT, request).await }) {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(mysql_async::Error::Server(error))) => Err(SqlError::Server {
            code: error.code,
            state: error.state,
            message: error.message,
        }),
        Ok(Err(error)) => Err(SqlError::NoAnswer(error.to_string())),
        Err(elapsed) => Err(SqlError::NoAnswer(elapsed.to_string())),
    }
}

fn cell(value: Value) -> String {
    match value {
        Value::NULL => "NULL".to_owned(),
        Value::Bytes(bytes) if bytes.is_empty() => "(empty)".to_owned(),
        Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        other => unreachable!("the text protocol sent {other:?}"),
    }
}

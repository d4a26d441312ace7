//! One connection: login, then one reply to each command.

use std::io;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_common::backend::Batches;
use freshet_common::schema::ResultColumn;
use freshet_common::{Error, Result, error};
use futures::{FutureExt, TryStreamExt};
use mysql_common::constants::{CapabilityFlags, Command};
use mysql_common::io::BufMutExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::channel::Channel;
use crate::reply::{NULL, TextRows};
use crate::{ErrorCode, Response, Server, Session, column, handshake};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

const QUIT: u8 = Command::COM_QUIT as u8;
const INIT_DB: u8 = Command::COM_INIT_DB as u8;
const QUERY: u8 = Command::COM_QUERY as u8;
const FIELD_LIST: u8 = Command::COM_FIELD_LIST as u8;
const STATISTICS: u8 = Command::COM_STATISTICS as u8;
const PING: u8 = Command::COM_PING as u8;
const PREPARE: u8 = Command::COM_STMT_PREPARE as u8;
const SEND_LONG_DATA: u8 = Command::COM_STMT_SEND_LONG_DATA as u8;
const CLOSE_STATEMENT: u8 = Command::COM_STMT_CLOSE as u8;
const RESET_CONNECTION: u8 = Command::COM_RESET_CONNECTION as u8;

/// What the connections of one listener share.
pub(crate) struct Service {
    pub server: Arc<dyn Server>,
    pub started: Instant,
    pub connections: TaskTracker,
}

pub(crate) async fn run(
    stream: TcpStream,
    peer: SocketAddr,
    connection_id: u32,
    service: &Service,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let mut channel = Channel::new(stream, shutdown)?;
    let handshake = timeout(
        LOGIN_TIMEOUT,
        handshake::exchange(&mut channel, connection_id, peer),
    )
    .await??;
    let session = match channel
        .while_open(guarded(service.server.connect(handshake.login)))
        .await?
    {
        Ok(session) => session,
        Err(error) => {
            channel.send(&error_packet(&error))?;
            return channel.flush().await;
        }
    };
    channel.admit();
    if let Some(payload) = handshake.before_ok {
        channel.send(payload)?;
    }
    channel.send(&session.status().ok(0, ""))?;
    let deprecates_eof = handshake
        .capabilities
        .contains(CapabilityFlags::CLIENT_DEPRECATE_EOF);
    Connection {
        session,
        channel,
        deprecates_eof,
        service,
    }
    .serve()
    .await
}

struct Connection<'a> {
    /// Declared first, so that it has rolled back by the time the client sees the socket close.
    session: Box<dyn Session>,
    channel: Channel,
    deprecates_eof: bool,
    service: &'a Service,
}

/// Why a reply did not reach its normal end.
enum Failure {
    /// The client is told, and the connection goes on.
    Command(Error),
    Connection(io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Command(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Connection(error)
    }
}

impl Connection<'_> {
    async fn serve(mut self) -> io::Result<()> {
        loop {
            self.channel.flush().await?;
            let command = self.channel.receive_command().await?;
            if command.first() == Some(&QUIT) {
                return Ok(());
            }
            // The output only ever holds whole packets, so an ERR can follow whatever was sent.
            match guarded(self.answer(&command)).await {
                Ok(()) => {}
                Err(Failure::Command(error)) => self.channel.send(&error_packet(&error))?,
                Err(Failure::Connection(error)) => return Err(error),
            }
        }
    }

    async fn answer(&mut self, command: &[u8]) -> Result<(), Failure> {
        let last_packet = match command {
            [QUERY, sql @ ..] => match self.session.query(text(sql, "statement")?).await? {
                Response::Done {
                    affected_rows,
                    info,
                } => self.session.status().ok(affected_rows, &info),
                Response::Rows { columns, batches } => {
                    self.send_rows(&columns, batches).await?;
                    self.end_of_list()
                }
            },
            [INIT_DB, name @ ..] => {
                self.session
                    .use_database(text(name, "database name")?)
                    .await?;
                self.session.status().ok(0, "")
            }
            [FIELD_LIST, arguments @ ..] => {
                self.send_fields(arguments).await?;
                self.end_of_list()
            }
            [RESET_CONNECTION, ..] => {
                self.session.reset().await;
                self.session.status().ok(0, "")
            }
            [PING, ..] => self.session.status().ok(0, ""),
            [STATISTICS, ..] => {
                let uptime = self.service.started.elapsed().as_secs();
                format!(
                    "Uptime: {uptime}  Threads: {}",
                    self.service.connections.len()
                )
                .into_bytes()
            }
            // The client reads no reply to these, so one would be taken for the next command's.
            [SEND_LONG_DATA | CLOSE_STATEMENT, ..] => return Ok(()),
            [PREPARE, ..] => {
                ErrorCode::CANNOT_PREPARE.packet("Prepared statements are not supported")
            }
            [code, ..] => {
                ErrorCode::UNKNOWN_COMMAND.packet(&format!("Command {code:#04x} is not supported"))
            }
            [] => ErrorCode::UNKNOWN_COMMAND.packet("The command is empty"),
        };
        Ok(self.channel.send(&last_packet)?)
    }

    fn end_of_list(&self) -> Vec<u8> {
        self.session.status().end_of_list(self.deprecates_eof)
    }

    async fn send_rows(
        &mut self,
        columns: &[ResultColumn],
        mut batches: Batches,
    ) -> Result<(), Failure> {
        // Until there is a row to send, a failure is the whole reply.
        let mut next = self
            .channel
            .while_open(next_rows(&mut batches, columns))
            .await??;
        let mut count = Vec::new();
        count.put_lenenc_int(columns.len() as u64);
        self.channel.send(&count)?;
        for column in columns {
            self.channel.send(&column::definition(column, ""))?;
        }
        if !self.deprecates_eof {
            self.channel.send(&self.end_of_list())?;
        }
        while let Some(mut rows) = next {
            for row in 0..rows.count {
                self.channel.send(rows.payload(row)?)?;
                if self.channel.is_full() {
                    self.channel.flush().await?;
                    tokio::task::coop::consume_budget().await;
                }
            }
            next = self
                .channel
                .while_open(next_rows(&mut batches, columns))
                .await??;
        }
        Ok(())
    }

    /// The arguments are a table's name, a NUL, and a pattern for the columns.
    async fn send_fields(&mut self, arguments: &[u8]) -> Result<(), Failure> {
        let arguments = text(arguments, "table name")?;
        let (table, pattern) = arguments.split_once('\0').unwrap_or((arguments, ""));
        if !matches!(pattern.trim_end_matches('\0'), "" | "%") {
            return Err(error!(Unsupported, "A pattern in COM_FIELD_LIST is not supported").into());
        }
        for column in self.session.table_columns(table).await? {
            let mut payload = column::definition(&column, table);
            // The column's default.
            payload.push(NULL);
            self.channel.send(&payload)?;
        }
        Ok(())
    }
}

async fn next_rows(batches: &mut Batches, columns: &[ResultColumn]) -> Result<Option<TextRows>> {
    while let Some(batch) = batches.try_next().await? {
        if batch.num_rows() > 0 {
            return TextRows::new(&batch, columns).map(Some);
        }
    }
    Ok(None)
}

fn text<'a>(bytes: &'a [u8], what: &str) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|error| {
        error!(
            BadValue,
            "The {what} is not valid UTF-8 at byte {}",
            error.valid_up_to()
        )
    })
}

fn error_packet(error: &Error) -> Vec<u8> {
    ErrorCode::of(error.kind).packet(&error.message)
}

/// Turns a panic into an internal error.
async fn guarded<T, E: From<Error>>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            let message = message
                .or(panic.downcast_ref::<&str>().copied())
                .unwrap_or("a panic");
            tracing::error!(panic = message, "a MySQL command panicked");
            Err(Error::internal(message).into())
        })
}

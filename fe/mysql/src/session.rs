//! What the protocol asks of the database behind it.
//!
//! `adapter.rs` implements these traits with the engine. The protocol's tests implement them with a
//! mock, so that they need no cluster.

use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use freshet_engine::{
    CharacterSet, CharacterSets, ClientLogin, SessionStatus, StatementDescription,
    StatementRequest, StatementResult,
};
use freshet_types::schema::ResultColumn;
use freshet_types::{Password, Result};

#[async_trait]
pub trait SessionFactory: Send + Sync {
    /// Returns a connection id that is unique across all frontends, so that KILL can name it.
    async fn connection_id(&self) -> Result<u32>;

    /// The password of the account that `user` names, or `None` if no such account may log in from
    /// `peer`.
    async fn password(&self, user: &str, peer: SocketAddr) -> Result<Option<Password>>;

    /// Opens a session for a client that has proved that it knows `password`. An error is sent to
    /// the client.
    async fn connect(
        &self,
        login: ClientLogin,
        password: Password,
    ) -> Result<Box<dyn ProtocolSession>>;
}

/// The state of one connection. It is dropped when the connection ends or changes its user, and
/// must then roll back whatever is open.
#[async_trait]
pub trait ProtocolSession: Send {
    /// Runs one statement. The future is always polled to completion, even if the client leaves
    /// or the server shuts down. The batches of its response may be dropped unread.
    async fn query(&mut self, request: StatementRequest<'_>) -> Result<StatementResult>;

    /// Checks a statement that may hold `?`, and runs nothing.
    async fn prepare(&mut self, sql: &str) -> Result<StatementDescription>;

    fn character_sets(&self) -> CharacterSets;

    /// Does what `SET NAMES` does, for the character set that a login asks for.
    fn set_names(&mut self, set: CharacterSet);

    /// Called once per result, before the first row in which `?` replaces a character that the
    /// client's set lacks. If it returns an error, the result ends with that error.
    fn note_replaced_characters(&mut self) -> Result<()>;

    /// Splits `sql` into its first statement and the rest, if the rest holds another statement.
    fn split<'a>(&self, sql: &'a str) -> (&'a str, Option<&'a str>);

    /// Called with statements that the client sent, but that failed or were skipped before they
    /// reached [`Self::query`].
    fn note_unrun(&mut self, sql: &str);

    /// Called when a command ends in an internal error or a panic, even while its rows are sent.
    fn note_internal_error(&mut self);

    /// Polled while the connection waits for the client, and dropped when the next command arrives.
    async fn idle(&mut self);

    async fn use_database(&mut self, name: &str) -> Result<()>;

    fn database(&self) -> Option<&str>;

    /// Rolls back and forgets variables. The current database stays.
    async fn reset(&mut self);

    /// The columns of a table in the current database, which shells use for completion.
    async fn table_columns(&mut self, table: &str) -> Result<Vec<ResultColumn>>;

    fn status(&self) -> SessionStatus;

    /// How long the client may leave a reply unread.
    fn write_timeout(&self) -> Duration;
}

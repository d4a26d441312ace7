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
    /// An id that no other connection has, on any server that a KILL of it could reach.
    async fn connection_id(&self) -> Result<u32>;

    /// The password of the account that `user` names, or `None` if no such account may log in from
    /// `peer`.
    async fn password(&self, user: &str, peer: SocketAddr) -> Result<Option<Password>>;

    /// Opens a session for a client that has proved `password`, or gives the error that it is
    /// to see.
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

    /// Hears, once for a result, that a row is about to be sent with `?` for a character which the
    /// client's set lacks. An error ends the result instead.
    fn note_replaced_characters(&mut self) -> Result<()>;

    /// The first statement of `sql`, and the rest if that holds another.
    fn split<'a>(&self, sql: &'a str) -> (&'a str, Option<&'a str>);

    /// Hears of statements that the client sent, and that failed without reaching [`Self::query`].
    fn note_unrun(&mut self, sql: &str);

    /// Hears that a command ended in an internal error or a panic, also while its rows were sent.
    fn note_internal_error(&mut self);

    /// Polled while the client is awaited, and dropped when its command comes.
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

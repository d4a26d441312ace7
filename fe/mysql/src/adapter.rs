//! Implements the traits of `session.rs` with the engine's sessions.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_engine::{
    CharacterSet, CharacterSets, ClientLogin, Engine, Session, SessionStatus, StatementDescription,
    StatementRequest, StatementResult,
};
use freshet_types::access::access_denied_error;
use freshet_types::schema::ResultColumn;
use freshet_types::{Password, Result};

use crate::session::{ProtocolSession, SessionFactory};

pub(crate) struct EngineSessions(pub Arc<Engine>);

#[async_trait]
impl SessionFactory for EngineSessions {
    async fn connection_id(&self) -> Result<u32> {
        self.0.processes.next_id().await
    }

    async fn password(&self, user: &str, peer: SocketAddr) -> Result<Option<Password>> {
        let state = self.0.cluster.snapshot().await?.state;
        let account = state.account_for_login(user, peer.ip());
        Ok(account.map(|account| account.password.clone()))
    }

    async fn connect(
        &self,
        login: ClientLogin,
        password: Password,
    ) -> Result<Box<dyn ProtocolSession>> {
        let (state, peer) = (self.0.cluster.meta.latest(), login.peer.ip());
        // Another account may have taken the name since its password was looked up.
        let account = state.account_for_login(&login.user, peer);
        let Some(account) = account.filter(|account| account.password == password) else {
            return Err(access_denied_error(
                &login.user,
                peer,
                password != Password::None,
            ));
        };
        let session = Session::open(self.0.clone(), &login, account.identity()).await?;
        Ok(Box::new(session))
    }
}

#[async_trait]
impl ProtocolSession for Session {
    async fn query(&mut self, request: StatementRequest<'_>) -> Result<StatementResult> {
        Session::execute(self, request).await
    }

    async fn prepare(&mut self, sql: &str) -> Result<StatementDescription> {
        Session::prepare(self, sql).await
    }

    fn character_sets(&self) -> CharacterSets {
        Session::character_sets(self)
    }

    fn set_names(&mut self, set: CharacterSet) {
        Session::set_names(self, set)
    }

    fn note_replaced_characters(&mut self) -> Result<()> {
        Session::note_replaced_characters(self)
    }

    fn split<'a>(&self, sql: &'a str) -> (&'a str, Option<&'a str>) {
        freshet_syntax::split_first_statement(sql)
    }

    fn note_unrun(&mut self, sql: &str) {
        Session::note_unrun(self, sql)
    }

    fn note_internal_error(&mut self) {
        Session::note_internal_error(self)
    }

    async fn idle(&mut self) {
        Session::idle(self).await
    }

    async fn use_database(&mut self, name: &str) -> Result<()> {
        Session::use_database(self, name).await
    }

    fn database(&self) -> Option<&str> {
        Session::database(self)
    }

    async fn reset(&mut self) {
        Session::reset(self)
    }

    async fn table_columns(&mut self, table: &str) -> Result<Vec<ResultColumn>> {
        Session::table_columns(self, table).await
    }

    fn status(&self) -> SessionStatus {
        Session::status(self)
    }

    fn write_timeout(&self) -> Duration {
        Session::write_timeout(self)
    }
}

//! One attempt at one statement.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use chrono::NaiveDateTime;
use freshet_env::execution::Execution;
use freshet_functions::Warnings;
use freshet_meta::{Change, State};
use freshet_mysql::SERVER_VERSION;
use freshet_planner::{Binding, Environment, Guesses};
use freshet_types::access::AccountName;
use freshet_types::{ClusterVersion, Result, StreamId, Tso};

use crate::access::Rights;
use crate::names::Names;
use crate::node::{Node, Snapshot};
use crate::read::Next;
use crate::session::{Client, Variables};
use crate::transaction::{Pin, Transaction};

/// What a statement reads, and what it has done so far. Dropping it undoes the statement.
pub struct Context<'a> {
    pub node: &'a Arc<Node>,
    pub client: &'a Client,
    pub variables: &'a Variables,
    pub environment: Environment,
    pub snapshot: Snapshot,
    pub rights: Rights,
    /// The snapshot with the uncommitted catalog changes of the transaction and of this statement.
    pub state: Arc<State>,
    /// The transaction's earlier statements.
    pub earlier: &'a Transaction,
    /// This statement's work, which joins the transaction only if the statement succeeds.
    pub work: Transaction,
    pub warnings: Vec<String>,
    /// Set when a read ends at a past TSO that a commit could still take. The attempt then fails,
    /// and is repeated once that TSO is settled.
    pub unsettled: Option<Tso>,
    /// Set when a read needs a batch that is not `measured`. That too fails the attempt.
    pub unmeasured: Option<Next>,
    pub measured: BTreeMap<StreamId, Pin>,
    /// Whether large queries may run in stages on the backends.
    pub may_spread: bool,
    /// Where each column name of a rehearsed statement was found.
    pub bindings: Vec<(String, Binding)>,
}

impl<'a> Context<'a> {
    pub async fn new(
        node: &'a Arc<Node>,
        client: &'a Client,
        earlier: &'a Transaction,
    ) -> Result<Self> {
        let snapshot = node.snapshot().await?;
        let state = match earlier.changes.as_slice() {
            [] => snapshot.state.clone(),
            changes => Arc::new(snapshot.state.with_changes(changes)?),
        };
        let (account, peer) = (&client.identity.name, client.login.peer.ip());
        let environment = Environment {
            database: client.database.clone(),
            connection_id: client.login.connection_id,
            ..environment(
                node,
                account,
                peer,
                client.variables.clone(),
                client.execution.clone(),
            )
        };
        Ok(Self {
            node,
            client,
            variables: &client.variables,
            environment,
            rights: Rights::of(&state, &client.identity)?,
            snapshot,
            state,
            earlier,
            work: earlier.next_statement(),
            warnings: Vec::new(),
            unsettled: None,
            unmeasured: None,
            measured: BTreeMap::new(),
            may_spread: true,
            bindings: Vec::new(),
        })
    }

    pub fn names(&self) -> Names<'_> {
        Names {
            state: &self.state,
            default_database: self.environment.database.as_deref(),
        }
    }

    /// When the statement began, in the session's zone.
    pub fn now(&self) -> NaiveDateTime {
        self.environment.time_zone.local(self.environment.now)
    }

    /// Makes a change that only this transaction sees until it commits.
    pub fn change(&mut self, change: Change) -> Result<()> {
        self.state = Arc::new(self.state.with_changes(std::slice::from_ref(&change))?);
        self.work.changes.push(change);
        Ok(())
    }
}

/// A write fails where a query guesses and warns.
pub fn guesses(state: &State, is_write: bool) -> Guesses {
    match is_write {
        _ if state.cluster_version() < ClusterVersion::V2 => Guesses::Pass,
        true => Guesses::Fail,
        false => Guesses::Warn(Warnings::start()),
    }
}

/// For work that has no connection, and no current database.
pub fn environment(
    node: &Node,
    account: &AccountName,
    peer: IpAddr,
    variables: Arc<Variables>,
    execution: Execution,
) -> Environment {
    let state = node.meta.latest();
    Environment {
        database: None,
        user: format!("{}@{}", account.user, peer.to_canonical()),
        account: format!("{}@{}", account.user, account.host),
        connection_id: 0,
        version: SERVER_VERSION.to_owned(),
        time_zone: variables.time_zone,
        now: node.meta.wall_clock(),
        nesting_max: node.settings.limits.nesting_max,
        batch_size: variables.batch_size,
        execution,
        variables,
        guesses: Guesses::Pass,
        require_version: Arc::new(move |version, feature| state.require_version(version, feature)),
    }
}

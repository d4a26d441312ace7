//! The list of open connections, for SHOW PROCESSLIST and KILL.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use freshet_common::{Result, bail};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::Login;

/// How much of a running statement is kept to be shown.
const STATEMENT_BYTES_MAX: usize = 4096;

#[derive(Default)]
pub struct Processes {
    entries: Mutex<BTreeMap<u32, Entry>>,
    questions: AtomicU64,
    errors: Mutex<BTreeMap<u16, u64>>,
}

/// A connection that has logged in.
#[derive(Clone, Debug)]
pub struct Process {
    pub id: u32,
    pub user: String,
    pub peer: SocketAddr,
    pub database: Option<String>,
    /// The start of what it is running, if anything.
    pub statement: Option<String>,
    /// When it began that statement, or became idle.
    pub since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kill {
    Query,
    Connection,
}

struct Entry {
    process: Process,
    /// Each command has its own, so a KILL QUERY that comes late cannot stop the next one.
    interrupt: CancellationToken,
    /// The parent of every interrupt.
    killed: CancellationToken,
    closing: CancellationToken,
}

impl Processes {
    /// In order of id.
    pub fn list(&self) -> Vec<Process> {
        let entries = self.entries.lock();
        entries.values().map(|it| it.process.clone()).collect()
    }

    pub fn count(&self) -> usize {
        self.entries.lock().len()
    }

    /// How many commands have run statements.
    pub fn questions(&self) -> u64 {
        self.questions.load(Ordering::Relaxed)
    }

    /// How many commands have failed with each error code.
    pub fn errors(&self) -> BTreeMap<u16, u64> {
        self.errors.lock().clone()
    }

    /// Asks every statement to stop, and those that its connection has yet to begin.
    pub fn interrupt_all(&self) {
        let entries = self.entries.lock();
        entries.values().for_each(|entry| entry.killed.cancel());
    }

    /// False if there is no such connection here. With an `owner`, it must be that user's.
    pub fn kill(&self, id: u32, kill: Kill, owner: Option<&str>) -> Result<bool> {
        let entries = self.entries.lock();
        let Some(entry) = entries.get(&id) else {
            return Ok(false);
        };
        if owner.is_some_and(|owner| owner != entry.process.user) {
            bail!(
                PrivilegeDenied,
                "Access denied: connection {id} is another user's, so KILL needs ADMIN_PRIV on *.*"
            );
        }
        match kill {
            Kill::Query => entry.interrupt.cancel(),
            Kill::Connection => {
                entry.killed.cancel();
                entry.closing.cancel();
            }
        }
        Ok(true)
    }

    pub(crate) fn add(&self, login: &Login, closing: CancellationToken) -> Listed<'_> {
        let id = login.connection_id;
        let entry = Entry {
            process: Process {
                id,
                user: login.user.clone(),
                peer: login.peer,
                database: login.database.clone(),
                statement: None,
                since: Instant::now(),
            },
            interrupt: CancellationToken::new(),
            killed: CancellationToken::new(),
            closing,
        };
        self.entries.lock().insert(id, entry);
        Listed {
            processes: self,
            id,
        }
    }
}

/// A connection's place in the list, which it leaves when this is dropped.
pub(crate) struct Listed<'a> {
    processes: &'a Processes,
    id: u32,
}

impl Listed<'_> {
    /// Returns the token by which the statement is asked to stop.
    pub fn begin(&self, sql: &str) -> CancellationToken {
        self.processes.questions.fetch_add(1, Ordering::Relaxed);
        let statement = without_secrets(&sql[..sql.floor_char_boundary(STATEMENT_BYTES_MAX)]);
        self.update(|entry| {
            entry.process.statement = Some(statement);
            entry.process.since = Instant::now();
            entry.interrupt = entry.killed.child_token();
            entry.interrupt.clone()
        })
    }

    pub fn count_error(&self, code: u16) {
        *self.processes.errors.lock().entry(code).or_default() += 1;
    }

    pub fn rest(&self, user: &str, database: Option<&str>) {
        self.update(|Entry { process, .. }| {
            user.clone_into(&mut process.user);
            process.database = database.map(str::to_owned);
            process.statement = None;
            process.since = Instant::now();
        });
    }

    fn update<T>(&self, change: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.processes.entries.lock();
        change(entries.get_mut(&self.id).expect("ids are not shared"))
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.processes.entries.lock().remove(&self.id);
    }
}

/// Ends a statement at the first word that a password may follow.
fn without_secrets(sql: &str) -> String {
    let lower = sql.to_ascii_lowercase();
    let ends = ["identified", "password"].map(|word| Some(lower.find(word)? + word.len()));
    match ends.into_iter().flatten().min() {
        Some(end) => format!("{} ...", &sql[..end]),
        None => sql.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_listed_statement_holds_no_password() {
        for (sql, listed) in [
            (
                "CREATE USER é Identified BY 'x'",
                "CREATE USER é Identified ...",
            ),
            ("SET PASSWORD = PASSWORD('x')", "SET PASSWORD ..."),
            ("SELECT 'x'", "SELECT 'x'"),
        ] {
            assert_eq!(super::without_secrets(sql), listed);
        }
    }
}

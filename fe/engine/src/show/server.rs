//! The statements that show the server: its processes, its status and what it supports.

use freshet_types::schema::ColumnType;
use freshet_types::schema::ColumnType::BigInt;

use crate::context::StatementContext;
use crate::dialect::{CHARACTER_SET, COLLATION, STORAGE_ENGINE};
use crate::listing::{Listing, cells};

const TEXT: ColumnType = ColumnType::String;
/// How much of a statement SHOW PROCESSLIST gives without FULL.
const INFO_CHARS_MAX: usize = 100;

/// Returns the process list, and a warning for each node that could not be asked.
pub async fn processes(context: &StatementContext<'_>, full: bool) -> (Listing, Vec<String>) {
    let (processes, errors) = context.engine.processes.list_all(&context.state).await;
    let mut listing = Listing::new(&[
        ("Id", BigInt),
        ("User", TEXT),
        ("Host", TEXT),
        ("db", TEXT),
        ("Command", TEXT),
        ("Time", BigInt),
        ("State", TEXT),
        ("Info", TEXT),
        ("Memory", BigInt),
        ("Frontend", TEXT),
    ]);
    let chars_max = if full { usize::MAX } else { INFO_CHARS_MAX };
    let owner = context.privileges.restricted_to_user();
    for process in processes
        .into_iter()
        .filter(|it| owner.is_none_or(|owner| owner == it.user))
    {
        let state = process.statement.as_ref().map_or("", |_| "executing");
        let info = process
            .statement
            .map(|sql| sql.chars().take(chars_max).collect::<String>());
        listing.push(cells![
            process.id,
            process.user,
            process.host,
            process.database,
            process.command,
            process.seconds,
            state,
            info,
            process.memory_bytes,
            process.frontend
        ]);
    }
    let warnings = errors
        .iter()
        .map(|cause| format!("The list is incomplete: {cause}"));
    (listing, warnings.collect())
}

pub fn status(context: &StatementContext<'_>) -> Listing {
    let processes = &context.engine.processes.local;
    let running = processes.list().into_iter().flat_map(|it| it.running);
    let mut listing =
        Listing::of_text(&["Variable_name", "Value"]).ignoring_case_in(&["Variable_name"]);
    listing.push(cells!["Questions", processes.questions()]);
    listing.push(cells!["Slow_queries", processes.slow_count()]);
    listing.push(cells![
        "Ssl_cipher",
        context.client.login.cipher.unwrap_or_default()
    ]);
    listing.push(cells!["Threads_connected", processes.connection_count()]);
    listing.push(cells!["Threads_running", running.count()]);
    listing.push(cells!["Uptime", context.engine.started.elapsed().as_secs()]);
    listing
}

pub fn character_sets() -> Listing {
    let mut listing = Listing::new(&[
        ("Charset", TEXT),
        ("Description", TEXT),
        ("Default collation", TEXT),
        ("Maxlen", BigInt),
    ]);
    listing.push(cells![CHARACTER_SET, "UTF-8 Unicode", COLLATION, "4"]);
    listing
}

pub fn collations() -> Listing {
    let mut listing = Listing::new(&[
        ("Collation", TEXT),
        ("Charset", TEXT),
        ("Id", BigInt),
        ("Default", TEXT),
        ("Compiled", TEXT),
        ("Sortlen", BigInt),
        ("Pad_attribute", TEXT),
    ]);
    listing.push(cells![
        COLLATION,
        CHARACTER_SET,
        "309",
        "Yes",
        "Yes",
        "1",
        "NO PAD"
    ]);
    listing
}

pub fn engines() -> Listing {
    let mut listing = Listing::of_text(&[
        "Engine",
        "Support",
        "Comment",
        "Transactions",
        "XA",
        "Savepoints",
    ]);
    listing.push(cells![
        STORAGE_ENGINE,
        "DEFAULT",
        "Replicated columnar tablets",
        "YES",
        "NO",
        "NO"
    ]);
    listing
}

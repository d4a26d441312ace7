//! The statements that show this frontend: its connections, its status and what it supports.

use freshet_common::schema::ColumnType::{self, BigInt};

use super::ENGINE;
use super::listing::{Listing, cells};
use crate::context::Context;
use crate::session::{CHARACTER_SET, COLLATION};

const TEXT: ColumnType = ColumnType::String;
/// How much of a statement SHOW PROCESSLIST gives without FULL.
const INFO_CHARS_MAX: usize = 100;

pub fn processes(context: &Context<'_>, full: bool) -> Listing {
    let mut listing = Listing::new(&[
        ("Id", BigInt),
        ("User", TEXT),
        ("Host", TEXT),
        ("db", TEXT),
        ("Command", TEXT),
        ("Time", BigInt),
        ("State", TEXT),
        ("Info", TEXT),
    ]);
    let chars_max = if full { usize::MAX } else { INFO_CHARS_MAX };
    let processes = context.node.processes.list().into_iter();
    let owner = context.rights.confined_to();
    for process in processes.filter(|process| owner.is_none_or(|owner| owner == process.user)) {
        let (command, state) = match process.statement {
            Some(_) => ("Query", "executing"),
            None => ("Sleep", ""),
        };
        let info = process
            .statement
            .map(|sql| sql.chars().take(chars_max).collect::<String>());
        listing.push(cells![
            process.id,
            process.user,
            process.peer,
            process.database,
            command,
            process.since.elapsed().as_secs(),
            state,
            info
        ]);
    }
    listing
}

pub fn status(context: &Context<'_>) -> Listing {
    let processes = &context.node.processes;
    let running = processes.list().into_iter().flat_map(|it| it.statement);
    let mut listing =
        Listing::of_text(&["Variable_name", "Value"]).ignoring_case_in(&["Variable_name"]);
    listing.push(cells!["Questions", processes.questions()]);
    listing.push(cells![
        "Ssl_cipher",
        context.client.login.cipher.unwrap_or_default()
    ]);
    listing.push(cells!["Threads_connected", processes.count()]);
    listing.push(cells!["Threads_running", running.count()]);
    listing.push(cells!["Uptime", context.node.started.elapsed().as_secs()]);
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
        ENGINE,
        "DEFAULT",
        "Replicated columnar tablets",
        "YES",
        "NO",
        "NO"
    ]);
    listing
}

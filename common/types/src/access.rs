//! Account names, privileges and the levels at which privileges are granted. The parser produces
//! these types, the catalog stores them, and sessions check them.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, bail, error};

const USER_CHARS_MAX: usize = 64;
const LOCAL_HOST: &str = "localhost";
const WILDCARD: char = '%';

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AccountName {
    pub user: String,
    /// Where the account's clients may connect from: `localhost`, an IP address, or a prefix of one
    /// followed by `%`.
    pub host: String,
}

impl AccountName {
    /// Validates a name. With no host, clients may connect from anywhere.
    pub fn new(user: String, host: Option<String>) -> Result<Self> {
        // HTTP's Basic authentication cannot carry a colon in a name.
        if user.is_empty() || user.chars().count() > USER_CHARS_MAX || user.contains([':', '\0']) {
            bail!(
                Invalid,
                "Incorrect user name '{user:.100}': it must have 1 to {USER_CHARS_MAX} characters, and no colon"
            );
        }
        let host = host.map_or(WILDCARD.to_string(), |host| host.to_lowercase());
        let is_address_start = |start: &str| {
            let is_v4 = start.chars().all(|c| c.is_ascii_digit() || c == '.');
            let is_v6 =
                start.contains(':') && start.chars().all(|c| c.is_ascii_hexdigit() || c == ':');
            start.len() < 40 && (is_v4 || is_v6)
        };
        let host = match (host.parse::<IpAddr>(), host.strip_suffix(WILDCARD)) {
            (Ok(address), _) => address.to_canonical().to_string(),
            (_, Some(start)) if is_address_start(start) => host,
            _ if host == LOCAL_HOST => host,
            _ => bail!(
                Invalid,
                "Incorrect host '{host:.100}': it must be '%', 'localhost', an IP address, or the start of one such as '10.1.%'"
            ),
        };
        Ok(Self { user, host })
    }

    pub fn root() -> Self {
        Self {
            user: "root".to_owned(),
            host: WILDCARD.to_string(),
        }
    }

    /// How closely the account's host matches a client at `peer`, or `None` if that client cannot
    /// use the account. When a user has several accounts that match, the highest rank applies.
    pub fn match_rank(&self, peer: IpAddr) -> Option<usize> {
        let peer = peer.to_canonical();
        match self.host.strip_suffix(WILDCARD) {
            Some(start) => peer.to_string().starts_with(start).then_some(start.len()),
            None if self.host == LOCAL_HOST => peer.is_loopback().then_some(usize::MAX - 1),
            None => (self.host == peer.to_string()).then_some(usize::MAX),
        }
    }
}

/// Formats the name as SQL writes it: `'user'@'host'`.
impl fmt::Display for AccountName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.replace('\\', "\\\\").replace('\'', "''");
        write!(formatter, "'{user}'@'{}'", self.host)
    }
}

/// The error for a failed login. It does not reveal whether the account or the password was wrong.
pub fn access_denied_error(user: &str, peer: IpAddr, has_password: bool) -> Error {
    let password = if has_password { "YES" } else { "NO" };
    error!(
        AccessDenied,
        "Access denied for user '{user}'@'{}' (using password: {password})",
        peer.to_canonical()
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Privilege {
    Select,
    /// `Insert`, `Update` and `Delete` together. An account that has all three at one level is
    /// stored with this privilege instead.
    Load,
    Insert,
    Update,
    Delete,
    Alter,
    Create,
    Drop,
    Show,
    /// Every other privilege, and the right to grant them.
    Admin,
}

impl Privilege {
    /// The privileges that make up [`Self::Load`]. From cluster version 2 on, each can be granted
    /// separately.
    pub const WRITES: [Self; 3] = [Self::Insert, Self::Update, Self::Delete];

    pub const ALL: [Self; 10] = [
        Self::Select,
        Self::Load,
        Self::Insert,
        Self::Update,
        Self::Delete,
        Self::Alter,
        Self::Create,
        Self::Drop,
        Self::Show,
        Self::Admin,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Select => "SELECT_PRIV",
            Self::Load => "LOAD_PRIV",
            Self::Insert => "INSERT",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Alter => "ALTER_PRIV",
            Self::Create => "CREATE_PRIV",
            Self::Drop => "DROP_PRIV",
            Self::Show => "SHOW_PRIV",
            Self::Admin => "ADMIN_PRIV",
        }
    }

    pub fn is_part_of_load(self) -> bool {
        Self::WRITES.contains(&self)
    }

    pub fn implies(self, other: Self) -> bool {
        self == other
            || self == Self::Admin
            || other == Self::Show
            || (self == Self::Load && other.is_part_of_load())
    }
}

/// What a privilege is granted on. Objects are identified by name, so a grant may be made before
/// its object exists, and remains after the object is dropped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GrantLevel {
    Global,
    Database(String),
    /// A database, and a table, view or stream in it.
    Object(String, String),
}

impl GrantLevel {
    pub fn database(&self) -> Option<&str> {
        match self {
            Self::Global => None,
            Self::Database(database) | Self::Object(database, _) => Some(database),
        }
    }

    /// The next level up, whose grants cover this one too.
    pub fn parent(&self) -> Option<Self> {
        match self {
            Self::Global => None,
            Self::Database(_) => Some(Self::Global),
            Self::Object(database, _) => Some(Self::Database(database.clone())),
        }
    }
}

/// Formats the level as `GRANT` writes it, such as `*.*`.
impl fmt::Display for GrantLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |name: &str| format!("`{}`", name.replace('`', "``"));
        match self {
            Self::Global => formatter.write_str("*.*"),
            Self::Database(database) => write!(formatter, "{}.*", quoted(database)),
            Self::Object(database, name) => {
                write!(formatter, "{}.{}", quoted(database), quoted(name))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: &str) -> Result<AccountName> {
        AccountName::new("ann".to_owned(), Some(host.to_owned()))
    }

    #[test]
    fn the_closest_host_fits_best() {
        let fit = |host, peer: &str| at(host).unwrap().match_rank(peer.parse().unwrap());
        let fits = ["%", "127.%", "127.0.%", "LocalHost", "127.0.0.1"]
            .map(|host| fit(host, "::ffff:127.0.0.1").unwrap());
        assert!(fits.is_sorted_by(|a, b| a < b), "{fits:?}");
        for host in ["127.%", "localhost", "10.1.2.30", "10.1.2.30%", "fe80:%"] {
            assert_eq!(fit(host, "10.1.2.3"), None, "{host}");
        }
    }

    #[test]
    fn hosts_that_could_never_match_are_refused() {
        for host in ["", "db.example", "%.1", "10.%.3", "10.0.0.0/8", "abc%"] {
            assert!(at(host).is_err(), "{host}");
        }
    }
}

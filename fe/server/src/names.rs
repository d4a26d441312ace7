//! Finding what a statement's names stand for, and the names that Freshet reserves.

use std::sync::Arc;

use freshet_meta::{Object, State, Stream, Table, View};
use freshet_syntax::Name;
use freshet_types::access::Level;
pub use freshet_types::schema::{DELETE_SIGN, column_position};
use freshet_types::{DatabaseId, Error, ErrorKind, Result, bail, error};

pub const SYSTEM_DATABASE: &str = "information_schema";
/// It is not listed, and holds only the tables that tools read by name.
pub const MYSQL_DATABASE: &str = "mysql";

pub const SEQUENCE: &str = "__DORIS_SEQUENCE_COL__";
pub const COMMIT_TSO: &str = "__DORIS_COMMIT_TSO_COL__";

/// A row's identity, which only the queries behind UPDATE, DELETE and MERGE can name.
pub const ROW_TABLET: &str = "__FRESHET_ROW_TABLET__";
pub const ROW_TSO: &str = "__FRESHET_ROW_TSO__";
pub const ROW_LSN: &str = "__FRESHET_ROW_LSN__";

pub const NAME_CHARS_MAX: usize = 64;

pub fn is_system_database(name: &str) -> bool {
    name.eq_ignore_ascii_case(SYSTEM_DATABASE)
}

/// Checks the name of a new database, table, view, stream or partition.
pub fn check_new_name(what: &str, name: &str) -> Result<()> {
    if name.trim().is_empty() || name.chars().count() > NAME_CHARS_MAX {
        bail!(
            Invalid,
            "Incorrect {what} name '{name}': it must have 1 to {NAME_CHARS_MAX} characters"
        );
    }
    Ok(())
}

/// The object of a DROP. A missing one is `None` if the statement said IF EXISTS.
pub fn to_drop<T>(found: Result<T>, if_exists: bool) -> Result<Option<T>> {
    let missing = |kind| matches!(kind, ErrorKind::UnknownDatabase | ErrorKind::UnknownTable);
    match found {
        Err(error) if if_exists && missing(error.kind) => Ok(None),
        Err(error) if missing(error.kind) => {
            Err(Error::new(ErrorKind::NoTableToDrop, error.message))
        }
        found => found.map(Some),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Table,
    View,
    Stream,
}

impl Kind {
    pub fn of(object: &Object) -> Self {
        match object {
            Object::Table(_) => Self::Table,
            Object::View(_) => Self::View,
            Object::Stream(_) => Self::Stream,
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::View => "view",
            Self::Stream => "stream",
        }
    }
}

/// A state, and the database that names without one are in.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub state: &'a State,
    pub default_database: Option<&'a str>,
}

impl<'a> Names<'a> {
    pub fn database_name<'b>(self, given: Option<&'b str>) -> Result<&'b str>
    where
        'a: 'b,
    {
        let name = given.or(self.default_database);
        name.ok_or_else(|| error!(NoDatabaseSelected, "No database selected"))
    }

    /// What a privilege on this name is granted on, whether or not anything has the name.
    pub fn level(self, name: &Name) -> Result<Level> {
        let database = self.database_name(name.database.as_deref())?;
        Ok(Level::Object(database.to_owned(), name.name.clone()))
    }

    /// The database of an object that may not exist yet.
    pub fn database_of(self, name: &Name) -> Result<DatabaseId> {
        let database = self.database_name(name.database.as_deref())?;
        if is_system_database(database) {
            bail!(Invalid, "Database '{SYSTEM_DATABASE}' is read-only");
        }
        self.state.database(database)
    }

    pub fn object(self, name: &Name) -> Result<&'a Object> {
        let database = self.database_name(name.database.as_deref())?;
        let unknown = || format!("Unknown table '{database}.{}'", name.name);
        let id = self.database_of(name).map_err(|cause| match cause.kind {
            ErrorKind::UnknownDatabase => Error::new(cause.kind, format!("{}: {cause}", unknown())),
            _ => cause,
        })?;
        let object = self.state.object(id, &name.name);
        object.ok_or_else(|| Error::new(ErrorKind::UnknownTable, unknown()))
    }

    /// `verb` is the start of the statement, if it has a form for each kind of object.
    pub fn table(self, name: &Name, verb: Option<&str>) -> Result<&'a Arc<Table>> {
        match self.object(name)? {
            Object::Table(id) => self.state.table(*id),
            other => Err(wrong_kind(name, other, Kind::Table, verb)),
        }
    }

    pub fn stream(self, name: &Name, verb: Option<&str>) -> Result<&'a Arc<Stream>> {
        match self.object(name)? {
            Object::Stream(id) => self.state.stream(*id),
            other => Err(wrong_kind(name, other, Kind::Stream, verb)),
        }
    }

    pub fn view(self, name: &Name, verb: Option<&str>) -> Result<&'a Arc<View>> {
        match self.object(name)? {
            Object::View(view) => Ok(view),
            other => Err(wrong_kind(name, other, Kind::View, verb)),
        }
    }

    pub fn base_table(self, stream: &Stream) -> Result<&'a Arc<Table>> {
        self.state.table(stream.table).map_err(|_| {
            error!(
                UnknownTable,
                "Unknown base table of stream '{}': it was dropped", stream.name
            )
        })
    }

    /// The database in which to create an object, or `None` if IF NOT EXISTS finds it there.
    pub fn vacancy(
        self,
        name: &Name,
        kind: Kind,
        if_not_exists: bool,
    ) -> Result<Option<DatabaseId>> {
        let database = self.database_of(name)?;
        check_new_name(kind.noun(), &name.name)?;
        match self.state.object(database, &name.name).map(Kind::of) {
            None => Ok(Some(database)),
            Some(found) if if_not_exists && found == kind => Ok(None),
            Some(found) => bail!(
                TableExists,
                "A {} named '{}' already exists",
                found.noun(),
                name.name
            ),
        }
    }
}

fn wrong_kind(name: &Name, found: &Object, wanted: Kind, verb: Option<&str>) -> Error {
    let found = Kind::of(found).noun();
    let advice = verb.map(|verb| format!("; use {verb} {}", found.to_uppercase()));
    error!(
        WrongObject,
        "'{name}' is a {found}, not a {}{}",
        wanted.noun(),
        advice.unwrap_or_default()
    )
}

//! The names of tables, views and streams, which a database and a catalog may qualify.

use std::fmt;

use freshet_types::{Result, bail};

use crate::error::unsupported;

/// The name of a table, view or stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QualifiedName {
    pub database: Option<String>,
    pub name: String,
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.database {
            Some(database) => write!(formatter, "{database}.{}", self.name),
            None => formatter.write_str(&self.name),
        }
    }
}

impl QualifiedName {
    /// Builds a name from the parts of `[[internal.]database.]name`.
    pub(crate) fn from_path(mut path: Vec<String>) -> Result<Self> {
        match path.as_slice() {
            [_] | [_, _] => {}
            [catalog, _, _] => check_catalog(catalog)?,
            _ => bail!(
                Syntax,
                "Syntax error: '{}' is not a table name",
                path.join(".")
            ),
        }
        let name = path.pop().expect("the path is not empty");
        Ok(Self {
            database: path.pop(),
            name,
        })
    }

    /// Reads this as the name of a database. Its qualifier, if it has one, is then a catalog.
    pub(crate) fn into_database(self) -> Result<String> {
        self.database.as_deref().map(check_catalog).transpose()?;
        Ok(self.name)
    }
}

fn check_catalog(catalog: &str) -> Result<()> {
    if catalog.eq_ignore_ascii_case("internal") {
        Ok(())
    } else {
        Err(unsupported(format_args!("Catalog '{catalog}'")))
    }
}

//! Parses SHOW.

use freshet_types::Result;

use super::session::SCOPES;
use crate::parser::Parser;
use crate::{Filter, Name, Scope, Show};

impl Parser<'_> {
    pub(super) fn show(&mut self) -> Result<Show> {
        let show = self.show_subject()?;
        self.refuse(
            "SHOW with",
            &["ORDER BY", "LIMIT", "PARTITION", "PARTITIONS", "WHERE"],
        )?;
        Ok(show)
    }

    fn show_subject(&mut self) -> Result<Show> {
        let full = self.eat("FULL");
        if self.eat("TABLES") {
            return Ok(Show::Tables {
                full,
                database: self.in_database()?,
                filter: self.filter()?,
            });
        } else if self.eat_any(&["COLUMNS", "FIELDS"]) {
            return Ok(Show::Columns {
                full,
                table: self.in_table()?,
                filter: self.filter()?,
            });
        } else if self.eat("PROCESSLIST") {
            return Ok(Show::Processes { full });
        } else if full {
            return Err(self.unknown_form("SHOW FULL"));
        }
        let scope = self.eat_choice(SCOPES);
        Ok(if self.eat("VARIABLES") {
            Show::Variables {
                scope: scope.unwrap_or(Scope::Session),
                // Variable names are in lower case, and a pattern matches them in any case.
                filter: self.filter()?.map(|filter| match filter {
                    Filter::Like(pattern) => Filter::Like(pattern.to_lowercase()),
                    other => other,
                }),
            }
        } else if self.eat("STATUS") {
            Show::Status {
                filter: self.filter()?,
            }
        } else if scope.is_some() {
            return Err(self.unknown_form("SHOW"));
        } else if self.eat_any(&["DATABASES", "SCHEMAS"]) {
            Show::Databases {
                filter: self.filter()?,
            }
        } else if self.eat("VIEWS") {
            Show::Views {
                database: self.in_database()?,
                filter: self.filter()?,
            }
        } else if self.eat("STREAMS") {
            Show::Streams {
                database: self.in_database()?,
                filter: self.filter()?,
            }
        } else if self.eat("PARTITIONS") {
            Show::Partitions {
                table: self.in_table()?,
                filter: self.filter()?,
            }
        } else if self.eat("TABLETS") {
            Show::Tablets {
                table: self.in_table()?,
            }
        } else if self.eat_any(&["CREATE DATABASE", "CREATE SCHEMA"]) {
            Show::CreateDatabase(self.database_name()?)
        } else if self.eat("CREATE TABLE") {
            Show::CreateTable(self.name()?)
        } else if self.eat("CREATE VIEW") {
            Show::CreateView(self.name()?)
        } else if self.eat("CREATE STREAM") {
            Show::CreateStream(self.name()?)
        } else if self.eat("TABLE STATUS") {
            Show::TableStatus {
                database: self.in_database()?,
                filter: self.filter()?,
            }
        } else if self.eat_any(&["INDEX", "INDEXES", "KEYS"]) {
            Show::Index {
                table: self.in_table()?,
                filter: self.filter()?,
            }
        } else if self.eat_any(&["CHARACTER SET", "CHAR SET", "CHARSET"]) {
            Show::CharacterSets {
                filter: self.filter()?,
            }
        } else if self.eat("COLLATION") {
            Show::Collations {
                filter: self.filter()?,
            }
        } else if self.eat_any(&["ENGINES", "STORAGE ENGINES"]) {
            Show::Engines
        } else if self.eat("CATALOG RECYCLE BIN") {
            self.refuse("SHOW CATALOG RECYCLE BIN with", &["LIKE"])?;
            Show::RecycleBin {
                filter: self.filter()?,
            }
        } else if self.eat("TRANSACTION") {
            Show::Transactions {
                database: self.in_database()?,
                filter: self.filter()?,
            }
        } else if self.eat("WARNINGS") {
            Show::Warnings
        } else if self.eat("FRONTENDS") {
            Show::Frontends
        } else if self.eat("BACKENDS") {
            Show::Backends
        } else if self.eat("CREATE") {
            return Err(self.unknown_form("SHOW CREATE"));
        } else {
            return Err(self.unknown_form("SHOW"));
        })
    }

    fn in_database(&mut self) -> Result<Option<String>> {
        self.eat_any(&["FROM", "IN"])
            .then(|| self.database_name())
            .transpose()
    }

    /// Parses `FROM table [FROM database]`.
    fn in_table(&mut self) -> Result<Name> {
        if !self.eat("IN") {
            self.expect("FROM")?;
        }
        let Name { database, name } = self.name()?;
        Ok(Name {
            database: self.in_database()?.or(database),
            name,
        })
    }

    fn filter(&mut self) -> Result<Option<Filter>> {
        match self.if_after("LIKE", Self::string)? {
            Some(pattern) => Ok(Some(Filter::Like(pattern))),
            None => self.if_after("WHERE", |parser| {
                Ok(Filter::Where(Box::new(parser.expression()?)))
            }),
        }
    }
}

//! Transactions, KILL, SET and SHOW.

use freshet_types::Result;

use crate::lexer::Kind;
use crate::parser::{Parser, unsupported};
use crate::{Cell, Filter, Name, Scope, Setting, Show, Statement};

const SCOPES: &[(&str, Scope)] = &[
    ("SESSION", Scope::Session),
    ("LOCAL", Scope::Session),
    ("GLOBAL", Scope::Global),
];

const VARIABLE_SCOPES: &[(&str, Scope)] = &[
    ("@@session .", Scope::Session),
    ("@@local .", Scope::Session),
    ("@@global .", Scope::Global),
];

const ISOLATION_LEVELS: &[(&str, &str)] = &[
    ("READ UNCOMMITTED", "READ-UNCOMMITTED"),
    ("READ COMMITTED", "READ-COMMITTED"),
    ("REPEATABLE READ", "REPEATABLE-READ"),
    ("SERIALIZABLE", "SERIALIZABLE"),
];

impl Parser<'_> {
    pub(super) fn transaction_control(&mut self, statement: Statement) -> Result<Statement> {
        self.eat("WORK");
        if statement == Statement::Begin {
            self.eat("READ WRITE");
            self.refuse(
                "BEGIN",
                &["READ ONLY", "WITH LABEL", "WITH CONSISTENT SNAPSHOT"],
            )?;
        } else if self.at("TO") {
            return Err(unsupported("ROLLBACK TO SAVEPOINT"));
        } else {
            self.eat("AND NO CHAIN");
            self.eat("NO RELEASE");
            self.refuse("Ending a transaction with", &["AND CHAIN", "RELEASE"])?;
        }
        Ok(statement)
    }

    pub(super) fn kill(&mut self) -> Result<Statement> {
        let query_only = self.choose(&[("QUERY", true), ("CONNECTION", false)]);
        Ok(Statement::Kill {
            connection: self.unsigned("a connection id")?,
            query_only: query_only.unwrap_or(false),
        })
    }

    pub(super) fn set(&mut self) -> Result<Vec<Setting>> {
        let others = [
            "PROPERTY",
            "ROLE",
            "DEFAULT ROLE",
            "PERSIST",
            "PERSIST_ONLY",
        ];
        self.refuse("SET", &others)?;
        // As in MySQL, a scope keyword holds until the next one.
        let mut scope = Scope::Session;
        self.list(|parser| {
            scope = parser.choose(SCOPES).unwrap_or(scope);
            parser.setting(scope)
        })
    }

    fn setting(&mut self, scope: Scope) -> Result<Setting> {
        if self.eat_any(&["NAMES", "CHARACTER SET", "CHAR SET", "CHARSET"]) {
            let character_set = self.name_or_default()?;
            let collation = self.after("COLLATE", Self::name_or_default)?.flatten();
            return Ok(Setting::Names {
                character_set,
                collation,
            });
        }
        if self.eat("TRANSACTION") {
            return self.isolation_level(scope);
        }
        let (scope, name) = if let Some(scope) = self.choose(VARIABLE_SCOPES) {
            (scope, self.identifier()?)
        } else if self.token.kind != Kind::Variable {
            (scope, self.identifier()?)
        } else if self.token.text.starts_with("@@") {
            (Scope::Session, self.advance().text[2..].to_owned())
        } else {
            return self.user_variable();
        };
        self.expect_assignment()?;
        let is_bare_word = matches!(self.token.kind, Kind::Word | Kind::QuotedName)
            && !self.token.is_any(&["NULL", "DEFAULT", "TRUE", "FALSE"])
            && self.ahead().at_end_of_cell();
        let value = if is_bare_word {
            Cell::Text(self.advance().value())
        } else {
            self.cell()?
        };
        Ok(Setting::System {
            scope,
            name: name.to_lowercase(),
            value,
        })
    }

    fn user_variable(&mut self) -> Result<Setting> {
        let name = self.advance().text[1..].to_lowercase();
        self.expect_assignment()?;
        if self.at("DEFAULT") {
            return Err(self.expected("an expression"));
        }
        Ok(Setting::User {
            name,
            value: self.cell()?,
        })
    }

    fn expect_assignment(&mut self) -> Result<()> {
        if self.eat(":=") {
            Ok(())
        } else {
            self.expect("=")
        }
    }

    fn name_or_default(&mut self) -> Result<Option<String>> {
        (!self.eat("DEFAULT"))
            .then(|| Ok(self.word_or_string()?.to_lowercase()))
            .transpose()
    }

    fn isolation_level(&mut self, scope: Scope) -> Result<Setting> {
        self.refuse("SET TRANSACTION", &["READ ONLY", "READ WRITE"])?;
        self.expect("ISOLATION LEVEL")?;
        let Some(level) = self.choose(ISOLATION_LEVELS) else {
            return Err(self.expected("an isolation level"));
        };
        let name = "transaction_isolation".to_owned();
        Ok(Setting::System {
            scope,
            name,
            value: Cell::Text(level.to_owned()),
        })
    }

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
            return Err(self.other_form("SHOW FULL"));
        }
        let scope = self.choose(SCOPES);
        Ok(if self.eat("VARIABLES") {
            Show::Variables {
                scope: scope.unwrap_or(Scope::Session),
                // The names are in lower case, and match in any.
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
            return Err(self.other_form("SHOW"));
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
            return Err(self.other_form("SHOW CREATE"));
        } else {
            return Err(self.other_form("SHOW"));
        })
    }

    fn in_database(&mut self) -> Result<Option<String>> {
        self.eat_any(&["FROM", "IN"])
            .then(|| self.database_name())
            .transpose()
    }

    /// `FROM table [FROM database]`.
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
        match self.after("LIKE", Self::string)? {
            Some(pattern) => Ok(Some(Filter::Like(pattern))),
            None => self.after("WHERE", |parser| {
                Ok(Filter::Where(Box::new(parser.expression()?)))
            }),
        }
    }
}

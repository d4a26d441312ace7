//! Parses the statements that control a session: BEGIN, COMMIT, ROLLBACK, KILL and SET.

use freshet_types::Result;

use crate::error::unsupported;
use crate::lexer::TokenKind;
use crate::parser::Parser;
use crate::{AssignedValue, SetItem, Statement, VariableScope};

pub(super) const SCOPES: &[(&str, VariableScope)] = &[
    ("SESSION", VariableScope::Session),
    ("LOCAL", VariableScope::Session),
    ("GLOBAL", VariableScope::Global),
];

const VARIABLE_SCOPES: &[(&str, VariableScope)] = &[
    ("@@session .", VariableScope::Session),
    ("@@local .", VariableScope::Session),
    ("@@global .", VariableScope::Global),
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
        let query_only = self.eat_choice(&[("QUERY", true), ("CONNECTION", false)]);
        Ok(Statement::Kill {
            connection: self.unsigned("a connection id")?,
            query_only: query_only.unwrap_or(false),
        })
    }

    pub(super) fn set(&mut self) -> Result<Vec<SetItem>> {
        let others = [
            "PROPERTY",
            "ROLE",
            "DEFAULT ROLE",
            "PERSIST",
            "PERSIST_ONLY",
        ];
        self.refuse("SET", &others)?;
        // As in MySQL, a scope keyword holds until the next one.
        let mut scope = VariableScope::Session;
        self.list(|parser| {
            scope = parser.eat_choice(SCOPES).unwrap_or(scope);
            parser.setting(scope)
        })
    }

    fn setting(&mut self, scope: VariableScope) -> Result<SetItem> {
        if self.eat_any(&["NAMES", "CHARACTER SET", "CHAR SET", "CHARSET"]) {
            let character_set = self.name_or_default()?;
            let collation = self.if_after("COLLATE", Self::name_or_default)?.flatten();
            return Ok(SetItem::Names {
                character_set,
                collation,
            });
        }
        if self.eat("TRANSACTION") {
            return self.isolation_level(scope);
        }
        let (scope, name) = if let Some(scope) = self.eat_choice(VARIABLE_SCOPES) {
            (scope, self.identifier()?)
        } else if self.token.kind != TokenKind::Variable {
            (scope, self.identifier()?)
        } else if self.token.text.starts_with("@@") {
            (VariableScope::Session, self.advance().text[2..].to_owned())
        } else {
            return self.user_variable();
        };
        self.expect_assignment()?;
        let is_bare_word = matches!(self.token.kind, TokenKind::Word | TokenKind::QuotedName)
            && !self.token.is_any(&["NULL", "DEFAULT", "TRUE", "FALSE"])
            && self.ahead().at_end_of_value();
        let value = if is_bare_word {
            AssignedValue::Text(self.advance().value())
        } else {
            self.assigned_value()?
        };
        Ok(SetItem::System {
            scope,
            name: name.to_lowercase(),
            value,
        })
    }

    fn user_variable(&mut self) -> Result<SetItem> {
        let name = self.advance().text[1..].to_lowercase();
        self.expect_assignment()?;
        if self.at("DEFAULT") {
            return Err(self.expected("an expression"));
        }
        Ok(SetItem::User {
            name,
            value: self.assigned_value()?,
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

    fn isolation_level(&mut self, scope: VariableScope) -> Result<SetItem> {
        self.refuse("SET TRANSACTION", &["READ ONLY", "READ WRITE"])?;
        self.expect("ISOLATION LEVEL")?;
        let Some(level) = self.eat_choice(ISOLATION_LEVELS) else {
            return Err(self.expected("an isolation level"));
        };
        let name = "transaction_isolation".to_owned();
        Ok(SetItem::System {
            scope,
            name,
            value: AssignedValue::Text(level.to_owned()),
        })
    }
}

//! Parses the statements on accounts and grants. A password is hashed as soon as it is read.

use std::collections::BTreeSet;

use freshet_types::access::AccountName;
use freshet_types::access::Privilege::{self, Admin, Alter, Create, Drop, Select, Show};
use freshet_types::{Password, Result};

use crate::error::unsupported;
use crate::lexer::TokenKind;
use crate::parser::Parser;
use crate::{AccountStatement, Grant, GrantTarget, QualifiedName, Statement};

/// MySQL's names for privileges, where they differ from ours. The first match wins, so
/// `CREATE VIEW` must come before `CREATE`.
const MYSQL_PRIVILEGES: &[(&str, Privilege)] = &[
    ("SELECT", Select),
    ("ALTER", Alter),
    ("INDEX", Alter),
    ("CREATE VIEW", Create),
    ("CREATE", Create),
    ("DROP", Drop),
    ("SHOW VIEW", Show),
    ("SHOW DATABASES", Show),
    ("SHOW_VIEW_PRIV", Show),
    ("SUPER", Admin),
];

impl Parser<'_> {
    /// Returns `None`, and consumes nothing, if the statement is of another kind.
    pub(super) fn account_statement(&mut self) -> Result<Option<Statement>> {
        let statement = if self.eat("CREATE USER") {
            AccountStatement::Create {
                if_not_exists: self.eat("IF NOT EXISTS"),
                name: self.account_name()?,
                password: match self.at("IDENTIFIED") {
                    true => self.identified()?,
                    false => Password::None,
                },
            }
        } else if self.eat("ALTER USER") {
            AccountStatement::SetPassword {
                if_exists: self.eat("IF EXISTS"),
                name: self.account_or_own()?,
                password: self.identified()?,
            }
        } else if self.eat("SET PASSWORD") {
            AccountStatement::SetPassword {
                if_exists: false,
                name: self.if_after("FOR", Self::account_or_own)?.flatten(),
                password: self.assigned_password()?,
            }
        } else if self.eat("DROP USER") {
            AccountStatement::Drop {
                if_exists: self.eat("IF EXISTS"),
                names: self.list(Self::account_name)?,
            }
        } else if self.eat("GRANT") {
            AccountStatement::Grant(self.grant(true)?)
        } else if self.eat("REVOKE") {
            AccountStatement::Revoke(self.grant(false)?)
        } else if self.eat("SHOW GRANTS") {
            AccountStatement::ShowGrants(self.if_after("FOR", Self::account_or_own)?.flatten())
        } else if self.eat("SHOW ALL GRANTS") {
            AccountStatement::ShowAllGrants
        } else if self.eat("FLUSH PRIVILEGES") {
            // There is nothing to flush, since changes to accounts take effect as they commit.
            return Ok(Some(Statement::Empty));
        } else {
            return Ok(None);
        };
        self.refuse_more_options("An account statement")?;
        Ok(Some(Statement::Account(statement)))
    }

    fn account_name(&mut self) -> Result<AccountName> {
        let user = self.word_or_string()?;
        let host = if self.eat("@") {
            Some(self.word_or_string()?)
        } else if self.token.kind == TokenKind::Variable {
            Some(self.advance().text[1..].to_owned())
        } else {
            None
        };
        AccountName::new(user, host)
    }

    fn account_or_own(&mut self) -> Result<Option<AccountName>> {
        let is_own = self.eat_any(&["CURRENT_USER ( )", "CURRENT_USER", "USER ( )"]);
        (!is_own).then(|| self.account_name()).transpose()
    }

    /// Parses `IDENTIFIED [WITH plugin] BY 'password'`. Either plugin works with any account, so
    /// naming one changes nothing.
    fn identified(&mut self) -> Result<Password> {
        self.expect("IDENTIFIED")?;
        if let Some(plugin) = self.if_after("WITH", Self::word_or_string)?
            && !["mysql_native_password", "caching_sha2_password"].contains(&plugin.as_str())
        {
            return Err(unsupported(format_args!("Plugin '{plugin:.64}'")));
        }
        self.expect("BY")?;
        self.refuse("IDENTIFIED BY", &["PASSWORD", "RANDOM PASSWORD"])?;
        self.password()
    }

    fn assigned_password(&mut self) -> Result<Password> {
        self.expect("=")?;
        match self.eat("PASSWORD") {
            true => self.parenthesized(Self::password),
            false => self.password(),
        }
    }

    fn password(&mut self) -> Result<Password> {
        Ok(Password::new(&self.string()?))
    }

    fn grant(&mut self, is_giving: bool) -> Result<Grant> {
        let is_all = self.eat_any(&["ALL PRIVILEGES", "ALL"]);
        let mut privileges: BTreeSet<_> = match is_all {
            true => (Privilege::ALL.into_iter())
                .filter(|privilege| !privilege.is_part_of_load())
                .collect(),
            // USAGE is MySQL's word for no privileges.
            false if is_giving && self.eat("USAGE") => BTreeSet::new(),
            false => self.list(Self::privilege)?.into_iter().collect(),
        };
        self.expect("ON")?;
        self.eat("TABLE");
        let target = self.grant_target()?;
        self.expect(if is_giving { "TO" } else { "FROM" })?;
        if self.at("ROLE") {
            return Err(unsupported("A role"));
        }
        let accounts = self.list(Self::account_name)?;
        if is_giving && is_all && !self.eat("WITH GRANT OPTION") {
            privileges.remove(&Admin);
        }
        if self.at("WITH GRANT OPTION") {
            return Err(unsupported("WITH GRANT OPTION on anything but GRANT ALL"));
        }
        Ok(Grant {
            privileges,
            target,
            accounts,
        })
    }

    fn privilege(&mut self) -> Result<Privilege> {
        let ours = Privilege::ALL.map(|privilege| (privilege.name(), privilege));
        let privilege = self
            .eat_choice(&ours)
            .or_else(|| self.eat_choice(MYSQL_PRIVILEGES));
        if self.at("(") {
            return Err(unsupported("A privilege on columns"));
        }
        privilege.ok_or_else(|| self.expected("a privilege, such as SELECT_PRIV or LOAD_PRIV"))
    }

    fn grant_target(&mut self) -> Result<GrantTarget> {
        if self.eat_any(&["* . * . *", "internal . * . *", "* . *"]) {
            return Ok(GrantTarget::Global);
        }
        if self.eat("*") {
            return Ok(GrantTarget::Database(None));
        }
        let mut path = vec![self.identifier()?];
        while self.eat(".") {
            if self.eat("*") {
                let name = QualifiedName::from_path(path)?.into_database()?;
                return Ok(GrantTarget::Database(Some(name)));
            }
            path.push(match self.token.kind {
                TokenKind::Word => self.advance().value(),
                _ => self.identifier()?,
            });
        }
        QualifiedName::from_path(path).map(GrantTarget::Object)
    }
}

//! The statements on accounts and grants. A missing account name stands for the caller's own.

use std::collections::BTreeSet;

use freshet_types::Password;
use freshet_types::access::{AccountName, Privilege};

use crate::QualifiedName;

#[derive(Clone, Debug, PartialEq)]
pub enum AccountStatement {
    Create {
        if_not_exists: bool,
        name: AccountName,
        password: Password,
    },
    SetPassword {
        if_exists: bool,
        name: Option<AccountName>,
        password: Password,
    },
    Drop {
        if_exists: bool,
        names: Vec<AccountName>,
    },
    Grant(Grant),
    Revoke(Grant),
    ShowGrants(Option<AccountName>),
    ShowAllGrants,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub privileges: BTreeSet<Privilege>,
    pub target: GrantTarget,
    pub accounts: Vec<AccountName>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GrantTarget {
    Global,
    /// `None` stands for the current database.
    Database(Option<String>),
    Object(QualifiedName),
}

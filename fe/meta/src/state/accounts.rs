//! Accounts and their grants. Frontends read them to authenticate clients and check privileges.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::net::IpAddr;
use std::sync::Arc;

use freshet_types::access::{AccountName, GrantLevel, Privilege};
use freshet_types::{ClusterVersion, Password, Result, Tso, bail, error};
use serde::{Deserialize, Serialize};

use super::MetaState;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: AccountName,
    /// Distinguishes the account from a dropped one that had the same name.
    pub created: Tso,
    pub password: Password,
    /// No set is empty. A set that would hold every part of `LOAD_PRIV` holds `LOAD_PRIV` instead.
    pub grants: BTreeMap<GrantLevel, BTreeSet<Privilege>>,
}

/// Refers to one account for as long as it exists, whatever happens to its password and grants. It
/// does not match a later account with the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccountIdentity {
    pub name: AccountName,
    created: Tso,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AccountChange {
    Create(Password),
    Drop,
    SetPassword(Password),
    Grant(GrantLevel, BTreeSet<Privilege>),
    Revoke(GrantLevel, BTreeSet<Privilege>),
}

impl Account {
    pub fn identity(&self) -> AccountIdentity {
        AccountIdentity {
            name: self.name.clone(),
            created: self.created,
        }
    }

    /// Whether the account has a privilege at `level`, or at a level above it.
    pub fn has_privilege(&self, wanted: Privilege, level: &GrantLevel) -> bool {
        if wanted == Privilege::Load {
            // The parts of `LOAD_PRIV` may be granted at different levels.
            return Privilege::WRITES
                .iter()
                .all(|part| self.has_privilege(*part, level));
        }
        let levels = iter::successors(Some(level.clone()), GrantLevel::parent);
        let mut held = levels.flat_map(|level| self.grants.get(&level)).flatten();
        held.any(|privilege| privilege.implies(wanted))
    }

    /// Like [`Self::has_privilege`], but grants at higher levels do not count.
    pub fn has_privilege_at(&self, wanted: Privilege, level: &GrantLevel) -> bool {
        let mut held = self.grants.get(level).into_iter().flatten();
        held.any(|privilege| privilege.implies(wanted))
    }

    /// Whether the account has any privilege on a database or on something in it.
    pub fn has_any_privilege_in(&self, database: &str) -> bool {
        let mut levels = self.grants.keys();
        levels.any(|level| level.database().is_none_or(|name| name == database))
    }
}

impl MetaState {
    pub fn accounts(&self) -> impl Iterator<Item = &Arc<Account>> {
        self.accounts.values()
    }

    pub fn account(&self, name: &AccountName) -> Result<&Arc<Account>> {
        let account = self.accounts.get(name);
        account.ok_or_else(|| error!(UnknownAccount, "Account {name} does not exist"))
    }

    /// The account that an identity refers to, or `None` if it has been dropped.
    pub fn account_of(&self, identity: &AccountIdentity) -> Option<&Arc<Account>> {
        let account = self.accounts.get(&identity.name)?;
        (account.created == identity.created).then_some(account)
    }

    /// The account that a client at `peer` must log in to: the user's account whose host fits best.
    /// An account with no password accepts only loopback clients.
    pub fn account_for_login(&self, user: &str, peer: IpAddr) -> Option<&Arc<Account>> {
        let first = AccountName {
            user: user.to_owned(),
            host: String::new(),
        };
        let named = (self.accounts.range(first..)).take_while(|(name, _)| name.user == user);
        let fitting = named.filter_map(|(name, account)| Some((name.match_rank(peer)?, account)));
        let (_, account) = fitting.max_by_key(|(fit, _)| *fit)?;
        let has_no_password = account.password == Password::None;
        (!has_no_password || peer.to_canonical().is_loopback()).then_some(account)
    }

    pub(super) fn create_root(&mut self, password: &Password) -> Result<()> {
        let root = AccountName::root();
        self.change_account(&root, &AccountChange::Create(password.clone()))?;
        let everything = AccountChange::Grant(GrantLevel::Global, [Privilege::Admin].into());
        self.change_account(&root, &everything)
    }

    pub(super) fn change_account(
        &mut self,
        name: &AccountName,
        change: &AccountChange,
    ) -> Result<()> {
        if let AccountChange::Grant(_, privileges) | AccountChange::Revoke(_, privileges) = change
            && let Some(part) = privileges.iter().find(|it| it.is_part_of_load())
        {
            let feature = format!("{} apart from LOAD_PRIV", part.name());
            self.require_version(ClusterVersion::V2, &feature)?;
        }
        let mut account = match change {
            AccountChange::Create(_) if self.accounts.contains_key(name) => {
                bail!(AccountExists, "Account {name} already exists")
            }
            AccountChange::Create(_) => Account {
                name: name.clone(),
                created: self.last_tso(),
                password: Password::None,
                grants: BTreeMap::new(),
            },
            AccountChange::Drop | AccountChange::Revoke(..) if *name == AccountName::root() => {
                bail!(
                    Invalid,
                    "Account {name} cannot be dropped or lose a privilege"
                )
            }
            _ => Account::clone(self.account(name)?),
        };
        match change {
            AccountChange::Drop => {
                self.accounts.remove(name);
                return Ok(());
            }
            AccountChange::Create(password) | AccountChange::SetPassword(password) => {
                account.password = password.clone();
            }
            AccountChange::Grant(level, privileges) => {
                let held = account.grants.entry(level.clone()).or_default();
                *held = join_load(&split_load(held) | &split_load(privileges));
            }
            AccountChange::Revoke(level, privileges) => {
                let held = account.grants.entry(level.clone()).or_default();
                let (had, revoked) = (split_load(held), split_load(privileges));
                // If this succeeded, the user could believe that a grant at a higher level was
                // gone.
                if had.is_disjoint(&revoked) {
                    bail!(
                        Invalid,
                        "There is no such grant for {name} on {level}; see SHOW GRANTS"
                    );
                }
                *held = join_load(&had - &revoked);
            }
        }
        account.grants.retain(|_, held| !held.is_empty());
        self.accounts.insert(name.clone(), Arc::new(account));
        Ok(())
    }
}

/// Replaces `LOAD_PRIV` with its parts.
fn split_load(privileges: &BTreeSet<Privilege>) -> BTreeSet<Privilege> {
    let mut split = privileges.clone();
    if split.remove(&Privilege::Load) {
        split.extend(Privilege::WRITES);
    }
    split
}

/// Replaces the parts of `LOAD_PRIV` with `LOAD_PRIV` itself, if all of them are there. So a change
/// that names no part stores none, which frontends at cluster version 1 rely on.
fn join_load(mut privileges: BTreeSet<Privilege>) -> BTreeSet<Privilege> {
    if privileges.is_superset(&Privilege::WRITES.into()) {
        privileges.retain(|privilege| !privilege.is_part_of_load());
        privileges.insert(Privilege::Load);
    }
    privileges
}

#[cfg(test)]
mod tests {
    use freshet_types::access::Privilege::{Delete, Insert, Load, Select};

    use super::*;

    #[test]
    fn no_part_of_load_is_stored_before_version_2() -> Result<()> {
        let (mut state, name) = (MetaState::default(), AccountName::new("ann".into(), None)?);
        let grant =
            |it: &[_]| AccountChange::Grant(GrantLevel::Global, it.iter().copied().collect());
        state.change_account(&name, &AccountChange::Create(Password::None))?;
        state.change_account(&name, &grant(&[Select, Load]))?;
        assert!(state.change_account(&name, &grant(&[Insert])).is_err());
        let account = state.account(&name)?;
        assert_eq!(account.grants[&GrantLevel::Global], [Select, Load].into());
        assert!(account.has_privilege(Delete, &GrantLevel::Global));
        Ok(())
    }
}

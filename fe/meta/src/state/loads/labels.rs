//! Labels. A label names a write within its database, and while the label is in use, no other write
//! can commit with it. A client can therefore repeat a load whose outcome it never learned.

use std::time::Duration;

use freshet_types::{DatabaseId, Error, Result, Tso, WriteId, error};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;

/// A label that a write asks to take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteLabel {
    pub database: DatabaseId,
    pub name: String,
    pub write: WriteId,
    /// How long the label stays in use after the commit.
    pub keep: Duration,
}

/// The last write that took a label, and the TSO after which the label is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelUse {
    pub(super) write: WriteId,
    pub(super) expires: Tso,
}

/// The error for a label that another write has. Connectors parse this message, so keep its
/// wording.
pub fn label_used_error(name: &str, user: WriteId) -> Error {
    error!(
        LabelUsed,
        "errCode = 2, detailMessage = Label [{name}] has already been used, relate to txn [{user}]"
    )
}

impl MetaState {
    /// The last write that had a label, and the TSO after which the label is free.
    pub fn label_use(&self, database: DatabaseId, name: &str) -> Option<(WriteId, Tso)> {
        let used = self.labels.get(&(database, name.to_owned()))?;
        Some((used.write, used.expires))
    }

    /// Each label that a database remembers, in order, with its last write and the TSO after which
    /// it is free.
    pub fn labels_in(&self, database: DatabaseId) -> impl Iterator<Item = (&str, WriteId, Tso)> {
        let labels = self.labels.range((database, String::new())..);
        let labels = labels.take_while(move |((owner, _), _)| *owner == database);
        labels.map(|((_, name), used)| (name.as_str(), used.write, used.expires))
    }

    pub fn check_label(&self, database: DatabaseId, name: &str) -> Result<()> {
        match self.label_use(database, name) {
            Some((user, expires)) if expires >= self.last_tso() => {
                Err(label_used_error(name, user))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn take_label(&mut self, label: &WriteLabel, expires: Tso) -> Result<()> {
        self.check_label(label.database, &label.name)?;
        let write = label.write;
        (self.labels).insert(
            (label.database, label.name.clone()),
            LabelUse { write, expires },
        );
        Ok(())
    }

    pub(crate) fn forget_labels(&mut self, forget: impl Fn(DatabaseId, &LabelUse) -> bool) {
        for (key, used) in &self.labels.clone() {
            if forget(key.0, used) {
                self.labels.remove(key);
            }
        }
    }
}

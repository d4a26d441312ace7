//! The file that holds this frontend's Raft node id and its cluster's id.
//!
//! The node id is random and is stored beside the log. A frontend that loses its disk has forgotten
//! its votes, so it must come back as a new member, which has no vote until the group admits it.

use std::path::{Path, PathBuf};

use freshet_env::durable::StoredFormat;
use freshet_types::{ClusterId, Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::types::NodeId;

const NODE: StoredFormat = StoredFormat {
    name: "frontend's identity",
    tag: *b"FNOD",
    version: 1,
};

pub(crate) struct IdentityFile {
    path: PathBuf,
    saved: Mutex<MemberIdentity>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberIdentity {
    pub id: NodeId,
    pub cluster: Option<ClusterId>,
    /// A log index at which this frontend was a voter in the committed membership. If a later
    /// membership lacks the frontend, it was removed.
    pub admitted_at: Option<u64>,
}

impl IdentityFile {
    /// Reads the identity, or creates one for a new frontend. Blocks the thread.
    pub fn open(path: &Path, has_log: bool) -> Result<Self> {
        let shown = path.display();
        let identity = match NODE.load::<MemberIdentity>(path)? {
            Some(identity) if identity.admitted_at.is_some() && !has_log => {
                bail!(Damaged, "{shown}: this frontend's metadata log is missing")
            }
            Some(identity) => identity,
            None if has_log => bail!(Damaged, "{shown}: the {} is missing", NODE.name),
            None => {
                let identity = MemberIdentity {
                    // The id is also positive as a signed number, so that SQL can show it as a
                    // BIGINT.
                    id: rand::random::<u64>() >> 1,
                    cluster: None,
                    admitted_at: None,
                };
                NODE.save(path, &identity)?;
                identity
            }
        };
        Ok(Self {
            path: path.to_owned(),
            saved: Mutex::new(identity),
        })
    }

    pub fn get(&self) -> MemberIdentity {
        *self.saved.lock()
    }

    /// Changes the identity durably. Calls must not overlap, which holds because only start-up
    /// makes them, one at a time.
    pub async fn update(&self, change: impl FnOnce(&mut MemberIdentity)) -> Result<()> {
        let mut identity = self.get();
        change(&mut identity);
        if identity != self.get() {
            let path = self.path.clone();
            spawn_blocking(move || NODE.save(&path, &identity)).await??;
            *self.saved.lock() = identity;
        }
        Ok(())
    }
}

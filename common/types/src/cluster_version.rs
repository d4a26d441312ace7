//! The cluster version, which lets nodes of two releases run side by side during an upgrade.
//!
//! Each node reports the highest version that it supports, and the leader raises the catalog's once
//! all of them do. Nothing that a version introduces is proposed or sent before then.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterVersion(pub u32);

impl ClusterVersion {
    /// The version of a node that reports none.
    pub const V1: Self = Self(1);
    /// From this version on, removed rows appear as changes, drops can be undone, writes convert
    /// values strictly, and `INSERT`, `UPDATE` and `DELETE` are separate privileges.
    pub const V2: Self = Self(2);
    /// The highest version that this build supports.
    pub const LATEST: Self = Self::V2;

    /// Fails if `node`, which supports versions up to `supported`, is too old to join a cluster at
    /// this version.
    pub fn admit(self, node: impl Display, supported: Self) -> Result<()> {
        if supported < self {
            bail!(
                Unsupported,
                "{node} supports cluster version {supported}, and the cluster is at {self}: \
                 upgrade it to a newer Freshet"
            );
        }
        Ok(())
    }
}

impl Default for ClusterVersion {
    fn default() -> Self {
        Self::V1
    }
}

impl Display for ClusterVersion {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

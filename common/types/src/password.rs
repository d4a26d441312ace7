//! The stored form of an account's password. The clear text is never kept.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha1::{Digest as _, Sha1};
use sha2::{Digest as _, Sha256};
use subtle::ConstantTimeEq;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Password {
    None,
    /// The password hashed twice. MySQL's two authentication plugins check a client's proof against
    /// these: `mysql_native_password` uses SHA-1, and `caching_sha2_password` SHA-256.
    Hashed {
        sha1: [u8; 20],
        sha256: [u8; 32],
    },
}

impl Password {
    /// The empty password is [`Password::None`].
    pub fn new(clear: &str) -> Self {
        if clear.is_empty() {
            return Self::None;
        }
        Self::Hashed {
            sha1: Sha1::digest(Sha1::digest(clear)).into(),
            sha256: Sha256::digest(Sha256::digest(clear)).into(),
        }
    }

    /// Compares in constant time, so that timing does not reveal how close a wrong password was.
    pub fn matches(&self, clear: &str) -> bool {
        match (self, Self::new(clear)) {
            (Self::None, Self::None) => true,
            (Self::Hashed { sha256, .. }, Self::Hashed { sha256: given, .. }) => {
                sha256.ct_eq(&given).into()
            }
            _ => false,
        }
    }
}

/// Keeps the hashes out of logs.
impl fmt::Debug for Password {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::None => "None",
            Self::Hashed { .. } => "Hashed",
        })
    }
}

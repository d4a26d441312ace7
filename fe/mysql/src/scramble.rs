//! Checking that a client knows a password, which it never sends.
//!
//! In both plugins the proof is the password's hash, masked by a hash of the nonce and of the
//! stored double hash. Unmasked and hashed once more, it must give what is stored.

use freshet_types::Password;
use rand::Rng;
use sha1::{Digest as _, Sha1};
use sha2::{Digest as _, Sha256};
use subtle::ConstantTimeEq;

const NONCE_BYTES: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AuthPlugin {
    Native,
    CachingSha2,
}

impl AuthPlugin {
    pub fn name(self) -> &'static [u8] {
        match self {
            Self::Native => b"mysql_native_password",
            Self::CachingSha2 => b"caching_sha2_password",
        }
    }
}

/// A login's random challenge. It is printable and ends in a NUL, since clients read it as a C
/// string.
#[derive(Clone, Copy)]
pub(crate) struct Nonce(pub [u8; NONCE_BYTES + 1]);

impl Nonce {
    pub fn random() -> Self {
        let mut bytes = std::array::from_fn(|_| rand::rng().random_range(b'!'..=b'~'));
        bytes[NONCE_BYTES] = 0;
        Self(bytes)
    }
}

pub(crate) struct PasswordProof {
    pub plugin: AuthPlugin,
    pub nonce: Nonce,
    pub scramble: Vec<u8>,
}

impl PasswordProof {
    /// Whether the client gave no password.
    pub fn is_empty(&self) -> bool {
        matches!(self.scramble.as_slice(), [] | [0])
    }

    pub fn proves(&self, password: &Password) -> bool {
        let nonce = &self.nonce.0[..NONCE_BYTES];
        match (password, self.plugin) {
            (Password::None, _) => self.is_empty(),
            (Password::Hashed { sha1, .. }, AuthPlugin::Native) => self
                .unmasked(&Sha1::digest([nonce, sha1].concat()))
                .is_some_and(|hash| Sha1::digest(hash)[..].ct_eq(sha1).into()),
            (Password::Hashed { sha256, .. }, AuthPlugin::CachingSha2) => self
                .unmasked(&Sha256::digest([sha256, nonce].concat()))
                .is_some_and(|hash| Sha256::digest(hash)[..].ct_eq(sha256).into()),
        }
    }

    fn unmasked(&self, mask: &[u8]) -> Option<Vec<u8>> {
        let pairs = self.scramble.iter().zip(mask);
        (self.scramble.len() == mask.len()).then(|| pairs.map(|(a, b)| a ^ b).collect())
    }
}

//! Commit timestamps, called TSOs after the timestamp oracle that issues them.
//!
//! Each commit gets its TSO when its Raft entry is applied, so TSOs rise in log order. A TSO also
//! serves as the version of a tablet, as a snapshot and as a stream's offset.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const COUNTER_BITS: u32 = 18;

/// A point in the cluster's history: `unix_milliseconds << 18 | counter`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Tso(pub i64);

impl Tso {
    /// Sorts before every commit. It is the version of a tablet that was never written.
    pub const ZERO: Self = Self(0);
    /// Sorts after every commit. A transaction's own rows carry it until they commit.
    pub const MAX: Self = Self(i64::MAX);

    /// The first TSO of a millisecond, clamped to the range of TSOs.
    pub fn first_of(unix_ms: i64) -> Self {
        Self(unix_ms.max(0).saturating_mul(1 << COUNTER_BITS))
    }

    /// The last TSO of a millisecond, clamped to the range of TSOs.
    pub fn last_of(unix_ms: i64) -> Self {
        Self::first_of(unix_ms.saturating_add(1)).previous()
    }

    /// Reads this machine's clock. Only the Raft leader's reading may become a commit's TSO.
    pub fn from_clock() -> Self {
        Self::first_of(chrono::Utc::now().timestamp_millis())
    }

    pub fn unix_ms(self) -> i64 {
        self.0 >> COUNTER_BITS
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self((self.0 - 1).max(0))
    }

    pub fn minus(self, duration: Duration) -> Self {
        Self((self.0 - Self::ZERO.plus(duration).0).max(0))
    }

    pub fn plus(self, duration: Duration) -> Self {
        let ms = i64::try_from(duration.as_millis()).unwrap_or(i64::MAX);
        Self(self.0.saturating_add(Self::first_of(ms).0))
    }
}

impl fmt::Display for Tso {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A range of commits: those with `after < TSO <= through`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TsoRange {
    pub after: Tso,
    pub through: Tso,
}

impl TsoRange {
    pub const ALL: Self = Self {
        after: Tso::ZERO,
        through: Tso::MAX,
    };

    pub fn contains(self, tso: Tso) -> bool {
        self.after < tso && tso <= self.through
    }
}

//! The shares of `mem_limit` that a backend's buffers and caches may take, and counting what they do.
//!
//! Whatever reaches its quota goes to disk, is dropped or makes its writers wait. Together the
//! quotas come to less than three quarters of the limit, past which memory counts as tight.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use freshet_env::memory;
use freshet_env::settings::Settings;

#[derive(Clone, Copy, Default)]
pub struct Quotas {
    /// `None` stands for the process's limit.
    mem_limit: Option<usize>,
}

impl Quotas {
    pub fn new(settings: &Settings) -> Self {
        Self {
            mem_limit: settings.mem_limit_bytes,
        }
    }

    /// The rows of all the writes that are being received.
    pub fn write_buffers(self) -> usize {
        self.share(8)
    }

    /// Logged writes that wait for their commit.
    pub fn undecided_writes(self) -> usize {
        self.share(16)
    }

    /// Logged writes that have committed, and wait for a checkpoint.
    pub fn committed_writes(self) -> usize {
        self.share(8)
    }

    /// Applied writes that a peer may have missed.
    pub fn recent_writes(self) -> usize {
        self.share(16)
    }

    /// All the tablets' memtables, with their before-images.
    pub fn memtables(self) -> usize {
        self.share(8)
    }

    /// One memtable, and so each segment that apply builds. Compaction builds them twice as large.
    pub fn one_memtable(self) -> usize {
        self.share(32)
    }

    /// What is kept of segments that have been read, besides their mapped rows.
    pub fn loaded_segments(self) -> usize {
        self.share(16)
    }

    /// A compaction's record of where each row went.
    pub fn compaction(self) -> usize {
        self.share(16)
    }

    fn share(self, divisor: usize) -> usize {
        self.mem_limit.or_else(memory::limit).unwrap_or(usize::MAX) / divisor
    }
}

/// The sum of some [`Charge`]s.
#[derive(Default)]
pub struct Usage {
    bytes: AtomicUsize,
    holders: AtomicUsize,
}

impl Usage {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// How many of the charges are not zero.
    pub fn holders(&self) -> usize {
        self.holders.load(Relaxed)
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge {
            usage: Arc::clone(self),
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }
}

/// Memory that counts towards a [`Usage`] until this is dropped.
pub struct Charge {
    usage: Arc<Usage>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        let (old, usage) = (std::mem::replace(&mut self.bytes, bytes), &self.usage);
        // Adding wraps, so a difference below zero subtracts.
        usage.bytes.fetch_add(bytes.wrapping_sub(old), Relaxed);
        let holders = usize::from(bytes > 0).wrapping_sub(usize::from(old > 0));
        usage.holders.fetch_add(holders, Relaxed);
    }

    pub fn add(&mut self, bytes: usize) {
        self.set(self.bytes + bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

//! The fractions of `mem_limit` that the backend's buffers and caches may use, and counters of what
//! they do use.
//!
//! A buffer that reaches its quota spills to disk, drops entries or makes its writers wait. The
//! quotas add up to less than three quarters of the limit, which is where memory counts as tight.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use freshet_env::memory;
use freshet_env::settings::Settings;

#[derive(Clone, Copy, Default)]
pub struct MemoryQuotas {
    /// `None` means the limit of the whole process.
    mem_limit: Option<usize>,
}

impl MemoryQuotas {
    pub fn new(settings: &Settings) -> Self {
        Self {
            mem_limit: settings.mem_limit_bytes,
        }
    }

    /// For the rows of all the writes that are being received.
    pub fn write_buffers(self) -> usize {
        self.fraction(8)
    }

    /// For logged writes that are waiting for their commit.
    pub fn undecided_writes(self) -> usize {
        self.fraction(16)
    }

    /// For logged writes that have committed and are waiting for a checkpoint.
    pub fn committed_writes(self) -> usize {
        self.fraction(8)
    }

    /// For applied writes that are kept because another replica may have missed them.
    pub fn recent_writes(self) -> usize {
        self.fraction(16)
    }

    /// For the memtables of all tablets, including their before-images.
    pub fn memtables(self) -> usize {
        self.fraction(8)
    }

    /// For one memtable, and so for each segment that apply builds. Compaction builds segments
    /// twice as large.
    pub fn one_memtable(self) -> usize {
        self.fraction(32)
    }

    /// For the heap that loaded segments use. Their mapped files do not count.
    pub fn loaded_segments(self) -> usize {
        self.fraction(16)
    }

    /// For a compaction's map from old rows to new rows.
    pub fn compaction(self) -> usize {
        self.fraction(16)
    }

    fn fraction(self, divisor: usize) -> usize {
        self.mem_limit.or_else(memory::limit).unwrap_or(usize::MAX) / divisor
    }
}

/// The memory in use for one purpose: the sum of its [`MemoryCharge`]s.
#[derive(Default)]
pub struct MemoryUsage {
    bytes: AtomicUsize,
    nonzero_charges: AtomicUsize,
}

impl MemoryUsage {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn nonzero_charges(&self) -> usize {
        self.nonzero_charges.load(Relaxed)
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> MemoryCharge {
        let mut charge = MemoryCharge {
            usage: Arc::clone(self),
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }
}

/// An amount of memory that counts towards a [`MemoryUsage`] until this is dropped.
pub struct MemoryCharge {
    usage: Arc<MemoryUsage>,
    bytes: usize,
}

impl MemoryCharge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        let (old, usage) = (std::mem::replace(&mut self.bytes, bytes), &self.usage);
        // The addition wraps around, so a negative difference subtracts.
        usage.bytes.fetch_add(bytes.wrapping_sub(old), Relaxed);
        let nonzero_charges = usize::from(bytes > 0).wrapping_sub(usize::from(old > 0));
        usage.nonzero_charges.fetch_add(nonzero_charges, Relaxed);
    }

    pub fn add(&mut self, bytes: usize) {
        self.set(self.bytes + bytes);
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.set(0);
    }
}

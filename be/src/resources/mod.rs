//! What the backend takes from its machine: memory, disk space, directories and blocking threads.
//!
//! Every other module may use these, and they know nothing of rows or tablets.

mod blocking;
mod directory;
mod disk;
mod memory;

pub use blocking::{catch_panic, inline_or_blocking};
pub use directory::SyncedDirectory;
pub use disk::DiskSpace;
pub use memory::{MemoryCharge, MemoryQuotas, MemoryUsage};

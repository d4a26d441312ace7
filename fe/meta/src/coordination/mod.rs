//! What frontends coordinate in memory, outside the Raft log.
//!
//! These things change too often to log, or should end with the process that holds them. A crash or
//! a change of leader loses them, and each module says why that is safe. The modules hold only the
//! data structures and their rules, and [`crate::group`] carries them between frontends.
//!
//! | Module | Kept by | Purpose |
//! |---|---|---|
//! | [`write_locks`] | The leader | Lets a commit that met a conflict finish |
//! | [`labels`] | The leader | Refuses a second load with a running load's label |
//! | [`running_loads`] | Each frontend | Lists and stops the loads that are still taking rows |
//! | [`snapshot_leases`] | Each frontend | Keeps the versions that open snapshots read |
//! | [`liveness`] | Each frontend | Tells which backends are up |
//! | [`clocks`] | Each frontend | Keeps a wrong clock out of the TSO |

mod clocks;
mod labels;
mod liveness;
mod running_loads;
mod snapshot_leases;
mod write_locks;

pub(crate) use self::clocks::{ClockReading, near_a_majority};
pub use self::labels::LabelHold;
pub(crate) use self::labels::{HeldLabels, LabelResult};
pub use self::liveness::BackendLiveness;
pub use self::running_loads::RunningLoad;
pub(crate) use self::running_loads::RunningLoads;
pub use self::snapshot_leases::MetaSnapshot;
pub(crate) use self::snapshot_leases::SnapshotLeases;
pub(crate) use self::write_locks::WriteLocks;
pub use self::write_locks::{LockScope, WriteLock};

/// Holds a write lock or a label until it is dropped. On the leader it contains the guards. On
/// another frontend it contains the open call for which the leader keeps them.
pub(crate) type LockGuards = Vec<Box<dyn Send + Sync>>;

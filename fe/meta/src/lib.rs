//! The cluster's metadata: a pure state machine, and the Raft group of frontends that replicates
//! it.
//!
//! This crate owns the catalog, the stream offsets, the backends' commit feeds and the timestamp
//! oracle. It decodes no rows and parses no SQL. It may use the crates in `common` and `proto`, and
//! no other crate of the frontend or the backend. A frontend uses it through a [`MetaGroup`], which
//! gives it snapshots of the [`MetaState`] to read, and takes [`MetaCommand`]s that change it.
//!
//! # The path of a commit
//!
//! A commit carries the rows of its small writes. The frontend has staged all others on the
//! backends before it comes here.
//!
//! 1. [`MetaGroup::commit`] (`group/commit.rs`) takes a shared write lock and proposes the commit.
//!    It returns early instead if this frontend's state already shows a conflict.
//! 2. The proposal goes to the leader (`group/leader_requests.rs`), which adds its clock reading
//!    (`group/leader.rs`) and appends it to the Raft log. Concurrent commits share one entry
//!    (`raft/combiner.rs`).
//! 3. Once a majority has synced the entry, every frontend applies it (`raft/state_machine.rs`).
//! 4. **The commit gets its TSO** in [`MetaState::apply`] (`state/mod.rs`).
//! 5. **A conflict is detected** in `MetaState::check_conflicts` (`state/conflict.rs`). If every
//!    check passes, the commit takes effect (`state/commit.rs`), and the client can be answered.
//! 6. Each backend reads the commit from its feed (`state/feed.rs`) and applies it to its tablets.
//!
//! `docs/architecture.md` describes all the checks for a conflict, under "Conflicts".
//!
//! A read starts at [`MetaGroup::snapshot`] (`group/snapshots.rs`).
//!
//! # Modules
//!
//! Each module uses only those below it in this table. Start reading at `state`.
//!
//! | Module | Holds |
//! |---|---|
//! | `group` | The frontend's handle, leader requests and membership |
//! | `peers` | The messages and connections between frontends |
//! | `coordination` | Write locks, snapshot leases, labels, running loads, liveness and clocks |
//! | `raft` | The openraft adapter: the log, the state machine adapter, snapshots and the network |
//! | `state` | The state machine, with no clock and no I/O |

mod coordination;
mod group;
mod peers;
mod raft;
mod state;

pub use coordination::{
    BackendLiveness, LabelHold, LockScope, MetaSnapshot, RunningLoad, WriteLock,
};
pub use group::{GroupMember, JobHosts, MemberConfig, MetaGroup, RaftStatus};
pub use peers::ClientPorts;
pub use state::*;

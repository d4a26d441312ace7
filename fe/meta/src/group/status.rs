//! Where this frontend stands in its group, for monitoring.

use openraft::async_runtime::WatchReceiver;

use super::MetaGroup;

pub struct RaftStatus {
    /// Whether a leader is known and up, and a majority of the voters is up too.
    pub has_leader: bool,
    pub term: u64,
    pub last_index: u64,
    pub applied_index: u64,
}

impl MetaGroup {
    /// This frontend's own view, for which it asks no other frontend.
    pub fn status(&self) -> RaftStatus {
        let voters = self.members().into_iter().filter(|member| member.is_voter);
        let (up, down): (Vec<_>, Vec<_>) = voters.partition(|member| member.is_alive);
        let applied_index = *self.applied_index.borrow();
        let metrics = self.raft.metrics();
        let raft = metrics.borrow_watched();
        RaftStatus {
            has_leader: up.len() > down.len() && up.iter().any(|member| member.is_leader),
            term: raft.current_term,
            last_index: raft.last_log_index.unwrap_or(0),
            applied_index,
        }
    }
}

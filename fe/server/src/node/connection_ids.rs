//! The ids of MySQL connections, and KILL.
//!
//! Ids come from the cluster's one counter, so a KILL that a load balancer hands to another
//! frontend cannot name a stranger there. That frontend passes it on.

use std::time::Duration;

use freshet_common::rpc::error_from;
use freshet_common::{Result, bail, error};
use freshet_mysql::Kill;
use freshet_proto::admin::KillRequest;
use freshet_proto::admin::admin_client::AdminClient;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;

use super::Node;

/// Ids are reserved this many at a time, and this far ahead, so that a login needs no commit.
pub const IDS_RESERVED: usize = 1024;
const RETRY_DELAY: Duration = Duration::from_millis(200);
const KILL_TIMEOUT: Duration = Duration::from_secs(3);

impl Node {
    /// Keeps `ids` full. They start again after 2^31, since some drivers read them as signed.
    pub(super) async fn supply_connection_ids(&self, ids: mpsc::Sender<u32>) {
        while !ids.is_closed() {
            let Ok(reserved) = self.reserve_ids(IDS_RESERVED).await else {
                tokio::time::sleep(RETRY_DELAY).await;
                continue;
            };
            for id in reserved.map(|id| id as u32 & i32::MAX as u32) {
                if id != 0 && ids.send(id).await.is_err() {
                    return;
                }
            }
        }
    }

    /// Stops a connection on any frontend, or only its statement. With an `owner`, it must be that
    /// user's.
    pub(crate) async fn kill(&self, id: u64, query_only: bool, owner: Option<&str>) -> Result<()> {
        let unknown = || error!(UnknownConnection, "Unknown thread id: {id}");
        let request = KillRequest {
            connection_id: id.try_into().map_err(|_| unknown())?,
            query_only,
            owner: owner.map(str::to_owned),
        };
        if self.kill_here(&request)? {
            return Ok(());
        }
        let members = self.meta.members();
        let asked = members.iter().map(|it| self.kill_at(&it.address, &request));
        let mut answers: FuturesUnordered<_> = asked.collect();
        let mut failure = unknown();
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub(super) fn kill_here(&self, request: &KillRequest) -> Result<bool> {
        let kill = match request.query_only {
            true => Kill::Query,
            false => Kill::Connection,
        };
        (self.processes).kill(request.connection_id, kill, request.owner.as_deref())
    }

    async fn kill_at(&self, address: &str, request: &KillRequest) -> Result<bool> {
        let frontend = format!("Frontend {address}");
        let mut client = AdminClient::new(self.credentials.channel(address)?);
        match tokio::time::timeout(KILL_TIMEOUT, client.kill(request.clone())).await {
            Ok(Ok(reply)) => Ok(reply.into_inner().found),
            Ok(Err(status)) => Err(error_from(&frontend, &status)),
            Err(_) => bail!(Unavailable, "{frontend} did not answer"),
        }
    }
}

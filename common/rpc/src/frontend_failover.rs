//! Chooses the frontend that a backend talks to.
//!
//! A background task probes the chosen frontend. A frontend answers a probe only once it has every
//! acknowledged commit. The backend keeps its choice until another frontend answers while the
//! chosen one does not. That covers a frontend that is dead, frozen, cut off from the leader or far
//! behind it. Each answer lists the cluster's frontends, which is how the backend learns of new
//! ones.

use std::collections::BTreeMap;
use std::time::Duration;

use freshet_proto::LocateRequest;
use freshet_proto::group_client::GroupClient;
use freshet_types::{Result, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{ClusterCredentials, RpcChannel};

const PROBE_INTERVAL: Duration = Duration::from_millis(300);
/// How long the chosen frontend has to answer before the others are probed too.
const HEAD_START: Duration = Duration::from_millis(500);
/// After this long a round of probes starts again, since a frontend that was down may be back. It
/// is longer than an election, during which no frontend answers.
const ROUND_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct FrontendFailover {
    choice: watch::Receiver<FrontendEndpoint>,
    _probing: AbortOnDropHandle<()>,
}

#[derive(Clone)]
pub(crate) struct FrontendEndpoint {
    pub address: String,
    pub channel: RpcChannel,
}

struct FrontendProber {
    credentials: ClusterCredentials,
    /// The addresses from the command line. They are kept even if the cluster no longer lists them.
    configured: Vec<String>,
    known: BTreeMap<String, FrontendEndpoint>,
    choice: watch::Sender<FrontendEndpoint>,
}

impl FrontendFailover {
    pub fn start(addresses: &[String], credentials: &ClusterCredentials) -> Result<Self> {
        let Some(first) = addresses.first() else {
            bail!(Invalid, "a backend needs the address of a frontend");
        };
        let mut known = BTreeMap::new();
        for address in addresses {
            known.insert(
                address.clone(),
                FrontendEndpoint::new(address, credentials)?,
            );
        }
        let (sender, choice) = watch::channel(known[first].clone());
        let prober = FrontendProber {
            credentials: credentials.clone(),
            configured: addresses.to_vec(),
            known,
            choice: sender,
        };
        Ok(Self {
            choice,
            _probing: AbortOnDropHandle::new(tokio::spawn(prober.run())),
        })
    }

    /// Returns the chosen frontend, and a future that resolves when another is chosen.
    pub fn choice(&self) -> (FrontendEndpoint, impl Future<Output = ()> + Send + use<>) {
        let mut choice = self.choice.clone();
        let endpoint = choice.borrow_and_update().clone();
        (endpoint, async move { drop(choice.changed().await) })
    }
}

impl FrontendEndpoint {
    fn new(address: &str, credentials: &ClusterCredentials) -> Result<Self> {
        Ok(Self {
            address: address.to_owned(),
            channel: credentials.channel(address)?,
        })
    }

    async fn probe(&self) -> Option<(Self, Vec<String>)> {
        let mut client = GroupClient::new(self.channel.clone());
        let reply = client.locate(LocateRequest {}).await.ok()?;
        Some((self.clone(), reply.into_inner().frontends))
    }
}

impl FrontendProber {
    async fn run(mut self) {
        loop {
            let chosen = self.choice.borrow().clone();
            if let Ok(Some((endpoint, frontends))) =
                timeout(ROUND_TIMEOUT, self.round(&chosen)).await
            {
                self.learn(frontends);
                if endpoint.address != chosen.address {
                    tracing::info!("moving to frontend {}", endpoint.address);
                    self.choice.send_replace(endpoint);
                }
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Returns the first frontend to answer a probe, and the addresses that it lists.
    async fn round(&self, chosen: &FrontendEndpoint) -> Option<(FrontendEndpoint, Vec<String>)> {
        let mut probes = FuturesUnordered::from_iter([chosen.probe()]);
        if let Ok(Some(Some(answer))) = timeout(HEAD_START, probes.next()).await {
            return Some(answer);
        }
        let others = self.known.values();
        let others = others.filter(|other| other.address != chosen.address);
        probes.extend(others.map(FrontendEndpoint::probe));
        while let Some(answer) = probes.next().await {
            if answer.is_some() {
                return answer;
            }
        }
        None
    }

    fn learn(&mut self, frontends: Vec<String>) {
        self.known
            .retain(|address, _| self.configured.contains(address) || frontends.contains(address));
        for address in frontends {
            if !self.known.contains_key(&address)
                && let Ok(endpoint) = FrontendEndpoint::new(&address, &self.credentials)
            {
                tracing::info!("learned of frontend {address}");
                self.known.insert(address, endpoint);
            }
        }
    }
}

//! Chooses the frontend that a backend talks to.
//!
//! A frontend answers a probe only once it holds every acknowledged commit. The backend stays with
//! one until another answers while it does not, which covers a frontend that is dead, frozen, cut
//! off from the leader or far behind it. Each answer lists the cluster's frontends.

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

use crate::{Channel, Credentials};

const PROBE_INTERVAL: Duration = Duration::from_millis(300);
/// How long the chosen frontend has before the others are asked too.
const HEAD_START: Duration = Duration::from_millis(500);
/// Then all are asked afresh, since one that was down may be back. It outlasts an election, during
/// which none answers.
const ROUND_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Failover {
    choice: watch::Receiver<Target>,
    _probing: AbortOnDropHandle<()>,
}

#[derive(Clone)]
pub(crate) struct Target {
    pub address: String,
    pub channel: Channel,
}

struct Prober {
    credentials: Credentials,
    /// From the command line. They are never forgotten.
    configured: Vec<String>,
    known: BTreeMap<String, Target>,
    choice: watch::Sender<Target>,
}

impl Failover {
    pub fn start(addresses: &[String], credentials: &Credentials) -> Result<Self> {
        let Some(first) = addresses.first() else {
            bail!(Invalid, "a backend needs the address of a frontend");
        };
        let mut known = BTreeMap::new();
        for address in addresses {
            known.insert(address.clone(), Target::new(address, credentials)?);
        }
        let (sender, choice) = watch::channel(known[first].clone());
        let prober = Prober {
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

    /// The chosen frontend, and a future that resolves when it is given up.
    pub fn choice(&self) -> (Target, impl Future<Output = ()> + Send + use<>) {
        let mut choice = self.choice.clone();
        let target = choice.borrow_and_update().clone();
        (target, async move { drop(choice.changed().await) })
    }
}

impl Target {
    fn new(address: &str, credentials: &Credentials) -> Result<Self> {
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

impl Prober {
    async fn run(mut self) {
        loop {
            let chosen = self.choice.borrow().clone();
            if let Ok(Some((target, frontends))) = timeout(ROUND_TIMEOUT, self.round(&chosen)).await
            {
                self.learn(frontends);
                if target.address != chosen.address {
                    tracing::info!("moving to frontend {}", target.address);
                    self.choice.send_replace(target);
                }
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// The first frontend to answer, with its answer.
    async fn round(&self, chosen: &Target) -> Option<(Target, Vec<String>)> {
        let mut probes = FuturesUnordered::from_iter([chosen.probe()]);
        if let Ok(Some(Some(answer))) = timeout(HEAD_START, probes.next()).await {
            return Some(answer);
        }
        let others = self.known.values();
        let others = others.filter(|other| other.address != chosen.address);
        probes.extend(others.map(Target::probe));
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
                && let Ok(target) = Target::new(&address, &self.credentials)
            {
                tracing::info!("learned of frontend {address}");
                self.known.insert(address, target);
            }
        }
    }
}

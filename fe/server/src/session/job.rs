//! A session with no connection, in which a job runs.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use freshet_env::execution::Execution;
use freshet_meta::{Job, State, Ticket};
use freshet_mysql::{Login, ProcessKind, Response};
use freshet_syntax::Statement;
use freshet_types::{PartitionId, Result, StreamId, Tso, bail};

use super::{ATTEMPTS_MAX, Client, Session, Variables};
use crate::jobs;
use crate::node::Node;
use crate::read::Windows;
use crate::transaction::{Transaction, Verdict};

/// The heads of the partitions that a run left alone in the streams that it consumed.
pub type PassedOver = BTreeMap<(StreamId, PartitionId), Tso>;

impl Client {
    pub fn of_job(node: &Node, state: &State, job: &Arc<Job>) -> Result<Self> {
        let database = job.database.map(|id| state.database_name(id)).transpose()?;
        let login = Login {
            connection_id: 0,
            user: job.definer.name.user.clone(),
            database: database.map(str::to_owned),
            peer: (Ipv4Addr::LOCALHOST, 0).into(),
            cipher: None,
        };
        Ok(Self {
            job: Some(job.clone()),
            database: login.database.clone(),
            variables: Arc::new(Variables::restore(node.settings.limits, &job.settings)?),
            ..Self::new(node, &login, job.definer.clone())
        })
    }
}

impl Session {
    pub async fn of_job(node: &Arc<Node>, job: &Arc<Job>) -> Result<Self> {
        let mut client = Client::of_job(node, &node.meta.latest(), job)?;
        client.login.connection_id = node.process_id().await?;
        Ok(Self::of_client(node.clone(), client))
    }

    /// Runs the body as one transaction. Like a lone statement, it runs again within a turn if
    /// another commit changes its rows first.
    pub async fn run_job(
        &mut self,
        job: &Job,
        body: &[Statement],
        ticket: &Ticket,
    ) -> Result<PassedOver> {
        let (client, processes) = (&mut self.client, &self.node.processes);
        client.execution = Execution::start();
        client.variables.limit_time(&client.execution, None);
        let work = format!("{}: {}", job.name, job.body);
        let _listed =
            processes.add_running(ProcessKind::Job, &client.login, &work, &client.execution);
        let (mut turn, mut attempts) = (None, 0);
        loop {
            attempts += 1;
            let (mut transaction, mut rows) = (Transaction::default(), 0);
            for statement in body {
                let finished = self.attempt(statement, &transaction, turn.as_ref()).await?;
                let Response::Done { affected_rows, .. } = finished.response else {
                    bail!(Internal, "a statement of a job gave rows");
                };
                rows += affected_rows;
                transaction.absorb(finished.work);
            }
            jobs::require_consumed(job, &transaction)?;
            let passed_over = passed_over(&transaction)?;
            transaction.run = Some((ticket.clone(), rows));
            match transaction
                .try_commit(&self.node, &mut turn, &self.client.execution)
                .await?
            {
                Verdict::Committed => return Ok(passed_over),
                Verdict::Outdated(error) if attempts == ATTEMPTS_MAX => return Err(error),
                Verdict::Outdated(_) => {}
            }
        }
    }
}

fn passed_over(transaction: &Transaction) -> Result<PassedOver> {
    let mut heads = PassedOver::new();
    for (stream, consumed) in &transaction.consumed {
        let pin = &transaction.pins[stream];
        for (partition, _) in Windows::of(&pin.snapshot, *stream)?.starts {
            if !consumed.moves.contains_key(&partition.id)
                && let Some(head) = pin.snapshot.state.head(&partition)
            {
                heads.insert((*stream, partition.id), head);
            }
        }
    }
    Ok(heads)
}

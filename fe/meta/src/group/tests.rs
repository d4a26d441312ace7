//! Tests of several members in one process, over gRPC. They reach what SQL cannot: purged logs,
//! repeated proposals, write locks and snapshot leases.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use freshet_env::execution::Execution;
use freshet_rpc::RpcServices;
use freshet_types::{BackendId, ClusterVersion, TableId};
use futures::future::join_all;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::MetaGroup;
use super::fixtures::{DEADLINE, commit, open_purging, snapshot_and_purge};
use super::joining::MemberConfig;
use crate::coordination::LockScope;
use crate::peers::LeaderRequest;
use crate::state::fixtures::{set_up, write};
use crate::state::{CommandOutcome, MetaCommand, ProposalId};

struct TestFrontend {
    meta: Arc<MetaGroup>,
    _directory: TempDir,
}

async fn start(join: Option<&TestFrontend>) -> TestFrontend {
    let directory = TempDir::new().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let member_config = MemberConfig {
        address: listener.local_addr().unwrap().to_string(),
        join: Vec::from_iter(join.map(|member| member.meta.member_config.address.clone())),
        ..MemberConfig::default()
    };
    let credentials = member_config.credentials.clone();
    let meta = open_purging(directory.path(), member_config);
    let meta = meta.await.unwrap();
    let services = RpcServices {
        others: meta.routes(),
        ..RpcServices::default()
    };
    tokio::spawn(freshet_rpc::serve(
        listener,
        services,
        credentials,
        CancellationToken::new(),
    ));
    timeout(DEADLINE, meta.join_group()).await.unwrap().unwrap();
    TestFrontend {
        meta,
        _directory: directory,
    }
}

/// Starts three frontends and creates a table. The first frontend leads.
async fn three() -> [TestFrontend; 3] {
    let first = start(None).await;
    for command in set_up() {
        first.meta.propose(command).await.unwrap();
    }
    let second = start(Some(&first)).await;
    let third = start(Some(&second)).await;
    [first, second, third]
}

async fn stop(frontends: impl IntoIterator<Item = TestFrontend>) {
    for frontend in frontends {
        frontend.meta.shutdown().await.unwrap();
    }
}

async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(DEADLINE, poll).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frontend_that_joins_after_the_log_was_purged_gets_a_snapshot_and_can_lead() {
    let [first, second, third] = three().await;
    commit(&third.meta, write(&[1, 2])).await;
    for member in [&first, &second, &third] {
        snapshot_and_purge(&member.meta).await;
    }
    let fourth = start(Some(&third)).await;
    assert!(fourth.meta.raft.get_snapshot().await.unwrap().is_some());
    let address = &fourth.meta.member_config.address;
    second.meta.transfer_leadership(address).await.unwrap();
    commit(&first.meta, write(&[1, 2])).await;
    fourth.meta.read_barrier().await.unwrap();
    assert_eq!(fourth.meta.latest(), first.meta.latest());
    stop([first, second, third, fourth]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proposal_that_is_repeated_to_a_new_leader_takes_effect_once() {
    let [first, second, third] = three().await;
    let request = LeaderRequest::Propose {
        id: Some(ProposalId::random(first.meta.now().plus(DEADLINE * 10))),
        command: MetaCommand::ReserveIds { count: 1 },
        tables_to_lock: Default::default(),
        keys_to_lock: Default::default(),
    };
    let mut outcomes = Vec::new();
    for leader in [&first, &second, &third] {
        let outcome = loop {
            let address = &leader.meta.member_config.address;
            leader.meta.transfer_leadership(address).await.unwrap();
            if let Ok(reply) = leader.meta.serve_leader_request(request.clone()).await {
                break reply.outcome;
            }
        };
        outcomes.push(outcome.unwrap().unwrap());
    }
    assert_eq!(outcomes, [const { CommandOutcome::Reserved(1..2) }; 3]);
    stop([first, second, third]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn proposals_from_every_member_take_effect_once_while_the_leader_changes() {
    const EACH: u64 = 40;
    let members = three().await;
    let proposers = members.iter().map(async |member| {
        let mut ids = Vec::new();
        for round in 0..EACH {
            if round % 16 == 8 {
                member.meta.step_down().await;
            }
            match member
                .meta
                .propose(MetaCommand::ReserveIds { count: 1 })
                .await
            {
                Ok(CommandOutcome::Reserved(reserved)) => ids.push(reserved.start),
                other => panic!("{other:?}"),
            }
        }
        ids
    });
    let mut ids = join_all(proposers).await.concat();
    ids.sort();
    assert_eq!(ids, Vec::from_iter(1..=3 * EACH));
    stop(members).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_lock_on_one_frontend_holds_up_commits_on_the_others() {
    let members = three().await;
    let key = |hash| {
        let mut scope = LockScope::default();
        scope.add_keys(TableId(1), &[hash]);
        scope
    };
    for (holder, other) in [(0, 1), (1, 0), (1, 2)] {
        let lock = members[holder].meta.lock(key(1)).await.unwrap();
        let other = &members[other].meta;
        let execution = Execution::start();
        let mut waiting = pin!(other.commit(write(&[1, 2]), Some(key(1)), &execution));
        let passing = async {
            for _ in 0..5 {
                other
                    .commit(write(&[1, 2]), Some(key(2)), &execution)
                    .await
                    .unwrap();
            }
        };
        tokio::select! {
            biased;
            outcome = &mut waiting => panic!("it committed despite the lock: {outcome:?}"),
            () = passing => drop(lock),
        }
        let outcome = timeout(DEADLINE, waiting).await.unwrap();
        assert!(matches!(outcome, Ok(CommandOutcome::Applied(_))));
    }
    stop(members).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_frontend_knows_of_the_snapshots_and_backends_of_the_others() {
    let [first, second, third] = three().await;
    let snapshot = third.meta.snapshot().await.unwrap();
    let held = snapshot.state.last_tso();
    let newest = commit(&third.meta, write(&[1, 2])).await;
    // Any peer heartbeat that mentions this backend was made after the commit.
    third
        .meta
        .backends
        .heard_from(BackendId(1), ClusterVersion::LATEST);
    for other in [&first.meta, &second.meta] {
        until(|| other.backends.last_heard(BackendId(1)).is_some()).await;
        until(|| other.oldest_snapshot() >= held).await;
        assert_eq!(other.oldest_snapshot(), held);
    }
    drop(snapshot);
    until(|| first.meta.oldest_snapshot() == newest).await;
    stop([first, second, third]).await;
}

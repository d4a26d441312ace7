//! Asks a tablet's replicas until one answers. Scans, conflict checks and fetches between backends
//! all go through here.
//!
//! A read names the version that it needs, so any one replica gives the right answer, and no
//! majority is involved. A replica that fails is skipped at once. A replica that is silent may only
//! be busy, so the request is hedged: the next replica is asked as well, and the first answer wins.
//! The silent one is then marked as suspect, and is asked last for a while.

mod resume;

use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::{Backend, BackendLink, CheckRequest};
use freshet_types::{Error, ErrorKind, Result, TabletId, error};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use itertools::Itertools;

pub use resume::scan;

/// How long a replica has to begin its answer before the next is asked too.
const HEDGE_DELAY: Duration = Duration::from_millis(500);

/// The backends of a tablet, in the order in which to try them.
pub type ReplicaBackends = Vec<Arc<dyn Backend>>;

/// Runs a check of a staged write on whichever replica answers first.
pub async fn check(replicas: ReplicaBackends, check: CheckRequest) -> Result<bool> {
    let tablet = check.tablet;
    let ask = |replica: Arc<dyn Backend>| {
        let check = check.clone();
        async move { replica.check(check).await }
    };
    ask_any(tablet, replicas, ask).await
}

/// Returns the first answer to a request that every replica would answer alike.
pub async fn ask_any<T, F: Future<Output = Result<T>>>(
    tablet: TabletId,
    mut replicas: ReplicaBackends,
    ask: impl Fn(Arc<dyn Backend>) -> F,
) -> Result<T> {
    put_suspects_last(&mut replicas);
    let ask = |index: usize| ask(Arc::clone(&replicas[index]));
    Ok(first_answer(tablet, &replicas, HEDGE_DELAY, ask).await?.1)
}

fn put_suspects_last(replicas: &mut ReplicaBackends) {
    replicas.sort_by_cached_key(|replica| replica.link().is_suspect());
}

/// Asks the replicas in order, starting the next when one fails or `hedge_delay` passes. Returns
/// the index of the first to answer, with its answer. The other calls are dropped.
async fn first_answer<T, F: Future<Output = Result<T>>>(
    tablet: TabletId,
    replicas: &[Arc<dyn Backend>],
    hedge_delay: Duration,
    mut ask: impl FnMut(usize) -> F,
) -> Result<(usize, T)> {
    let mut calls = FuturesUnordered::new();
    let mut failures = Vec::new();
    let mut asked = 0;
    while failures.len() < replicas.len() {
        if asked < replicas.len() {
            let (index, call) = (asked, ask(asked));
            calls.push(async move { (index, call.await) });
            asked += 1;
        }
        let (index, answer) = tokio::select! {
            biased;
            Some(finished) = calls.next() => finished,
            () = tokio::time::sleep(hedge_delay), if asked < replicas.len() => continue,
        };
        match answer {
            Ok(answer) => {
                let has_failed = |other: &usize| failures.iter().any(|(failed, _)| failed == other);
                let silent = (0..index).filter(|other| !has_failed(other));
                silent.for_each(|other| replicas[other].link().suspect());
                return Ok((index, answer));
            }
            Err(cause) if is_replica_failure(&cause) => failures.push((index, cause)),
            Err(cause) => return Err(cause),
        }
    }
    if let [(_, only)] = &failures[..] {
        return Err(only.clone());
    }
    let failures = failures.iter();
    let causes = describe_failures(failures.map(|(index, cause)| (replicas[*index].link(), cause)));
    Err(error!(
        Unavailable,
        "No replica of tablet {tablet} can be read: {causes}"
    ))
}

/// Whether another replica might succeed. Any other error is about the request itself.
fn is_replica_failure(cause: &Error) -> bool {
    use ErrorKind::{Damaged, Io, Unavailable};
    matches!(cause.kind, Unavailable | Damaged | Io)
}

/// Joins failures into one message, in which each names its backend.
pub(crate) fn describe_failures<'a>(
    failures: impl Iterator<Item = (&'a BackendLink, &'a Error)>,
) -> String {
    let mut named = failures.map(|(link, cause)| match link.to_string() {
        name if cause.message.starts_with(&name) => cause.message.clone(),
        name => format!("{name}: {cause}"),
    });
    named.join("; ")
}

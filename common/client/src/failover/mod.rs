//! Asking a tablet's replicas until one answers.
//!
//! A replica that fails is passed over at once. One that is silent may only be busy, so it is not
//! given up: the next is asked as well, and the first answer wins.

mod resume;

use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::{Backend, Check, Link};
use freshet_types::{Error, ErrorKind, Result, TabletId, error};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use itertools::Itertools;

pub use resume::scan;

/// How long a replica has to begin its answer before the next is asked too.
const PATIENCE: Duration = Duration::from_millis(500);

/// The backends of a tablet, in the order in which to try them.
pub type Replicas = Vec<Arc<dyn Backend>>;

pub async fn check(replicas: Replicas, check: Check) -> Result<bool> {
    let tablet = check.tablet;
    let ask = |replica: Arc<dyn Backend>| {
        let check = check.clone();
        async move { replica.check(check).await }
    };
    ask_any(tablet, replicas, ask).await
}

/// The first answer to a question that every replica would answer alike.
pub async fn ask_any<T, F: Future<Output = Result<T>>>(
    tablet: TabletId,
    mut replicas: Replicas,
    ask: impl Fn(Arc<dyn Backend>) -> F,
) -> Result<T> {
    put_suspects_last(&mut replicas);
    let ask = |index: usize| ask(Arc::clone(&replicas[index]));
    Ok(race(tablet, &replicas, PATIENCE, ask).await?.1)
}

fn put_suspects_last(replicas: &mut Replicas) {
    replicas.sort_by_cached_key(|replica| replica.link().is_suspect());
}

/// Gives the winner's index with its answer. The other calls are dropped.
async fn race<T, F: Future<Output = Result<T>>>(
    tablet: TabletId,
    replicas: &[Arc<dyn Backend>],
    patience: Duration,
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
            () = tokio::time::sleep(patience), if asked < replicas.len() => continue,
        };
        match answer {
            Ok(answer) => {
                let has_failed = |other: &usize| failures.iter().any(|(failed, _)| failed == other);
                let silent = (0..index).filter(|other| !has_failed(other));
                silent.for_each(|other| replicas[other].link().suspect());
                return Ok((index, answer));
            }
            Err(cause) if is_about_the_replica(&cause) => failures.push((index, cause)),
            Err(cause) => return Err(cause),
        }
    }
    if let [(_, only)] = &failures[..] {
        return Err(only.clone());
    }
    let failures = failures.iter();
    let causes = describe(failures.map(|(index, cause)| (replicas[*index].link(), cause)));
    Err(error!(
        Unavailable,
        "No replica of tablet {tablet} can be read: {causes}"
    ))
}

fn is_about_the_replica(cause: &Error) -> bool {
    use ErrorKind::{Damaged, Io, Unavailable};
    matches!(cause.kind, Unavailable | Damaged | Io)
}

/// Lists failures so that each names its backend.
pub(crate) fn describe<'a>(failures: impl Iterator<Item = (&'a Link, &'a Error)>) -> String {
    let mut named = failures.map(|(link, cause)| match link.to_string() {
        name if cause.message.starts_with(&name) => cause.message.clone(),
        name => format!("{name}: {cause}"),
    });
    named.join("; ")
}

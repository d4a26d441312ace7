//! Commits whose rows arrive in the feed.

use std::ops::Range;

use freshet_api::backend::{Backend, WriteFragment};
use freshet_api::frontend::FeedEntry;
use freshet_env::settings::Settings;
use freshet_types::Tso;

use super::faults::{TABLET, fragment, new_write, rows, schema, table};
use super::harness::{Harness, inline};

fn put(harness: &mut Harness, keys: Range<i64>, value: i64) -> FeedEntry {
    let write = inline(&new_write(Tso::MAX), &fragment(keys, value)[0].1);
    harness.next_commit(&schema(), vec![(TABLET, vec![write])])
}

#[tokio::test]
async fn commits_that_arrive_together_are_one_merge_and_each_is_still_a_version() {
    let mut harness = Harness::new(Settings::default()).await;
    let entries = Vec::from_iter((0..50).map(|key| put(&mut harness, key..key + 1, 1)));
    let versions = Vec::from_iter(entries.iter().map(|entry| entry.tso));
    harness.frontend.publish_all(entries);
    for (count, version) in (1..).zip(versions) {
        assert_eq!(harness.scan(table(version)).await, Ok(rows(0..count, 1)));
    }
    let state = harness.node().storage.tablet(TABLET).unwrap().state();
    assert_eq!(state.parts.len(), 1);
}

#[tokio::test]
async fn a_stalled_tablet_keeps_its_inline_rows_across_a_restart_and_is_not_ready_for_more() {
    let mut harness = Harness::new(Settings::default()).await;
    assert!(harness.node().is_ready().await);
    let late = new_write(Tso::MAX);
    let missing = vec![(TABLET, vec![WriteFragment::Staged(late.id)])];
    let entries = vec![
        harness.next_commit(&schema(), missing),
        put(&mut harness, 0..3, 2),
    ];
    let version = harness.frontend.publish_all(entries);
    harness.eventually(|it| !it.node().storage.is_ready()).await;
    harness.checkpoint().await;
    harness.restart().await;
    assert_eq!(harness.node().storage.staging.durable_through(), version);

    harness.stage(&late, &fragment(0..3, 1)).await.unwrap();
    harness.eventually(|it| it.node().storage.is_ready()).await;
    assert_eq!(harness.scan(table(version)).await, Ok(rows(0..3, 2)));
}

#[tokio::test]
async fn many_inline_rows_bring_on_a_checkpoint() {
    let settings = Settings {
        mem_limit_bytes: Some(4 << 20),
        checkpoint_interval: std::time::Duration::from_secs(3600),
        ..Settings::default()
    };
    let mut harness = Harness::new(settings).await;
    let entries = Vec::from_iter((0..600).map(|key| put(&mut harness, key..key + 1, 1)));
    let version = harness.frontend.publish_all(entries);
    harness
        .eventually(|it| it.frontend.state.borrow().durable_through == version)
        .await;
    assert!(harness.node().is_ready().await);
}

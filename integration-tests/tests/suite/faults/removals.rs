//! Runs a [`Churn`], which removes rows in every way, beside the workload's clients.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use freshet_integration_tests::wait_until;
use rand::Rng;

use super::scenario::FaultScenario;
use crate::removals::Churn;

const REST: Duration = Duration::from_millis(500);

impl FaultScenario<'_> {
    /// Runs `play` while rows are being removed, and then checks the copies.
    pub fn with_removals(&self, play: impl FnOnce() -> Result<()>) -> Result<()> {
        let (database, frontends) = (self.workload.database, self.cluster.frontends());
        let seed = self.random().random();
        let mut churn = Churn::create(&mut self.connect()?, &database.name, seed)?;
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for frontend in frontends
                    .iter()
                    .cycle()
                    .take_while(|_| !is_over.load(Relaxed))
                {
                    let _ = (database.connect_to(*frontend)).and_then(|mut it| churn.step(&mut it));
                    thread::sleep(REST);
                }
            });
            let played = play();
            is_over.store(true, Relaxed);
            played
        })?;
        // Faults may have failed every attempt at some kind of step, so make up for those now.
        wait_until("rows have been removed in every way", || {
            let _ = churn.step(&mut self.connect()?);
            Ok(churn.has_taken_every_step())
        })?;
        churn.check(&mut self.connect()?)
    }
}

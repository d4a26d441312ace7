//! Power fails right after each kind of acknowledgement. With one client, one replica and no
//! checkpoint but those asked for, no other sync can make up for a missing one.

use anyhow::{Context, Result};
use freshet_integration_tests::Topology;
use freshet_machine::PowerLossMode::{Dropped, Torn};
use libtest_mimic::Trial;

use super::scenario::FaultCluster;
use super::{NO_BACKGROUND_MAINTENANCE, simulated, with_scenario};
use crate::workload::{OperationKind, WorkloadClient};

pub fn trial() -> Trial {
    let topology = Topology::Separate { backends: 1 };
    simulated(
        "power_loss",
        topology,
        NO_BACKGROUND_MAINTENANCE,
        power_loss,
    )
}

fn power_loss(fault_cluster: &FaultCluster) -> Result<()> {
    with_scenario(fault_cluster, |scenario| {
        let lose_power = |loss| {
            scenario.stop(&scenario.nodes(), Some(loss))?;
            scenario.start(&scenario.nodes())?;
            scenario.workload.run_checkers()
        };
        let succeed = |kind| {
            WorkloadClient::new(scenario.workload, 0)
                .succeed(kind)
                .map(drop)
        };
        for (kinds, loss) in [
            (&[OperationKind::Insert][..], Dropped),
            (&[OperationKind::StagedInsert], Dropped),
            (&[OperationKind::Load], Dropped),
            (
                &[
                    OperationKind::Upsert,
                    OperationKind::Transfer,
                    OperationKind::Consume,
                ],
                Torn,
            ),
            (&[OperationKind::Define], Dropped),
        ] {
            kinds.iter().copied().try_for_each(succeed)?;
            lose_power(loss).with_context(|| format!("after {kinds:?}"))?;
        }
        // Checkpoint several times, so that a checkpoint also replaces an earlier one's manifests.
        for loss in [Dropped, Dropped, Torn] {
            succeed(OperationKind::Transfer)?;
            scenario.query("FLUSH TABLES")?;
            lose_power(loss).context("after a checkpoint")?;
        }
        Ok(())
    })
}

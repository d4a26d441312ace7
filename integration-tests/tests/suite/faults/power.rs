//! Power fails right after each kind of acknowledgement. With one client, one replica and no
//! checkpoint but those asked for, no other sync can make up for a missing one.

use anyhow::{Context, Result};
use freshet_integration_tests::Topology;
use freshet_machine::Loss::{Dropped, Torn};
use libtest_mimic::Trial;

use super::scene::Stage;
use super::{BY_ORDER_ONLY, simulated, with_scene};
use crate::workload::{Kind, Session};

pub fn trial() -> Trial {
    let topology = Topology::Separate { backends: 1 };
    simulated("power_loss", topology, BY_ORDER_ONLY, power_loss)
}

fn power_loss(stage: &Stage) -> Result<()> {
    with_scene(stage, |scene| {
        let lose_power = |loss| {
            scene.stop(&scene.nodes(), Some(loss))?;
            scene.start(&scene.nodes())?;
            scene.workload.check_promises()
        };
        let succeed = |kind| Session::new(scene.workload, 0).succeed(kind).map(drop);
        for (kinds, loss) in [
            (&[Kind::Insert][..], Dropped),
            (&[Kind::Load], Dropped),
            (&[Kind::Upsert, Kind::Transfer, Kind::Consume], Torn),
            (&[Kind::Define], Dropped),
        ] {
            kinds.iter().copied().try_for_each(succeed)?;
            lose_power(loss).with_context(|| format!("after {kinds:?}"))?;
        }
        // The second replaces the manifests of the first.
        for loss in [Dropped, Dropped, Torn] {
            succeed(Kind::Transfer)?;
            scene.query("FLUSH TABLES")?;
            lose_power(loss).context("after a checkpoint")?;
        }
        Ok(())
    })
}

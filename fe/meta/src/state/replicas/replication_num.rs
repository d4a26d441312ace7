//! Tables whose number of replicas follows the number of backends: those that set no
//! `replication_num`, and those whose `replication_num` a restore had to lower.
//!
//! Only [`TableDefinition::replicas`] is changed here, and the repair loop then adds or removes
//! replicas as it does after an ALTER. The number rises for backends that are up and have free disk
//! space. It falls only for a backend that is decommissioned, never for one that is down.

use std::sync::Arc;

use freshet_types::{ClusterVersion, TableId};

use super::steps::RepairStep;
use crate::state::MetaState;
use crate::state::catalog::TableDefinition;

impl TableDefinition {
    /// The number of replicas that the table grows to as backends join, or `None` if it is fixed.
    pub fn replicas_goal(&self) -> Option<usize> {
        match self.default_replicas {
            true => Some(Self::DEFAULT_REPLICAS),
            false => self.replicas_before_restore,
        }
    }

    /// Fixes the number of replicas, as setting `replication_num` does.
    pub fn set_fixed_replicas(&mut self, replicas: usize) {
        self.replicas = replicas;
        self.default_replicas = false;
        self.replicas_before_restore = None;
    }
}

impl MetaState {
    /// Plans the changes to tables' numbers of replicas. `open` is how many backends can be given
    /// replicas now.
    pub(super) fn plan_replication(&self, open: usize) -> Vec<RepairStep> {
        if self.cluster_version() < ClusterVersion::V2 {
            return Vec::new();
        }
        let staying = self.staying_addresses();
        let steps = self.tables.values().filter_map(|table| {
            let (now, goal) = (table.definition.replicas, table.definition.replicas_goal()?);
            let next = now.max(open.min(goal)).min(staying);
            (next != now && next > 0).then_some(RepairStep::SetReplicas(table.id, next))
        });
        steps.collect()
    }

    /// Lowers the number of replicas to the number of staying backends, in each table that allows
    /// it. A table in the recycle bin must not block a decommission, so its number is lowered even
    /// if it is fixed, as a restore would do.
    pub(super) fn lower_replication(&mut self) {
        let staying = self.staying_addresses();
        for (id, table) in &self.tables.clone() {
            let (now, is_fixed) = (
                table.definition.replicas,
                table.definition.replicas_goal().is_none(),
            );
            if now > staying {
                if is_fixed && table.is_recycled {
                    self.definition_mut(*id).replicas_before_restore = Some(now);
                }
                self.set_replicas(*id, staying);
            }
        }
    }

    /// Sets a table's number of replicas without raising its revision, since no statement's work
    /// depends on that number. If an ALTER that began earlier puts the old number back, the next
    /// round of repair sets it again.
    pub(super) fn set_replicas(&mut self, id: TableId, replicas: usize) {
        let table = self.tables.get(&id);
        let goal = table.and_then(|table| table.definition.replicas_goal());
        if goal.is_none_or(|goal| replicas > goal.min(self.staying_addresses())) {
            return;
        }
        let definition = self.definition_mut(id);
        definition.replicas = replicas;
        (definition.replicas_before_restore).take_if(|asked| *asked == replicas);
    }

    fn definition_mut(&mut self, id: TableId) -> &mut TableDefinition {
        Arc::make_mut(&mut Arc::make_mut(&mut self.tables[&id]).definition)
    }
}

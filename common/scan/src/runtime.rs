//! What all the queries of one process share: memory, a spill directory and DataFusion's settings.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::SessionConfig;
use freshet_common::settings::Settings;
use freshet_common::{Error, Result, memory};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::pool::Pool;

const DEFAULT_MEMORY_PERCENT: u64 = 60;

/// DataFusion moves to a new stack when less than this is left. Its default is too little, since
/// cloning or dropping an expression recurses without a check.
const STACK_BYTES_FREE_MIN: usize = 8 << 20;

/// Sets the limit on memory. Spills into a folder of the node's `directory`, emptied of what an
/// earlier process left there.
pub fn runtime(settings: &Settings, directory: &Path) -> Result<Arc<RuntimeEnv>> {
    recursive::set_minimum_stack_size(STACK_BYTES_FREE_MIN);
    recursive::set_stack_allocation_size(4 * STACK_BYTES_FREE_MIN);
    let spill = directory.join("spill");
    if spill.exists() {
        fs::remove_dir_all(&spill).map_err(|cause| Error::io(spill.display(), cause))?;
    }
    let limit_bytes = settings
        .mem_limit_bytes
        .map_or_else(default_memory_bytes, Ok)?;
    memory::set_limit(limit_bytes);
    RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(Pool::new(limit_bytes)))
        .with_temp_file_path(&spill)
        .build_arc()
        .map_err(|cause| Error::io(spill.display(), cause))
}

pub fn configure(config: &mut SessionConfig) {
    let options = config.options_mut();
    options.catalog.create_default_catalog_and_schema = false;
    // Folding constants changes whether a field is nullable, and whether it is marked as JSON.
    options.execution.skip_physical_aggregate_schema_check = true;
}

fn default_memory_bytes() -> Result<usize> {
    let mut system = System::new().map_err(Error::internal)?;
    system.refresh_memory();
    let total = control_group_bytes(&mut system).unwrap_or(system.total_memory());
    Ok(usize::try_from(total / 100 * DEFAULT_MEMORY_PERCENT).unwrap_or(usize::MAX))
}

/// The cap on this process's own group. Under systemd, that is not the root group.
fn control_group_bytes(system: &mut System) -> Option<u64> {
    let id = sysinfo::get_current_pid().ok()?;
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, nothing);
    Some(system.process(id)?.cgroup_limits()?.total_memory)
}

//! What all the queries of one process share: threads, memory, a spill directory and DataFusion's
//! settings.

pub mod pool;
pub mod threads;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::SessionConfig;
use freshet_env::execution::Execution;
use freshet_env::memory;
use freshet_env::settings::Settings;
use freshet_types::{Error, Result};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use self::pool::ExecutionPool;

const DEFAULT_MEMORY_PERCENT: u64 = 60;

/// DataFusion moves to a new stack when less than this is left. Its default is too small, since
/// cloning or dropping an expression recurses without a check.
const STACK_BYTES_FREE_MIN: usize = 8 << 20;

/// The memory pool and spill directory of a process. Clones share them.
#[derive(Clone)]
pub struct QueryRuntime {
    pub environment: Arc<RuntimeEnv>,
    /// The pool has half of `mem_limit`. The other half is for what operators allocate before they
    /// reserve it, as when a hash table doubles, and for everything else.
    shared: Arc<FairSpillPool>,
    directory: Arc<PathBuf>,
    disk_reserve_bytes: u64,
}

impl QueryRuntime {
    /// Sets the process's memory limit. Spills go to a folder in the node's `directory`, which is
    /// first emptied of what an earlier process left there.
    pub fn new(settings: &Settings, directory: &Path) -> Result<Self> {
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
        let environment = RuntimeEnvBuilder::new()
            .with_temp_file_path(&spill)
            .build_arc()
            .map_err(|cause| Error::io(spill.display(), cause))?;
        Ok(Self {
            environment,
            shared: Arc::new(FairSpillPool::new(limit_bytes / 2)),
            directory: Arc::new(directory.to_owned()),
            disk_reserve_bytes: settings.disk_reserve_bytes as u64,
        })
    }

    /// Returns an environment whose reservations count as `execution`'s memory. The session's
    /// configuration must have the same execution as an extension.
    pub fn environment_for(&self, execution: &Execution) -> Arc<RuntimeEnv> {
        let mut environment = RuntimeEnv::clone(&self.environment);
        environment.memory_pool = Arc::new(ExecutionPool {
            shared: self.shared.clone(),
            execution: execution.clone(),
            runtime: self.clone(),
        });
        Arc::new(environment)
    }

    /// Limits spills to half of the free disk space beyond the reserve, so that writes still have
    /// some.
    pub(crate) fn limit_spills(&self) {
        let spills = &self.environment.disk_manager;
        if let Ok(free) = fs2::available_space(&*self.directory) {
            let usable = (free + spills.used_disk_space()).saturating_sub(self.disk_reserve_bytes);
            // This fails only when spilling is turned off.
            let _ = spills.set_max_temp_directory_size(usable / 2);
        }
    }
}

/// Builds the context for running plan nodes that are already built, and so look no function up.
pub fn task_context(config: SessionConfig, environment: Arc<RuntimeEnv>) -> Arc<TaskContext> {
    Arc::new(TaskContext::new(
        None,
        String::new(),
        config,
        Default::default(),
        Default::default(),
        Default::default(),
        Default::default(),
        environment,
    ))
}

pub(crate) fn execution_of(context: &TaskContext) -> Execution {
    let execution = context.session_config().get_extension::<Execution>();
    Execution::clone(&execution.expect("every query has an execution"))
}

/// Sets the DataFusion options that every session needs, on frontends and backends.
pub fn configure(config: &mut SessionConfig) {
    let options = config.options_mut();
    options.catalog.create_default_catalog_and_schema = false;

    // A join's streams share one hash table, and the join decides as it runs whether to shuffle.
    options.optimizer.repartition_joins = false;
    // Constant folding changes whether a field is nullable, which would fail this check.
    options.execution.skip_physical_aggregate_schema_check = true;
}

fn default_memory_bytes() -> Result<usize> {
    let mut system = System::new().map_err(Error::internal)?;
    system.refresh_memory();
    let total = control_group_bytes(&mut system).unwrap_or(system.total_memory());
    Ok(usize::try_from(total / 100 * DEFAULT_MEMORY_PERCENT).unwrap_or(usize::MAX))
}

/// Returns the memory limit of this process's own control group. Under systemd, that is not the
/// root group.
fn control_group_bytes(system: &mut System) -> Option<u64> {
    let id = sysinfo::get_current_pid().ok()?;
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, nothing);
    Some(system.process(id)?.cgroup_limits()?.total_memory)
}

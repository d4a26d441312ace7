//! What all queries share: the memory pool, the spill directory and DataFusion's settings.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;
use freshet_common::{Error, Result};
use freshet_functions::{Clock, SettleCalls};
use sqlparser::ast::Query;

use crate::binder::Binder;
use crate::scope::Surroundings;
use crate::{Catalog, Environment, Plan, from_datafusion};

/// DataFusion moves to a new stack when less than this is left. Its default is too little, since
/// cloning or dropping an expression recurses without a check.
const STACK_BYTES_FREE_MIN: usize = 8 << 20;

pub struct Planner {
    /// Copied for each query. Expressions hold their own functions, so it lists none.
    template: SessionState,
}

impl Planner {
    /// Empties `spill_directory` of what an earlier process left there.
    pub fn new(memory_bytes: usize, spill_directory: &Path) -> Result<Self> {
        recursive::set_minimum_stack_size(STACK_BYTES_FREE_MIN);
        recursive::set_stack_allocation_size(4 * STACK_BYTES_FREE_MIN);
        if spill_directory.exists() {
            fs::remove_dir_all(spill_directory)
                .map_err(|cause| Error::io(spill_directory.display(), cause))?;
        }
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(memory_bytes)))
            .with_temp_file_path(spill_directory)
            .build_arc()
            .map_err(from_datafusion)?;
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        // Folding constants changes whether a field is nullable, and whether it is marked as JSON.
        let execution = &mut config.options_mut().execution;
        execution.skip_physical_aggregate_schema_check = true;
        let mut template = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime)
            .build();
        template
            .register_function_rewrite(Arc::new(SettleCalls))
            .map_err(from_datafusion)?;
        Ok(Self { template })
    }

    pub fn plan(
        &self,
        query: &Query,
        catalog: &mut dyn Catalog,
        environment: &Environment,
    ) -> Result<Plan> {
        let around = Surroundings::top(environment.database.as_deref());
        let rows = Binder::new(catalog, environment).query(query, around)?;
        let mut session = self.template.clone();
        session.config_mut().options_mut().extensions.insert(Clock {
            now: environment.now,
            time_zone: environment.time_zone,
        });
        session.mark_start_execution();
        Ok(Plan::new(session, rows))
    }
}

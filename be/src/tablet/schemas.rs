//! Interns table schemas, so that all the tablets of a table share one copy in memory.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use freshet_types::schema::TableSchema;
use parking_lot::Mutex;

static SCHEMAS: LazyLock<Mutex<HashSet<Arc<TableSchema>>>> = LazyLock::new(Mutex::default);

/// Returns the shared copy of this schema.
pub fn intern(schema: &Arc<TableSchema>) -> Arc<TableSchema> {
    let mut schemas = SCHEMAS.lock();
    if let Some(known) = schemas.get(schema) {
        return Arc::clone(known);
    }
    // Unused schemas are removed only when the set would have to grow, which amortizes the cost.
    if schemas.len() == schemas.capacity() {
        schemas.retain(|known| Arc::strong_count(known) > 1);
    }
    schemas.insert(Arc::clone(schema));
    Arc::clone(schema)
}

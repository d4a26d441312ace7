//! Interning schemas, so that a table's tablets hold one copy between them.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use freshet_types::schema::TableSchema;
use parking_lot::Mutex;

static SCHEMAS: LazyLock<Mutex<HashSet<Arc<TableSchema>>>> = LazyLock::new(Mutex::default);

/// The one copy of this schema.
pub fn intern(schema: &Arc<TableSchema>) -> Arc<TableSchema> {
    let mut schemas = SCHEMAS.lock();
    if let Some(known) = schemas.get(schema) {
        return Arc::clone(known);
    }
    // Unused ones go only when the set would have to grow, which spreads the cost.
    if schemas.len() == schemas.capacity() {
        schemas.retain(|known| Arc::strong_count(known) > 1);
    }
    schemas.insert(Arc::clone(schema));
    Arc::clone(schema)
}

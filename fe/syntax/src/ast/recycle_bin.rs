//! The statements that take things out of the recycle bin.

use crate::QualifiedName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recover {
    pub object: RecoveredObject,
    /// Chooses among dropped objects of the same name. Without it, the one dropped last is
    /// recovered.
    pub id: Option<u64>,
    pub new_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecoveredObject {
    Database(String),
    Table(QualifiedName),
    Partition { table: QualifiedName, name: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecycledKind {
    Database,
    Table,
    Partition,
}

//! Backup and restore, which the admin service calls. `send.rs` makes a backup, `restore.rs` reads
//! one, and `format.rs` defines what passes between them.

mod format;
mod restore;
mod selection;
mod send;

pub use self::selection::RenameDatabase;

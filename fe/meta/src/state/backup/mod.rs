//! The metadata's part in backup and restore. Backends send and receive the rows themselves.

mod items;
mod restore;
#[cfg(test)]
mod tests;

pub use self::items::BackupItem;
pub use self::restore::RestoreStep;

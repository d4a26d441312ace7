//! A directory to which many threads add files. They share its syncs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use freshet_env::durable;
use freshet_types::{Error, Result};
use parking_lot::Mutex;

pub struct SyncedDirectory {
    path: PathBuf,
    has_changed: AtomicBool,
    syncing: Mutex<()>,
}

impl SyncedDirectory {
    /// Creates the directory if necessary, and lists its files. It is synced first, because a
    /// killed process may have left names that are visible but not durable.
    pub fn open(path: PathBuf) -> Result<(Self, Vec<PathBuf>)> {
        durable::create_directory(&path)?;
        durable::sync_directory(&path)?;
        let files = fs::read_dir(&path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(|cause| Error::io(path.display(), cause))?;
        let directory = Self {
            path,
            has_changed: AtomicBool::new(false),
            syncing: Mutex::default(),
        };
        Ok((directory, files))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Call this after creating or renaming a file, so that the next [`Self::sync`] covers it.
    pub fn note_change(&self) {
        self.has_changed.store(true, Ordering::SeqCst);
    }

    /// Makes the changes noted so far durable. Callers that arrive during a sync share the next
    /// one.
    pub fn sync(&self) -> Result<()> {
        let _syncing = self.syncing.lock();
        if self.has_changed.swap(false, Ordering::SeqCst) {
            durable::sync_directory(&self.path).inspect_err(|_| self.note_change())?;
        }
        Ok(())
    }
}

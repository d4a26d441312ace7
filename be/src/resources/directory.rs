//! A directory that many threads add files to, and whose syncs they share.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use freshet_env::durable;
use freshet_types::{Error, Result};
use parking_lot::Mutex;

pub struct Directory {
    path: PathBuf,
    has_changed: AtomicBool,
    syncing: Mutex<()>,
}

impl Directory {
    /// Creates it if need be, and lists it. It is synced first, since a killed process may have left
    /// names that are visible but not durable.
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

    /// Must follow each creation or renaming that [`Self::sync`] is to cover.
    pub fn note_change(&self) {
        self.has_changed.store(true, Ordering::SeqCst);
    }

    /// Makes the changes noted so far durable. Callers that arrive during a sync share the next.
    pub fn sync(&self) -> Result<()> {
        let _syncing = self.syncing.lock();
        if self.has_changed.swap(false, Ordering::SeqCst) {
            durable::sync_directory(&self.path).inspect_err(|_| self.note_change())?;
        }
        Ok(())
    }
}

//! Tracks what would be left of a data directory if the power failed now. The shim updates this at
//! each sync, and a test uses it to simulate a power cut.
//!
//! The real directory stands for the page cache. Syncing a file copies its bytes to an *image*, and
//! syncing a directory saves its *listing*. Neither kind of sync implies the other, since POSIX
//! does not promise that.
//!
//! ```text
//! images/INODE     a file's synced bytes
//! listings/PATH    a directory's synced names
//! pins/INODE       a hard link, so that no later file gets the same inode
//! ```

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub struct SimulatedDisk {
    pub(crate) data: PathBuf,
    durable: PathBuf,
    /// By inode, the length of the file's prefix that is known to equal its image. It saves copying
    /// a whole log at each sync.
    clean_bytes: HashMap<u64, u64>,
    pinned: HashSet<u64>,
}

pub(crate) type DirectoryListing = BTreeMap<String, ListingEntry>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ListingEntry {
    Directory,
    File { inode: u64 },
}

impl SimulatedDisk {
    pub fn open(machine: &Path, data: &Path) -> io::Result<Self> {
        let disk = Self {
            data: data.to_owned(),
            durable: machine.join("disk"),
            clean_bytes: HashMap::new(),
            pinned: HashSet::new(),
        };
        disk.create_directories().map(|()| disk)
    }

    /// Records that a file changed at `offset`. Call this for every change that is not an append.
    pub fn note_overwrite(&mut self, inode: u64, offset: u64) {
        if let Some(clean) = self.clean_bytes.get_mut(&inode) {
            *clean = offset.min(*clean);
        }
    }

    /// Makes a file's bytes or a directory's names durable. No file may be renamed during the call.
    pub fn sync(&mut self, path: &Path) -> io::Result<()> {
        let synced = match path.is_dir() {
            true => self.sync_names(path),
            false => self.sync_file(path),
        };
        // A failure does not matter if the path has been deleted meanwhile.
        synced.or_else(|cause| if path.exists() { Err(cause) } else { Ok(()) })
    }

    /// Makes the whole data directory durable, as it is now.
    pub fn sync_everything(&mut self) -> io::Result<()> {
        fs::remove_dir_all(&self.durable)?;
        self.create_directories()?;
        self.clean_bytes.clear();
        self.pinned.clear();
        let mut paths = vec![self.data.clone()];
        while let Some(path) = paths.pop() {
            self.sync(&path)?;
            if path.is_dir() {
                paths.extend(list(&path)?.keys().map(|name| path.join(name)));
            }
        }
        Ok(())
    }

    pub(crate) fn synced_bytes(&self, inode: u64) -> io::Result<Vec<u8>> {
        Ok(if_found(fs::read(self.path_of("images", inode)))?.unwrap_or_default())
    }

    pub(crate) fn synced_names(&self, directory: &Path) -> io::Result<DirectoryListing> {
        match if_found(fs::read(self.listing_path(directory)))? {
            Some(bytes) => Ok(serde_json::from_slice(&bytes)?),
            None => Ok(DirectoryListing::new()),
        }
    }

    fn sync_file(&mut self, path: &Path) -> io::Result<()> {
        let mut file = File::open(path)?;
        let inode = file.metadata()?.ino();
        self.pin(path, inode)?;
        let clean = self.clean_bytes.get(&inode).copied().unwrap_or(0);
        let mut dirty = Vec::new();
        file.seek(SeekFrom::Start(clean))?;
        file.read_to_end(&mut dirty)?;
        let length = clean + dirty.len() as u64;

        let image = self.path_of("images", inode);
        let mut options = File::options();
        let image = options.write(true).create(true).open(image)?;
        image.write_all_at(&dirty, clean)?;
        image.set_len(length)?;
        self.clean_bytes.insert(inode, length);
        Ok(())
    }

    fn sync_names(&mut self, directory: &Path) -> io::Result<()> {
        let mut listing = DirectoryListing::new();
        for (name, entry) in list(directory)? {
            let is_there = match entry {
                ListingEntry::File { inode } if !self.pinned.contains(&inode) => {
                    if_found(self.pin(&directory.join(&name), inode))?.is_some()
                }
                _ => true,
            };
            if is_there {
                listing.insert(name, entry);
            }
        }
        let bytes = serde_json::to_vec(&listing)?;
        crate::replace(&self.listing_path(directory), &bytes)
    }

    fn pin(&mut self, path: &Path, inode: u64) -> io::Result<()> {
        let pin = self.path_of("pins", inode);
        if !pin.exists() {
            fs::hard_link(path, pin)?;
        }
        self.pinned.insert(inode);
        Ok(())
    }

    fn create_directories(&self) -> io::Result<()> {
        let create = |name| fs::create_dir_all(self.durable.join(name));
        ["images", "listings", "pins"]
            .into_iter()
            .try_for_each(create)
    }

    fn path_of(&self, kind: &str, inode: u64) -> PathBuf {
        self.durable.join(kind).join(inode.to_string())
    }

    fn listing_path(&self, directory: &Path) -> PathBuf {
        let within = directory.strip_prefix(&self.data).unwrap_or(directory);
        let name = format!("/{}", within.display()).replace('/', "%");
        self.durable.join("listings").join(name)
    }
}

pub(crate) fn list(directory: &Path) -> io::Result<DirectoryListing> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let kind = match entry.file_type()?.is_dir() {
            true => ListingEntry::Directory,
            false => ListingEntry::File { inode: entry.ino() },
        };
        Ok((entry.file_name().to_string_lossy().into_owned(), kind))
    };
    fs::read_dir(directory)?.map(describe).collect()
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

//! What would be left of a data directory if the power failed now.
//!
//! The directory itself plays the page cache. Syncing a file copies its bytes to an *image*, and
//! syncing a directory saves its *listing*. Neither does anything for the other, which is all that
//! POSIX promises.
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

pub struct Disk {
    pub(crate) data: PathBuf,
    durable: PathBuf,
    /// How much of each file is known to equal its image, so that a log is not copied whole each time.
    clean_bytes: HashMap<u64, u64>,
    pinned: HashSet<u64>,
}

pub(crate) type Listing = BTreeMap<String, Entry>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Entry {
    Directory,
    File { inode: u64 },
}

impl Disk {
    pub fn open(machine: &Path, data: &Path) -> io::Result<Self> {
        let disk = Self {
            data: data.to_owned(),
            durable: machine.join("disk"),
            clean_bytes: HashMap::new(),
            pinned: HashSet::new(),
        };
        disk.create_directories().map(|()| disk)
    }

    /// Must follow each change to a file that is not an append.
    pub fn note_overwrite(&mut self, inode: u64, offset: u64) {
        if let Some(clean) = self.clean_bytes.get_mut(&inode) {
            *clean = offset.min(*clean);
        }
    }

    /// No file may be renamed meanwhile.
    pub fn sync(&mut self, path: &Path) -> io::Result<()> {
        let synced = match path.is_dir() {
            true => self.sync_names(path),
            false => self.sync_file(path),
        };
        // Nothing is promised of what has been deleted.
        synced.or_else(|cause| if path.exists() { Err(cause) } else { Ok(()) })
    }

    /// Takes the data directory, just as it is, for what is on the disk.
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

    pub(crate) fn synced_names(&self, directory: &Path) -> io::Result<Listing> {
        match if_found(fs::read(self.listing_path(directory)))? {
            Some(bytes) => Ok(serde_json::from_slice(&bytes)?),
            None => Ok(Listing::new()),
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
        let mut listing = Listing::new();
        for (name, entry) in list(directory)? {
            let is_there = match entry {
                Entry::File { inode } if !self.pinned.contains(&inode) => {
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

pub(crate) fn list(directory: &Path) -> io::Result<Listing> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let kind = match entry.file_type()?.is_dir() {
            true => Entry::Directory,
            false => Entry::File { inode: entry.ino() },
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

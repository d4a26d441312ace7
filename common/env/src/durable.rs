//! Files that survive power loss, and the envelope that gives stored values a version and a
//! checksum.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use freshet_types::{Error, Result, bail, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// One kind of stored value.
///
/// The bytes are a 4-byte tag, a little-endian `u32` version, the value as MessagePack with named
/// fields, and a little-endian CRC-32 of all that.
#[derive(Clone, Copy, Debug)]
pub struct StoredFormat {
    pub name: &'static str,
    pub tag: [u8; 4],
    pub version: u32,
}

impl StoredFormat {
    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = [self.tag, self.version.to_le_bytes()].concat();
        rmp_serde::encode::write_named(&mut bytes, value).expect("stored values serialize");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let name = self.name;
        let (version, value) = bytes
            .split_last_chunk()
            .filter(|(body, checksum)| crc32fast::hash(body) == u32::from_le_bytes(**checksum))
            .and_then(|(body, _)| body.strip_prefix(&self.tag)?.split_first_chunk())
            .ok_or_else(|| error!(Damaged, "the {name} is damaged: its checksum is wrong"))?;
        let version = u32::from_le_bytes(*version);
        if version > self.version {
            bail!(
                Unsupported,
                "the {name} has format version {version}, but this build reads up to {}: it was \
                 written by a newer Freshet",
                self.version
            );
        }
        rmp_serde::from_slice(value)
            .map_err(|cause| error!(Damaged, "the {name} is damaged: {cause}"))
    }

    /// Replaces the file at `path`, as [`replace_file`] does.
    pub fn save(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        replace_file(path, &self.encode(value))
    }

    /// The value in the file at `path`, or `None` if there is no such file.
    pub fn load<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>> {
        match fs::read(path) {
            Ok(bytes) => self
                .decode(&bytes)
                .map(Some)
                .map_err(|cause| Error::new(cause.kind, format!("{}: {cause}", path.display()))),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::io(path.display(), cause)),
        }
    }
}

/// Atomically replaces the contents of `path`. A crash leaves the old contents or the new, never a
/// mixture.
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    rename_into_place(path, bytes)?;
    sync_directory(parent(path))
}

/// The first half of [`replace_file`], for callers that replace many files and sync their directory
/// once. Until then a crash may bring the old contents back.
pub fn rename_into_place(path: &Path, bytes: &[u8]) -> Result<()> {
    let temporary = path.with_added_extension("tmp");
    let write = || {
        let mut file = File::create(&temporary)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    };
    write().map_err(|cause| Error::io(path.display(), cause))
}

/// Makes the creations, renames and removals in a directory durable.
pub fn sync_directory(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|directory| directory.sync_all())
        .map_err(|cause| Error::io(path.display(), cause))
}

/// Durably creates a directory and any missing parents. Only their owner can access them.
pub fn create_directory(path: &Path) -> Result<()> {
    if !parent(path).is_dir() {
        create_directory(parent(path))?;
    }
    match DirBuilder::new().mode(0o700).create(path) {
        Err(cause) if !path.is_dir() => Err(Error::io(path.display(), cause)),
        // Sync even if the directory existed: it may have been created just before a crash.
        _ => sync_directory(parent(path)),
    }
}

fn parent(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// Keeps other processes out of a data directory until it is dropped or the process ends.
#[derive(Debug)]
pub struct DirectoryLock {
    _file: File,
}

impl DirectoryLock {
    pub fn acquire(directory: &Path) -> Result<Self> {
        create_directory(directory)?;
        let path = directory.join("LOCK");
        let file = File::create(&path).map_err(|cause| Error::io(path.display(), cause))?;
        match file.try_lock() {
            Ok(()) => Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => bail!(
                Unavailable,
                "data directory {} is locked by another freshet process",
                directory.display()
            ),
            Err(TryLockError::Error(cause)) => Err(Error::io(path.display(), cause)),
        }
    }
}

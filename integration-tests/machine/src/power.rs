//! Simulates a power cut, by turning a data directory into what the cut would have left.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use rand::Rng;

use crate::disk::{ListingEntry, SimulatedDisk, list};

const SECTOR_BYTES: usize = 512;

/// What a power cut does to the changes that were not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerLossMode {
    /// Every unsynced change is undone.
    Dropped,
    /// Each name and each sector is randomly old or new, and a file's length is anywhere between
    /// its old one and its new one.
    Torn,
}

impl SimulatedDisk {
    /// Simulates a power cut, after the server has exited. Returns how many names and files had
    /// unsynced changes.
    pub fn lose_power(&mut self, loss: PowerLossMode, random: &mut impl Rng) -> io::Result<usize> {
        let unsynced = self.revert(&self.data, loss, random)?;
        self.sync_everything()?;
        Ok(unsynced)
    }

    fn revert(
        &self,
        directory: &Path,
        loss: PowerLossMode,
        random: &mut impl Rng,
    ) -> io::Result<usize> {
        let (synced, cached) = (self.synced_names(directory)?, list(directory)?);
        let mut unsynced = 0;
        for name in BTreeSet::from_iter(synced.keys().chain(cached.keys())) {
            let path = directory.join(name);
            let (old, new) = (synced.get(name), cached.get(name));
            unsynced += usize::from(old != new);
            let is_kept = old == new || (loss == PowerLossMode::Torn && random.random());
            if !is_kept {
                match new {
                    Some(ListingEntry::Directory) => fs::remove_dir_all(&path)?,
                    Some(ListingEntry::File { .. }) => fs::remove_file(&path)?,
                    None => {}
                }
            }
            match if is_kept { new } else { old } {
                Some(ListingEntry::Directory) => {
                    fs::create_dir_all(&path)?;
                    unsynced += self.revert(&path, loss, random)?;
                }
                Some(ListingEntry::File { inode }) => {
                    let old = self.synced_bytes(*inode)?;
                    let new = is_kept.then(|| fs::read(&path)).transpose()?;
                    match new {
                        Some(new) if new == old => continue,
                        Some(new) if loss == PowerLossMode::Torn => {
                            fs::write(path, tear(old, new, random))?
                        }
                        _ => fs::write(path, old)?,
                    }
                    unsynced += usize::from(is_kept);
                }
                None => {}
            }
        }
        Ok(unsynced)
    }
}

fn tear(mut old: Vec<u8>, new: Vec<u8>, random: &mut impl Rng) -> Vec<u8> {
    let length = random.random_range(old.len().min(new.len())..=old.len().max(new.len()));
    old.resize(length, 0);
    for (sector, written) in old.chunks_mut(SECTOR_BYTES).zip(new.chunks(SECTOR_BYTES)) {
        if random.random() {
            let shared = sector.len().min(written.len());
            sector[..shared].copy_from_slice(&written[..shared]);
        }
    }
    old
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::path::PathBuf;

    use rand::SeedableRng;
    use rand::rngs::StdRng;
    use tempfile::TempDir;

    use super::*;

    fn disk() -> (TempDir, PathBuf, SimulatedDisk) {
        let machine = TempDir::new().unwrap();
        let data = machine.path().join("data");
        fs::create_dir(&data).unwrap();
        let disk = SimulatedDisk::open(machine.path(), &data).unwrap();
        (machine, data, disk)
    }

    #[test]
    fn bytes_and_names_each_need_their_own_sync() -> io::Result<()> {
        let (_machine, data, mut disk) = disk();
        let path = |name| data.join(name);
        for name in ["grown", "rewritten", "replaced", "deleted"] {
            fs::write(path(name), "old")?;
            disk.sync(&path(name))?;
        }
        fs::write(path("only named"), "new")?;
        disk.sync(&data)?;

        fs::write(path("grown"), "old and new")?;
        fs::write(path("rewritten"), "new")?;
        disk.note_overwrite(fs::metadata(path("rewritten"))?.ino(), 0);
        fs::remove_file(path("deleted"))?;
        fs::write(path("temporary"), "new")?;
        fs::write(path("never named"), "new")?;
        for name in ["rewritten", "temporary", "never named"] {
            disk.sync(&path(name))?;
        }
        fs::rename(path("temporary"), path("replaced"))?;

        assert_eq!(
            disk.lose_power(PowerLossMode::Dropped, &mut rand::rng())?,
            5
        );
        let read =
            |name: String| format!("{name}: {}", fs::read_to_string(data.join(&name)).unwrap());
        let left: Vec<_> = list(&data)?.into_keys().map(read).collect();
        let expected = [
            "deleted: old",
            "grown: old",
            "only named: ",
            "replaced: old",
            "rewritten: new",
        ];
        assert_eq!(left, expected);
        assert_eq!(
            disk.lose_power(PowerLossMode::Dropped, &mut rand::rng())?,
            0
        );
        Ok(())
    }

    #[test]
    fn a_torn_append_keeps_what_was_synced_and_may_have_holes() -> io::Result<()> {
        let (_machine, data, mut disk) = disk();
        let log = data.join("log");
        fs::write(&log, [1; 700])?;
        disk.sync_everything()?;
        fs::write(&log, [1; 70_000])?;
        disk.lose_power(PowerLossMode::Torn, &mut StdRng::seed_from_u64(1))?;
        let left = fs::read(&log)?;
        assert_eq!(left[..700], [1; 700]);
        assert!(left.windows(2).any(|pair| pair == [0, 1]));
        Ok(())
    }
}

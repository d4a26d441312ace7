//! Intercepts file calls, to simulate a disk that fills up, stalls, and keeps only what was synced.
//!
//! A sync in the data directory goes to the [`SimulatedDisk`], and not to the real disk.

use std::ffi::{CStr, OsStr};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use freshet_machine::{
    CrashMoment, CrashPoint, FaultEvent, MachineSettings, SimulatedDisk, SyncTarget,
};
use libc::{c_char, c_int, c_void, iovec, off64_t, size_t, ssize_t};

use crate::{ActiveSettings, POLL_INTERVAL, SHIM_STATE, active_settings};

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    sync(file).unwrap_or_else(|| real!(fsync(file: c_int) -> c_int))
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    sync(file).unwrap_or_else(|| real!(fdatasync(file: c_int) -> c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(file: c_int, bytes: *const c_void, count: size_t) -> ssize_t {
    refuse_if_full(file).unwrap_or_else(
        || real!(write(file: c_int, bytes: *const c_void, count: size_t) -> ssize_t),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn writev(file: c_int, slices: *const iovec, count: c_int) -> ssize_t {
    refuse_if_full(file).unwrap_or_else(
        || real!(writev(file: c_int, slices: *const iovec, count: c_int) -> ssize_t),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(
    file: c_int,
    bytes: *const c_void,
    count: size_t,
    offset: off64_t,
) -> ssize_t {
    refuse_if_full(file).unwrap_or_else(|| {
        overwrite(file, offset, || {
            real!(pwrite64(file: c_int, bytes: *const c_void, count: size_t, offset: off64_t) -> ssize_t)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ftruncate64(file: c_int, length: off64_t) -> c_int {
    let truncate = || real!(ftruncate64(file: c_int, length: off64_t) -> c_int);
    overwrite(file, length, truncate)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    // SAFETY: our caller passes a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(to) }.to_bytes());
    let _no_sync_meanwhile = is_data(Path::new(path)).then(disk);
    real!(rename(from: *const c_char, to: *const c_char) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn statvfs(path: *const c_char, figures: *mut libc::statvfs) -> c_int {
    let status = real!(statvfs(path: *const c_char, figures: *mut libc::statvfs) -> c_int);
    if status == 0
        && let Some(free) = active_settings().and_then(|active| free_bytes(&active.settings))
    {
        // SAFETY: the real function has just written to `figures`.
        let figures = unsafe { &mut *figures };
        let blocks = free / figures.f_frsize;
        (figures.f_bfree, figures.f_bavail) = (blocks, blocks);
    }
    status
}

/// The free space to report, or `None` to report the real disk's.
fn free_bytes(settings: &MachineSettings) -> Option<u64> {
    if settings.is_disk_full {
        return Some(0);
    }
    let disk_size = settings.segment_bytes_max?;
    let files = fs::read_dir(settings.data_directory.join("be/segments")).ok()?;
    let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
    Some(disk_size.saturating_sub(sizes.sum()))
}

/// Syncs to the simulated disk. Returns `None` for a file outside the data directory.
fn sync(file: c_int) -> Option<c_int> {
    data_path(file)?;
    while let Some(active) = active_settings().filter(|active| active.settings.is_disk_stalled) {
        active.report_once(FaultEvent::SyncStalled);
        std::thread::sleep(POLL_INTERVAL);
    }
    let (active, mut disk) = (active_settings()?, disk());
    // Look the path up again: the file may have been renamed before the disk was locked.
    let path = data_path(file)?;
    let crash = active.settings.crash.as_ref();
    let crash = crash.filter(|crash| is_due(&active, crash, &path));
    if crash.is_none_or(|crash| crash.moment == CrashMoment::After) {
        disk.sync(&path).expect("the simulated disk works");
    }
    if crash.is_some() {
        active.report_once(FaultEvent::Crashed);
        // SAFETY: `raise` takes no pointer.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    Some(0)
}

fn is_due(active: &ActiveSettings, crash: &CrashPoint, path: &Path) -> bool {
    let directory = active.settings.data_directory.join(&crash.directory);
    let matches = match crash.synced {
        SyncTarget::File => path.parent() == Some(&directory),
        SyncTarget::Directory => path == directory,
    };
    matches && active.syncs_seen.fetch_add(1, Relaxed) >= crash.syncs_to_skip
}

fn refuse_if_full(file: c_int) -> Option<ssize_t> {
    let active = active_settings().filter(|active| active.settings.is_disk_full)?;
    data_path(file)?;
    active.report_once(FaultEvent::WriteRefused);
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *libc::__errno_location() = libc::ENOSPC };
    Some(-1)
}

fn overwrite<T>(file: c_int, offset: off64_t, change: impl FnOnce() -> T) -> T {
    let Some(status) = data_path(file).and_then(|_| fs::metadata(link_to(file)).ok()) else {
        return change();
    };
    let mut disk = disk();
    disk.note_overwrite(status.ino(), offset as u64);
    change()
}

fn disk() -> MutexGuard<'static, SimulatedDisk> {
    let machine = SHIM_STATE.get().expect("it has a data directory");
    machine.disk.lock().expect("a panic aborts")
}

fn data_path(file: c_int) -> Option<PathBuf> {
    let path = fs::read_link(link_to(file)).ok();
    path.filter(|path| is_data(path))
}

fn is_data(path: &Path) -> bool {
    active_settings().is_some_and(|active| path.starts_with(&active.settings.data_directory))
}

fn link_to(file: c_int) -> String {
    format!("/proc/self/fd/{file}")
}

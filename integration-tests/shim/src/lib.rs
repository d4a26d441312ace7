//! Injects faults into a server by intercepting its calls to the C library, through `LD_PRELOAD`.
//! The server under test is therefore the one that users run, with no hooks in it. A test chooses
//! the faults by writing [`MachineSettings`]. Start reading at [`start`].
//!
//! This library's own calls to the C library are intercepted too. They touch no file of the data
//! directory, so they pass through.

// `cargo test NAME` builds a test program of every crate, in which these functions would abort.
#![cfg(all(target_os = "linux", not(test)))]
#![allow(unsafe_code)]

/// Calls the C library's function of this name, which ours hides.
macro_rules! real {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        static ADDRESS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            let name = concat!(stringify!($name), "\0");
            // SAFETY: the name ends in a zero.
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) as usize }
        });
        // SAFETY: this is the C library's signature, and the arguments are our caller's.
        unsafe {
            type RealFunction = unsafe extern "C" fn($($type),*) -> $result;
            std::mem::transmute::<usize, RealFunction>(*ADDRESS)($($argument),*)
        }
    }};
}

mod clock;
mod dns;
mod files;
mod network;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Duration;
use std::{env, thread};

use freshet_machine::{DIRECTORY_VARIABLE, FaultEvent, MachineSettings, SimulatedDisk};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

static SHIM_STATE: OnceLock<ShimState> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

struct ShimState {
    active: RwLock<Arc<ActiveSettings>>,
    disk: Mutex<SimulatedDisk>,
}

/// The current settings, and what has happened since they took effect.
struct ActiveSettings {
    settings: MachineSettings,
    /// A bit for each [`FaultEvent`] that has been reported.
    events_reported: AtomicU32,
    /// The number of syncs so far that match the crash point.
    syncs_seen: AtomicU32,
}

impl ActiveSettings {
    fn new(settings: MachineSettings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            events_reported: AtomicU32::new(0),
            syncs_seen: AtomicU32::new(0),
        })
    }

    fn report_once(&self, event: FaultEvent) {
        let bit = 1 << event as u32;
        if self.events_reported.fetch_or(bit, Relaxed) & bit == 0 {
            let line = self.settings.report(event);
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

/// Returns `None` until [`start`] has run.
fn active_settings() -> Option<Arc<ActiveSettings>> {
    Some(SHIM_STATE.get()?.active.read().ok()?.clone())
}

/// Loads the settings, and starts a thread that polls them for changes. This runs before the
/// server's `main`, so the first settings apply to its very first call.
extern "C" fn start() {
    let directory = env::var_os(DIRECTORY_VARIABLE).expect("a machine has a directory");
    let directory = PathBuf::from(directory);
    let settings = MachineSettings::load(&directory).expect("a machine has settings");
    let disk =
        SimulatedDisk::open(&directory, &settings.data_directory).expect("a machine has a disk");
    let machine = SHIM_STATE.get_or_init(|| ShimState {
        active: RwLock::new(ActiveSettings::new(settings)),
        disk: Mutex::new(disk),
    });
    thread::spawn(move || {
        let (mut applied_revision, mut drop_counters) = (None, network::DropCounters::default());
        // The test deletes the machine directory when it ends, which ends this loop.
        while let Ok(settings) = MachineSettings::load(&directory) {
            if applied_revision.replace(settings.revision) != Some(settings.revision) {
                *machine.active.write().expect("a panic aborts") = ActiveSettings::new(settings);
                drop_counters = network::cut_open_sockets();
            }
            if let Some(active) = active_settings().filter(|active| active.settings.crash.is_some())
            {
                active.report_once(FaultEvent::CrashPlanned);
            }
            if let Some(active) = active_settings().filter(|_| drop_counters.have_risen()) {
                active.report_once(FaultEvent::PacketLost);
            }
            thread::sleep(POLL_INTERVAL);
        }
    });
}

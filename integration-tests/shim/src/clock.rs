//! Offsets the wall clock. The monotonic clock is left alone, as it is when a real clock is set.

use freshet_machine::FaultEvent;
use libc::{CLOCK_REALTIME, c_int, clockid_t, timespec};

const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let status = real!(clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int);
    if (status, clock) == (0, CLOCK_REALTIME)
        && let Some(active) =
            crate::active_settings().filter(|active| active.settings.clock_error_ms != 0)
    {
        // SAFETY: the real function has just written to `time`.
        let time = unsafe { &mut *time };
        let nanoseconds = time.tv_nsec + active.settings.clock_error_ms * 1_000_000;
        time.tv_sec += nanoseconds.div_euclid(NANOSECONDS_PER_SECOND);
        time.tv_nsec = nanoseconds.rem_euclid(NANOSECONDS_PER_SECOND);
        active.report_once(FaultEvent::ClockMisread);
    }
    status
}

//! A wall clock that is wrong. The monotonic clock stays right, as it does when a clock is set.

use freshet_machine::Event;
use libc::{CLOCK_REALTIME, c_int, clockid_t, timespec};

const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let status = real!(clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int);
    if (status, clock) == (0, CLOCK_REALTIME)
        && let Some(duty) = crate::duty().filter(|duty| duty.orders.clock_error_ms != 0)
    {
        // SAFETY: the real function has just written there.
        let time = unsafe { &mut *time };
        let nanoseconds = time.tv_nsec + duty.orders.clock_error_ms * 1_000_000;
        time.tv_sec += nanoseconds.div_euclid(NANOSECONDS_PER_SECOND);
        time.tv_nsec = nanoseconds.rem_euclid(NANOSECONDS_PER_SECOND);
        duty.tell(Event::ClockMisread);
    }
    status
}

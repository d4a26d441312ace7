//! Formats counts, sizes and durations for people to read.

use std::time::Duration;

use itertools::Itertools;

/// Shown in place of a value that is not available.
pub const UNKNOWN: &str = "–";

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev();
    groups.map(String::from_utf8_lossy).join(",")
}

pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog(1024).unwrap_or(0) as usize {
        0 => format!("{bytes} B"),
        power => {
            let scaled = bytes as f64 / (1_u64 << (10 * power)) as f64;
            format!("{scaled:.1} {}", UNITS[power])
        }
    }
}

/// Formats a duration, rounded down, in the largest unit of which it has at least two.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        ..2 => format!("{} ms", duration.as_millis()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

pub fn span_between(earlier_ms: i64, later_ms: i64) -> String {
    span(Duration::from_millis((later_ms - earlier_ms).max(0) as u64))
}

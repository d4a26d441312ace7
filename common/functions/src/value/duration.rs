//! Reads times of day and durations from text, as microseconds.

use chrono::NaiveDateTime;
use freshet_types::value::parse;

use super::conversion::{DAY_MICROSECONDS, SECOND_MICROSECONDS};

/// MySQL's longest duration, 838:59:59.
pub const DURATION_MICROSECONDS_MAX: i64 = (839 * 3600 - 1) * SECOND_MICROSECONDS;

pub fn read_time(text: &str) -> Option<i64> {
    duration(text).or_else(|| parse::datetime(text).map(since_midnight))
}

pub fn since_midnight(moment: NaiveDateTime) -> i64 {
    moment
        .and_utc()
        .timestamp_micros()
        .rem_euclid(DAY_MICROSECONDS)
}

/// Reads `[-]h:m[:s[.f]]`.
pub fn duration(text: &str) -> Option<i64> {
    let text = text.trim_ascii();
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (hours, rest) = text.split_once(':')?;
    let (minutes, seconds) = rest.split_once(':').unwrap_or((rest, "0"));
    let (seconds, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    let sixtieths = |text: &str| {
        text.parse::<u8>()
            .ok()
            .filter(|count| *count < 60)
            .map(i64::from)
    };
    let seconds = i64::from(hours.parse::<u16>().ok()?) * 3600
        + sixtieths(minutes)? * 60
        + sixtieths(seconds)?;
    Some(
        sign * (seconds * SECOND_MICROSECONDS + fraction_microseconds(fraction)?)
            .min(DURATION_MICROSECONDS_MAX),
    )
}

/// Reads the digits after the point of a number of seconds.
pub fn fraction_microseconds(digits: &str) -> Option<i64> {
    let mut padded = digits.chars().chain(std::iter::repeat('0')).take(6);
    padded.try_fold(0, |value, digit| {
        Some(value * 10 + i64::from(digit.to_digit(10)?))
    })
}

/// Whether `text` is valid as an amount of several units: numbers with no letters between them.
pub fn is_compound_amount(text: &str) -> bool {
    text.contains(|it: char| it.is_ascii_digit()) && !text.contains(char::is_alphabetic)
}

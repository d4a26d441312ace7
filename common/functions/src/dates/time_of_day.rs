//! Functions on times of day and durations. There is no TIME type, so these are text such as
//! `-01:02:03`.

use arrow::array::Int64Array;
use arrow::datatypes::DataType;
use chrono::NaiveDateTime;
use freshet_types::Result;
use freshet_types::value::parse;

use super::Seconds;
use crate::check::Rule;
use crate::conversion::{DAY_MICROSECONDS, SECOND_MICROSECONDS, from_text, to_moments};
use crate::function::{Call, Function};
use crate::rows::{Int, Parameter, Text, position};

/// MySQL's longest duration, 838:59:59.
const DURATION_MICROSECONDS_MAX: i64 = (839 * 3600 - 1) * SECOND_MICROSECONDS;

pub(super) fn functions() -> Vec<Function> {
    let seconds = |time: i64| time.abs() / SECOND_MICROSECONDS;
    vec![
        function!("hour", |time: Time| -> Int { seconds(time) / 3600 }),
        function!("minute", |time: Time| -> Int { seconds(time) / 60 % 60 }),
        function!("second", |time: Time| -> Int { seconds(time) % 60 }),
        function!("microsecond", |time: Time| -> Int {
            time.abs() % SECOND_MICROSECONDS
        }),
        function!("time_to_sec", |time: Time| -> Int {
            time / SECOND_MICROSECONDS
        }),
        function!("time", |time: Time| -> Text { show_exactly(time) }),
        function!("sec_to_time", |time: Seconds| -> Text {
            show_exactly(time)
        }),
        function!("timediff", |end: Text, start: Text| -> Option<Text> {
            Some(show_exactly(match (duration(end), duration(start)) {
                (Some(end), Some(start)) => end - start,
                (None, None) => {
                    (parse::datetime(end)? - parse::datetime(start)?).num_microseconds()?
                }
                _ => return None,
            }))
        })
        .converting(&[(0, Rule::Time), (1, Rule::Time)]),
    ]
}

/// The parameter kind for a duration, or for the time of day of a datetime. Its value is in
/// microseconds.
pub(super) struct Time;

impl Parameter for Time {
    const RULE: Option<Rule> = Some(Rule::Time);
    type Column = Int64Array;
    type Value<'a> = i64;

    fn column(call: &Call, index: usize) -> Result<Int64Array> {
        let values = &call.arguments[index];
        match values.data_type() {
            DataType::Date32 | DataType::Timestamp(..) => {
                Ok(to_moments(values)?.unary(|moment| moment.rem_euclid(DAY_MICROSECONDS)))
            }
            _ => from_text(values, |text| Ok(read_time(text))),
        }
    }

    fn at(column: &Int64Array, row: usize) -> Option<i64> {
        Some(column.value(position(column, row)?))
    }
}

pub(crate) fn read_time(text: &str) -> Option<i64> {
    duration(text).or_else(|| parse::datetime(text).map(since_midnight))
}

pub(super) fn since_midnight(moment: NaiveDateTime) -> i64 {
    moment
        .and_utc()
        .timestamp_micros()
        .rem_euclid(DAY_MICROSECONDS)
}

/// Reads `[-]h:m[:s[.f]]`.
fn duration(text: &str) -> Option<i64> {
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
pub(super) fn fraction_microseconds(digits: &str) -> Option<i64> {
    let mut padded = digits.chars().chain(std::iter::repeat('0')).take(6);
    padded.try_fold(0, |value, digit| {
        Some(value * 10 + i64::from(digit.to_digit(10)?))
    })
}

fn show_exactly(time: i64) -> String {
    let time = time.clamp(-DURATION_MICROSECONDS_MAX, DURATION_MICROSECONDS_MAX);
    show(
        time,
        if time % SECOND_MICROSECONDS == 0 {
            0
        } else {
            6
        },
    )
}

pub(super) fn show(time: i64, digits: u8) -> String {
    let sign = if time < 0 { "-" } else { "" };
    let seconds = time.abs() / SECOND_MICROSECONDS;
    let fraction = format!(".{:06}", time.abs() % SECOND_MICROSECONDS);
    let fraction = if digits == 0 {
        ""
    } else {
        &fraction[..=digits.into()]
    };
    format!(
        "{sign}{:02}:{:02}:{:02}{fraction}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

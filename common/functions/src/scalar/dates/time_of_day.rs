//! Functions on times of day and durations. There is no TIME type, so these are text such as
//! `-01:02:03`.

use arrow::array::Int64Array;
use arrow::datatypes::DataType;
use freshet_types::Result;
use freshet_types::value::parse;

use super::Seconds;
use crate::function::check::CheckRule;
use crate::function::rows::{Int, ParameterKind, Text};
use crate::function::{BatchCall, SqlFunction};
use crate::value::conversion::{DAY_MICROSECONDS, SECOND_MICROSECONDS, from_text, to_moments};
use crate::value::duration::{DURATION_MICROSECONDS_MAX, duration, read_time};
use crate::value::position;

pub(super) fn functions() -> Vec<SqlFunction> {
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
        .converting(&[(0, CheckRule::Time), (1, CheckRule::Time)]),
    ]
}

/// The parameter kind for a duration, or for the time of day of a datetime. Its value is in
/// microseconds.
pub(super) struct Time;

impl ParameterKind for Time {
    const RULE: Option<CheckRule> = Some(CheckRule::Time);
    type Column = Int64Array;
    type Value<'a> = i64;

    fn column(call: &BatchCall, index: usize) -> Result<Int64Array> {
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

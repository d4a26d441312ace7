//! MySQL's ways of numbering years and weeks. A *week mode* is a set of the bits below.

use chrono::{Datelike, NaiveDate, TimeDelta, Weekday};

/// Weeks start on Monday rather than on Sunday.
pub const MONDAY_FIRST: i64 = 1;

/// Days before week 1 belong to the last week of the year before, rather than to week 0.
pub const WEEK_YEAR: i64 = 2;

/// Selects the other of the two rules for which week is week 1. See [`first_week`].
const OTHER_FIRST_WEEK: i64 = 4;

/// Returns the year that a date's week belongs to, and the week's number.
pub fn week(date: NaiveDate, mode: i64) -> Option<(i64, i64)> {
    let mut year = date.year();
    if mode & WEEK_YEAR != 0 {
        year += i32::from(date >= first_week(year + 1, mode)?)
            - i32::from(date < first_week(year, mode)?);
    }
    Some((
        year.into(),
        (date - first_week(year, mode)?).num_days().div_euclid(7) + 1,
    ))
}

/// Returns the day on which week 1 starts. Depending on the mode, week 1 is the first week with
/// four days in the year, or the first with all seven.
pub fn first_week(year: i32, mode: i64) -> Option<NaiveDate> {
    let monday = mode & MONDAY_FIRST != 0;
    let four_days = monday != (mode & OTHER_FIRST_WEEK != 0);
    let inside = NaiveDate::from_yo_opt(year, if four_days { 4 } else { 7 })?;
    let into_week = inside
        .weekday()
        .days_since(if monday { Weekday::Mon } else { Weekday::Sun });
    Some(inside - TimeDelta::days(into_week.into()))
}

/// Expands a two-digit year to one from 1970 to 2069.
pub fn full_year(two_digits: i32) -> i32 {
    two_digits + if two_digits < 70 { 2000 } else { 1900 }
}

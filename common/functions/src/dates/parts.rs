//! Functions that take a date apart, or build one from its parts.

use chrono::{Datelike, Days, NaiveDate, TimeDelta, Weekday};

use crate::function::Function;
use crate::rows::{Day, Int, Text};

/// TO_DAYS counts from year 0, and chrono from year 1.
const YEAR_ZERO_DAYS: i64 = 365;

pub(super) fn functions() -> Vec<Function> {
    let part = |names, read: fn(NaiveDate) -> u32| {
        function!(names, |date: Day| -> Int { read(date).into() })
    };
    vec![
        function!("date to_date", |date: Day| -> Day { date }),
        function!("year", |date: Day| -> Int { date.year().into() }),
        part("quarter", |date| date.quarter()),
        part("month", |date| date.month()),
        part("day dayofmonth", |date| date.day()),
        part("dayofyear", |date| date.ordinal()),
        part("dayofweek", |date| date.weekday().number_from_sunday()),
        part("weekday", |date| date.weekday().num_days_from_monday()),
        part("weekofyear", |date| date.iso_week().week()),
        function!("week", |date: Day, mode: Option<Int>| -> Option<Int> {
            Some(week(date, mode.unwrap_or(0))?.1)
        }),
        function!("yearweek", |date: Day, mode: Option<Int>| -> Option<Int> {
            let (year, week) = week(date, mode.unwrap_or(0) | WEEK_YEAR)?;
            Some(year * 100 + week)
        }),
        function!("dayname", |date: Day| -> Text {
            date.format("%A").to_string()
        }),
        function!("monthname", |date: Day| -> Text {
            date.format("%B").to_string()
        }),
        function!("last_day", |date: Day| -> Option<Day> {
            date.with_day(date.num_days_in_month().into())
        }),
        function!("datediff", |end: Day, start: Day| -> Int {
            (end - start).num_days()
        }),
        function!("to_days", |date: Day| -> Int {
            i64::from(date.num_days_from_ce()) + YEAR_ZERO_DAYS
        }),
        function!("from_days", |days: Int| -> Option<Day> {
            let days = i32::try_from(days.checked_sub(YEAR_ZERO_DAYS)?)
                .ok()
                .filter(|days| *days > 0)?;
            NaiveDate::from_num_days_from_ce_opt(days)
        }),
        function!("makedate", |year: Int, day: Int| -> Option<Day> {
            let year = u16::try_from(year).ok()?.into();
            let first = NaiveDate::from_yo_opt(if year < 100 { full_year(year) } else { year }, 1)?;
            first.checked_add_days(Days::new(u64::try_from(day).ok()?.checked_sub(1)?))
        }),
    ]
}

/// Expands a two-digit year to one from 1970 to 2069.
pub(super) fn full_year(two_digits: i32) -> i32 {
    two_digits + if two_digits < 70 { 2000 } else { 1900 }
}

// Weeks start on Monday rather than on Sunday.
pub(super) const MONDAY_FIRST: i64 = 1;
/// Days before week 1 belong to the last week of the year before, rather than to week 0.
pub(super) const WEEK_YEAR: i64 = 2;
/// Selects the other of the two rules for which week is week 1. See [`first_week`].
const OTHER_FIRST_WEEK: i64 = 4;

/// Returns the year that a date's week belongs to, and the week's number.
pub(super) fn week(date: NaiveDate, mode: i64) -> Option<(i64, i64)> {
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
pub(super) fn first_week(year: i32, mode: i64) -> Option<NaiveDate> {
    let monday = mode & MONDAY_FIRST != 0;
    let four_days = monday != (mode & OTHER_FIRST_WEEK != 0);
    let inside = NaiveDate::from_yo_opt(year, if four_days { 4 } else { 7 })?;
    let into_week = inside
        .weekday()
        .days_since(if monday { Weekday::Mon } else { Weekday::Sun });
    Some(inside - TimeDelta::days(into_week.into()))
}

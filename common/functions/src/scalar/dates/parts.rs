//! Functions that take a date apart, or build one from its parts.

use chrono::{Datelike, Days, NaiveDate};

use crate::function::SqlFunction;
use crate::function::rows::{Day, Int, Text};
use crate::value::week::{WEEK_YEAR, full_year, week};

/// TO_DAYS counts from year 0, and chrono from year 1.
const YEAR_ZERO_DAYS: i64 = 365;

pub(super) fn functions() -> Vec<SqlFunction> {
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

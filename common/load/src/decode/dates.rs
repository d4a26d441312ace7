//! Parses the forms of dates and times that occur in files but that SQL does not accept.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Utc};
use freshet_env::time_zone::TimeZone;
use freshet_types::value::parse;

use crate::DateOrder;

const WITH_MONTH_NAMES: [&str; 4] = ["%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"];
const TIMES: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];

/// Reads a time that ends in its zone: `Z`, `+01`, `-0500`, `+05:30`, `UTC` or `Asia/Tokyo`.
/// Other abbreviations are not read, since most stand for several zones.
pub fn instant(text: &str) -> Option<DateTime<Utc>> {
    let (text, colon) = (text.trim_ascii_end(), text.find(':')?);
    let is_time = |c: char| c.is_ascii_digit() || matches!(c, ':' | '.');
    let (local, zone) = text.split_at(colon + text[colon..].find(|c| !is_time(c))?);
    let (local, zone) = (parse::datetime(local)?, zone.trim_ascii_start());
    if zone.starts_with(char::is_alphabetic) && zone.contains('/') && !zone.contains('[') {
        return Some(zone.parse::<TimeZone>().ok()?.instant(local));
    }
    // Java and Go name the zone after its offset.
    let offset = match zone.split_once(['[', ' ']) {
        Some((offset, name))
            if name.starts_with(char::is_alphabetic) && zone.starts_with(['+', '-', 'Z']) =>
        {
            offset
        }
        _ => zone,
    };
    let seconds = match offset {
        "Z" | "z" | "UTC" | "GMT" => 0,
        _ => offset_seconds(offset)?,
    };
    Some((local - TimeDelta::seconds(seconds)).and_utc())
}

fn offset_seconds(text: &str) -> Option<i64> {
    let (sign, mut rest) = text.split_at_checked(1)?;
    let mut seconds = 0;
    for (unit, limit) in [(3600, 24), (60, 60), (1, 60)] {
        let (digits, after) = rest.split_at_checked(2)?;
        let number: u8 = digits.parse().ok().filter(|_| !digits.starts_with('+'))?;
        seconds += unit * i64::from((number < limit).then_some(number)?);
        match (after, sign) {
            ("", "+") => return Some(seconds),
            ("", "-") => return Some(-seconds),
            _ => rest = after.strip_prefix(':').unwrap_or(after),
        }
    }
    None
}

/// Reads a date as a locale writes it, with a four-digit year and an optional time. `order` matters
/// only if the day and the month are both numbers and come before the year.
pub fn localized(text: &str, order: DateOrder) -> Option<NaiveDateTime> {
    let (date, time) = match text.find(':') {
        None => (text, NaiveTime::MIN),
        Some(colon) => {
            let (date, time) = text.split_at(text[..colon].rfind(' ')?);
            let time = time.trim().replace('\u{202f}', " ");
            let read = |format: &&str| NaiveTime::parse_from_str(&time, format).ok();
            (
                date.trim_end_matches([' ', ',']),
                TIMES.iter().find_map(read)?,
            )
        }
    };
    let numbers: Vec<_> = date.split(['/', '.', '-']).collect();
    let from_numbers = |year: &str, month: &str, day: &str| {
        NaiveDate::from_ymd_opt(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?)
    };
    let numeric = match (&numbers[..], order) {
        ([year, month, day], _) if year.len() == 4 => from_numbers(year, month, day),
        ([day, month, year], DateOrder::DayFirst) | ([month, day, year], DateOrder::MonthFirst) => {
            from_numbers(year, month, day)
        }
        _ => None,
    };
    let read = |format: &&str| NaiveDate::parse_from_str(date, format).ok();
    let date = numeric.or_else(|| WITH_MONTH_NAMES.iter().find_map(read))?;
    (1000..=9999)
        .contains(&date.year())
        .then(|| date.and_time(time))
}

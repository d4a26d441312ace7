//! Time zones. Stored times have no zone: a session's zone only relates them to the clock.
//!
//! [`TimeZone`] is in this crate, and not in `freshet-types`, because the zone named `SYSTEM` has
//! to be read from the machine.

mod system;

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, FixedOffset, NaiveDateTime, TimeZone as _, Utc};
use chrono_tz::{GapInfo, Tz};
use freshet_types::{Error, error};

pub use system::system_zone;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TimeZone {
    Fixed(FixedOffset),
    Named(Tz),
}

impl TimeZone {
    /// The node's own zone. A server checks at startup that it is valid, so the fallback to UTC is
    /// not reached there.
    pub fn system() -> Self {
        system_zone().unwrap_or(Self::Named(Tz::UTC))
    }

    /// What a wall clock in this zone shows at `instant`.
    pub fn local(self, instant: DateTime<Utc>) -> NaiveDateTime {
        match self {
            Self::Fixed(offset) => instant.with_timezone(&offset).naive_local(),
            Self::Named(zone) => instant.with_timezone(&zone).naive_local(),
        }
    }

    /// The instant at which a wall clock in this zone first shows `local`. A time that a clock
    /// change skips counts as the moment of that change.
    pub fn instant(self, local: NaiveDateTime) -> DateTime<Utc> {
        match self {
            Self::Fixed(offset) => (local - offset).and_utc(),
            Self::Named(zone) => {
                let shown = zone.from_local_datetime(&local).earliest();
                let instant = shown.or_else(|| GapInfo::new(&local, &zone)?.end);
                instant.map_or(local.and_utc(), |instant| instant.to_utc())
            }
        }
    }
}

impl FromStr for TimeZone {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.eq_ignore_ascii_case("system") {
            return Ok(Self::system());
        }
        let named = chrono_tz::TZ_VARIANTS
            .iter()
            .find(|zone| zone.name().eq_ignore_ascii_case(text));
        named
            .map(|zone| Self::Named(*zone))
            .or_else(|| parse_offset(text).map(Self::Fixed))
            .ok_or_else(|| error!(BadVariableValue, "Unknown or incorrect time zone: '{text}'"))
    }
}

/// Reads `+08:00`, or `+8:00` as MySQL also does.
fn parse_offset(text: &str) -> Option<FixedOffset> {
    let (sign, digits) = text.split_at_checked(1)?;
    let (hours, minutes) = digits.split_once(':')?;
    let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
    let seconds = i32::from(hours) * 3600 + i32::from(minutes) * 60;
    match sign {
        _ if minutes > 59 || seconds > 14 * 3600 => None,
        "+" => FixedOffset::east_opt(seconds),
        "-" => FixedOffset::west_opt(seconds),
        _ => None,
    }
}

impl fmt::Display for TimeZone {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(offset) => offset.fmt(formatter),
            Self::Named(zone) => zone.fmt(formatter),
        }
    }
}

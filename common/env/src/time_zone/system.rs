//! The zone that a node runs in: that of the `TZ` variable, or else the machine's.

use std::sync::LazyLock;
use std::{env, fs};

use chrono_tz::Tz;
use freshet_types::{Result, error};

use super::TimeZone;

const MACHINE_ZONE_FILE: &str = "/etc/localtime";

/// The node's time zone. A server refuses to start if this fails, since with a wrong zone every
/// time that it stored would be off by hours.
pub fn system_zone() -> Result<TimeZone> {
    static ZONE: LazyLock<Result<TimeZone>> = LazyLock::new(|| {
        let Some(value) = env::var_os("TZ") else {
            return Ok(machine_zone());
        };
        value.to_str().and_then(parse).ok_or_else(|| {
            error!(
                Invalid,
                "the TZ variable is '{}', which names no known time zone; give a name such as \
                 'Europe/Oslo' or 'UTC'",
                value.display()
            )
        })
    });
    ZONE.clone()
}

/// The machine's configured zone, or UTC if it has none.
fn machine_zone() -> TimeZone {
    let name = iana_time_zone::get_timezone().unwrap_or_default();
    TimeZone::Named(name.parse().unwrap_or(Tz::UTC))
}

/// Parses a value of `TZ`. It accepts what the C library does, except rules for daylight saving,
/// and also an offset such as `+08:00`.
fn parse(value: &str) -> Option<TimeZone> {
    match value.strip_prefix(':').unwrap_or(value) {
        "" => Some(TimeZone::Named(Tz::UTC)),
        MACHINE_ZONE_FILE => Some(machine_zone()),
        path if path.starts_with('/') => {
            let name = |path: &str| named(path.split_once("zoneinfo/")?.1);
            name(path).or_else(|| name(fs::canonicalize(path).ok()?.to_str()?))
        }
        offset if offset.starts_with(['+', '-']) => offset.parse().ok(),
        name => named(name).or_else(|| posix_offset(name)),
    }
}

fn named(name: &str) -> Option<TimeZone> {
    let name = name.strip_prefix("posix/").unwrap_or(name);
    let mut zones = chrono_tz::TZ_VARIANTS.into_iter();
    let zone = zones.find(|zone| zone.name().eq_ignore_ascii_case(name));
    zone.map(TimeZone::Named)
}

/// Reads `CST-8` or `<+0530>-5:30`. POSIX counts hours westwards, so both are ahead of UTC.
fn posix_offset(text: &str) -> Option<TimeZone> {
    let (abbreviation, offset) = match text.strip_prefix('<') {
        Some(quoted) => quoted.split_once('>')?,
        None => text.split_at(text.find(|letter: char| !letter.is_ascii_alphabetic())?),
    };
    let (sign, digits) = match offset.strip_prefix('-') {
        Some(digits) => ('+', digits),
        None => ('-', offset.strip_prefix('+').unwrap_or(offset)),
    };
    let (hours, minutes) = digits.split_once(':').unwrap_or((digits, "0"));
    let minutes = minutes.strip_suffix(":00").unwrap_or(minutes);
    let zone = format!("{sign}{hours}:{minutes}").parse().ok();
    zone.filter(|_| abbreviation.len() >= 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_tz() {
        for (value, zone) in [
            ("", "UTC"),
            ("Asia/Tokyo", "Asia/Tokyo"),
            (":Asia/Tokyo", "Asia/Tokyo"),
            (":/usr/share/zoneinfo/posix/Europe/Oslo", "Europe/Oslo"),
            ("EST5EDT", "EST5EDT"),
            ("UTC0", "+00:00"),
            ("CST-8", "+08:00"),
            ("CST-8:00:00", "+08:00"),
            ("UTC+3", "-03:00"),
            ("<+0530>-5:30", "+05:30"),
            ("+08:00", "+08:00"),
        ] {
            assert_eq!(parse(value).unwrap().to_string(), zone, "{value}");
        }
        for value in [
            "Mars/Olympus",
            "system",
            "8",
            "CST-8:00:30",
            "CET-1CEST,M3.5.0,M10.5.0/3",
            "/no/such/file",
        ] {
            assert_eq!(parse(value), None, "{value}");
        }
    }
}

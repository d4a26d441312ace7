//! MySQL's date patterns, such as `%Y-%m-%d`, and reading text by them.

use chrono::{Datelike, Month, NaiveDate, NaiveTime, TimeDelta, Weekday};

use super::duration::fraction_microseconds;
use super::week::{MONDAY_FIRST, WEEK_YEAR, first_week, full_year};

pub const DATE_SPECIFIERS: &str = "abcDdejMmUuVvWwXxYy";

pub const TIME_SPECIFIERS: &str = "fHhIiklprSsT";

pub enum PatternPiece {
    Plain(char),
    Specifier(char),
}

pub fn pieces(pattern: &str) -> impl Iterator<Item = PatternPiece> {
    let mut rest = pattern.chars();
    std::iter::from_fn(move || match rest.next()? {
        '%' => Some(
            rest.next()
                .map_or(PatternPiece::Plain('%'), PatternPiece::Specifier),
        ),
        plain => Some(PatternPiece::Plain(plain)),
    })
}

pub fn has_any(pattern: &str, specifiers: &str) -> bool {
    pieces(pattern).any(
        |piece| matches!(piece, PatternPiece::Specifier(letter) if specifiers.contains(letter)),
    )
}

/// Returns the week mode that a specifier for a week number, or for a week's year, implies.
pub fn week_mode(specifier: char) -> i64 {
    let monday = if specifier.is_lowercase() {
        MONDAY_FIRST
    } else {
        0
    };
    monday
        | if matches!(specifier, 'U' | 'u') {
            0
        } else {
            WEEK_YEAR
        }
}

/// Whether STR_TO_DATE reads all of `text`, and finds a real date or time in it.
pub fn fits_pattern(text: &str, pattern: &str) -> bool {
    DateFields::of(text, pattern).is_some_and(|fields| {
        let has_date = fields.date().is_some() || !has_any(pattern, DATE_SPECIFIERS);
        has_date && fields.time().is_some() && fields.rest.trim_ascii().is_empty()
    })
}

/// The fields that a pattern has read so far. If the text ends early, the remaining fields stay
/// zero.
#[derive(Default)]
pub struct DateFields<'a> {
    rest: &'a str,
    year: u32,
    month: u32,
    day: u32,
    day_of_year: Option<u32>,
    /// The week's number and mode.
    week: Option<(u32, i64)>,
    weekday: Option<Weekday>,
    hour: u32,
    twelve_hour: bool,
    afternoon: bool,
    minute: u32,
    second: u32,
    microsecond: u32,
}

impl<'a> DateFields<'a> {
    pub fn of(text: &'a str, pattern: &str) -> Option<Self> {
        let mut fields = Self {
            rest: text,
            ..Self::default()
        };
        fields.read(pattern)?;
        Some(fields)
    }

    fn read(&mut self, pattern: &str) -> Option<()> {
        for piece in pieces(pattern) {
            self.rest = self.rest.trim_ascii_start();
            match piece {
                _ if self.rest.is_empty() => break,
                PatternPiece::Plain(space) if space.is_ascii_whitespace() => {}
                PatternPiece::Plain(plain) | PatternPiece::Specifier(plain @ '%') => {
                    self.rest = self.rest.strip_prefix(plain)?
                }
                PatternPiece::Specifier(specifier) => self.read_field(specifier)?,
            }
        }
        Some(())
    }

    fn read_field(&mut self, specifier: char) -> Option<()> {
        match specifier {
            'Y' | 'X' | 'x' | 'y' => {
                let digits = self.take(if specifier == 'y' { 2 } else { 4 }, u8::is_ascii_digit);
                let year = digits.parse().ok()?;
                self.year = if digits.len() <= 2 {
                    full_year(year)
                } else {
                    year
                } as u32;
            }
            'm' | 'c' => self.month = self.number(2)?,
            'M' | 'b' => self.month = self.word().parse::<Month>().ok()?.number_from_month(),
            'd' | 'e' => self.day = self.number(2)?,
            'D' => {
                self.day = self.number(2)?;
                self.take(2, u8::is_ascii_alphabetic);
            }
            'j' => self.day_of_year = Some(self.number(3)?),
            'U' | 'u' | 'V' | 'v' => self.week = Some((self.number(2)?, week_mode(specifier))),
            'W' | 'a' => self.weekday = Some(self.word().parse().ok()?),
            'w' => self.weekday = Some(Weekday::try_from(self.number(1)? as u8).ok()?.pred()),
            'H' | 'k' | 'h' | 'I' | 'l' => {
                self.hour = self.number(2)?;
                self.twelve_hour = !matches!(specifier, 'H' | 'k');
            }
            'i' => self.minute = self.number(2)?,
            'S' | 's' => self.second = self.number(2)?,
            'f' => {
                self.microsecond = fraction_microseconds(self.take(6, u8::is_ascii_digit))? as u32
            }
            'p' => match self.word().to_ascii_uppercase().as_str() {
                half @ ("AM" | "PM") if self.twelve_hour => self.afternoon = half == "PM",
                _ => return None,
            },
            'r' => self.read("%I:%i:%S %p")?,
            'T' => self.read("%H:%i:%S")?,
            _ => return None,
        }
        Some(())
    }

    fn take(&mut self, limit: usize, wanted: fn(&u8) -> bool) -> &'a str {
        let (taken, rest) = self
            .rest
            .split_at(self.rest.bytes().take(limit).take_while(wanted).count());
        self.rest = rest;
        taken
    }

    fn number(&mut self, digits_max: usize) -> Option<u32> {
        self.take(digits_max, u8::is_ascii_digit).parse().ok()
    }

    fn word(&mut self) -> &'a str {
        self.take(usize::MAX, u8::is_ascii_alphabetic)
    }

    pub fn date(&self) -> Option<NaiveDate> {
        let year = self.year as i32;
        match (self.day_of_year, self.week.zip(self.weekday)) {
            (Some(day), _) => NaiveDate::from_yo_opt(year, day),
            (None, Some(((number, mode), weekday))) => {
                let first = first_week(year, mode)?;
                Some(
                    first
                        + TimeDelta::days(
                            (i64::from(number) - 1) * 7
                                + i64::from(weekday.days_since(first.weekday())),
                        ),
                )
            }
            (None, None) => NaiveDate::from_ymd_opt(year, self.month, self.day),
        }
    }

    pub fn time(&self) -> Option<NaiveTime> {
        let hour = match self.hour {
            hour if !self.twelve_hour => hour,
            hour @ 1..=12 => hour % 12 + if self.afternoon { 12 } else { 0 },
            _ => return None,
        };
        NaiveTime::from_hms_micro_opt(hour, self.minute, self.second, self.microsecond)
    }
}

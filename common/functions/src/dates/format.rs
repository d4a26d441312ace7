//! DATE_FORMAT, TIME_FORMAT and STR_TO_DATE.

use std::fmt::Write;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use chrono::{Datelike, Month, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike, Weekday};
use freshet_types::Result;

use super::parts::{MONDAY_FIRST, WEEK_YEAR, first_week, full_year, week};
use super::time_of_day::fraction_microseconds;
use super::{Time, datetime_type};
use crate::check::{Check, Rule};
use crate::function::{Arguments, Call, Function};
use crate::rows::{Moment, Text};

pub(super) fn functions() -> Vec<Function> {
    vec![
        function!("date_format", |moment: Moment,
                                  pattern: Text|
         -> Option<Text> {
            show(moment, pattern)
        }),
        function!("time_format", |time: Time, pattern: Text| -> Option<Text> {
            let time = NaiveTime::from_num_seconds_from_midnight_opt(
                u32::try_from(time.div_euclid(1_000_000)).ok()?,
                (time % 1_000_000 * 1000) as u32,
            )?;
            show(NaiveDate::default().and_time(time), pattern)
                .filter(|_| !has_any(pattern, DATE_SPECIFIERS))
        }),
        Function::new("str_to_date", 2..=2, read_type, read)
            .checked_by(|_| vec![Check::new(Rule::Pattern, 0..2)]),
    ]
}

const DATE_SPECIFIERS: &str = "abcDdejMmUuVvWwXxYy";
const TIME_SPECIFIERS: &str = "fHhIiklprSsT";

enum Piece {
    Plain(char),
    Specifier(char),
}

fn pieces(pattern: &str) -> impl Iterator<Item = Piece> {
    let mut rest = pattern.chars();
    std::iter::from_fn(move || match rest.next()? {
        '%' => Some(rest.next().map_or(Piece::Plain('%'), Piece::Specifier)),
        plain => Some(Piece::Plain(plain)),
    })
}

fn has_any(pattern: &str, specifiers: &str) -> bool {
    pieces(pattern)
        .any(|piece| matches!(piece, Piece::Specifier(letter) if specifiers.contains(letter)))
}

/// Returns the week mode that a specifier for a week number, or for a week's year, implies.
fn week_mode(specifier: char) -> i64 {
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

pub(super) fn show(moment: NaiveDateTime, pattern: &str) -> Option<String> {
    let mut text = String::with_capacity(pattern.len() * 2);
    for piece in pieces(pattern) {
        match piece {
            Piece::Plain(plain) => text.push(plain),
            Piece::Specifier(specifier) => show_field(moment, specifier, &mut text)?,
        }
    }
    (!pattern.is_empty()).then_some(text)
}

fn show_field(moment: NaiveDateTime, specifier: char, text: &mut String) -> Option<()> {
    let mut number = |value: i64, width: usize| write!(text, "{value:0width$}").ok();
    let strftime = match specifier {
        'Y' => return number(moment.year().into(), 4),
        'm' => return number(moment.month().into(), 2),
        'd' => return number(moment.day().into(), 2),
        'f' => return number((moment.nanosecond() / 1000).into(), 6),
        'U' | 'u' | 'V' | 'v' => return number(week(moment.date(), week_mode(specifier))?.1, 2),
        'X' | 'x' => return number(week(moment.date(), week_mode(specifier))?.0, 4),
        'D' => match moment.day() {
            1 | 21 | 31 => "%-dst",
            2 | 22 => "%-dnd",
            3 | 23 => "%-drd",
            _ => "%-dth",
        },
        'a' => "%a",
        'b' => "%b",
        'c' => "%-m",
        'e' => "%-d",
        'H' => "%H",
        'h' | 'I' => "%I",
        'i' => "%M",
        'j' => "%j",
        'k' => "%-H",
        'l' => "%-I",
        'M' => "%B",
        'p' => "%p",
        'r' => "%I:%M:%S %p",
        'S' | 's' => "%S",
        'T' => "%T",
        'W' => "%A",
        'w' => "%w",
        'y' => "%y",
        plain => return text.write_char(plain).ok(),
    };
    moment.format(strftime).write_to(text).ok()
}

/// Returns the result type of STR_TO_DATE. A pattern without a date gives a time of day, as text.
fn read_type(call: &Arguments) -> Result<DataType> {
    Ok(match call.text(1) {
        Some(pattern) if !has_any(pattern, TIME_SPECIFIERS) => DataType::Date32,
        Some(pattern) if !has_any(pattern, DATE_SPECIFIERS) => DataType::Utf8,
        Some(pattern) if !has_any(pattern, "f") => datetime_type(0),
        _ => datetime_type(6),
    })
}

fn read(call: &Call) -> Result<ArrayRef> {
    if *call.returns == DataType::Utf8 {
        return rows!(call, |text: Text, pattern: Text| -> Option<Text> {
            let shown = if has_any(pattern, "f") {
                "%T%.6f"
            } else {
                "%T"
            };
            Some(Fields::of(text, pattern)?.time()?.format(shown).to_string())
        });
    }
    rows!(call, |text: Text, pattern: Text| -> Option<Moment> {
        let fields = Fields::of(text, pattern)?;
        Some(fields.date()?.and_time(fields.time()?))
    })
}

/// Whether STR_TO_DATE reads all of `text`, and finds a real date or time in it.
pub(crate) fn fits_pattern(text: &str, pattern: &str) -> bool {
    Fields::of(text, pattern).is_some_and(|fields| {
        let has_date = fields.date().is_some() || !has_any(pattern, DATE_SPECIFIERS);
        has_date && fields.time().is_some() && fields.rest.trim_ascii().is_empty()
    })
}

/// The fields that a pattern has read so far. If the text ends early, the remaining fields stay
/// zero.
#[derive(Default)]
struct Fields<'a> {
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

impl<'a> Fields<'a> {
    fn of(text: &'a str, pattern: &str) -> Option<Self> {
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
                Piece::Plain(space) if space.is_ascii_whitespace() => {}
                Piece::Plain(plain) | Piece::Specifier(plain @ '%') => {
                    self.rest = self.rest.strip_prefix(plain)?
                }
                Piece::Specifier(specifier) => self.read_field(specifier)?,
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

    fn date(&self) -> Option<NaiveDate> {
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

    fn time(&self) -> Option<NaiveTime> {
        let hour = match self.hour {
            hour if !self.twelve_hour => hour,
            hour @ 1..=12 => hour % 12 + if self.afternoon { 12 } else { 0 },
            _ => return None,
        };
        NaiveTime::from_hms_micro_opt(hour, self.minute, self.second, self.microsecond)
    }
}

//! Parses, converts and formats the dates and times that events carry.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use jiff::SignedDuration;
use jiff::civil::{Date, DateTime};

use crate::{FromValue, Kind, Type, Value};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// The value of a `date`, `datetime` or `timestamp` column.
///
/// It is kept as fields, because databases hold days that no calendar type does: `0000-00-00`,
/// or the Julian `1500-02-29`.
///
/// ```
/// # use plugin_sdk::{Moment, Row, Zone};
/// let mut row = Row::parse(r#"{"AT":"2026-03-01T01:30:00+08:00"}"#)?;
/// row.set("AT", row.get::<Moment>("AT")?.in_zone(Zone::Utc)?);
/// assert_eq!(row.to_json(), r#"{"AT":"2026-02-28T17:30:00Z"}"#);
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Moment {
    pub year: i16,
    pub month: i8,
    pub day: i8,
    pub hour: i8,
    pub minute: i8,
    pub second: i8,
    pub nanosecond: i32,
    pub zone: Zone,
}

/// Where a [`Moment`] stands against UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Zone {
    /// Not known: a wall-clock time.
    #[default]
    None,
    /// In UTC, written `Z`.
    Utc,
    /// This many minutes east of UTC.
    Offset(i16),
}

impl Moment {
    /// The time in UTC that is `millis` after 1970 began, as in an event's `ts_ms`.
    pub fn from_unix_millis(millis: i64) -> Result<Self> {
        Ok(Self::from_civil(EPOCH.checked_add(SignedDuration::from_millis(millis))?, Zone::Utc))
    }

    /// Nanoseconds since 1970 began, to compare by. A time with no zone counts as UTC.
    pub fn unix_nanos(&self) -> i128 {
        let month = Date::new(self.year, self.month.max(1), 1).unwrap_or(Date::MIN);
        let minutes = (i128::from(self.day) - 1) * 1440 + i128::from(self.hour) * 60;
        let minutes = minutes + i128::from(self.minute) - i128::from(self.offset_minutes());
        let nanos = (minutes * 60 + i128::from(self.second)) * 1_000_000_000;
        month.duration_since(EPOCH.date()).as_nanos() + nanos + i128::from(self.nanosecond)
    }

    /// Whether the calendar has this day, which it does not for a zero date or 30 February.
    pub fn is_real_day(&self) -> bool {
        Date::new(self.year, self.month, self.day).is_ok()
    }

    /// The same instant in another zone. A time with no zone counts as UTC.
    pub fn in_zone(&self, zone: Zone) -> Result<Self> {
        let target = Self { zone, ..*self };
        let shift = i64::from(target.offset_minutes() - self.offset_minutes());
        if shift == 0 {
            return Ok(target);
        }
        let Self { year, month, day, hour, minute, second, nanosecond, .. } = *self;
        let civil = DateTime::new(year, month, day, hour, minute, second, nanosecond)?;
        Ok(Self::from_civil(civil.checked_add(SignedDuration::from_mins(shift))?, zone))
    }

    /// The value for a column of this type. A time with no zone counts as UTC; it is an error
    /// where a zone or a time of day would be lost.
    pub fn to_value(&self, kind: Type) -> Result<Value<'static>> {
        let (text, has_zone) = (self.to_string(), self.zone != Zone::None);
        Ok(match (kind, text.strip_suffix("T00:00:00")) {
            (Type::Date, Some(day)) => day.into(),
            (Type::Datetime, _) if !has_zone => text.into(),
            (Type::Timestamp, _) => if has_zone { text } else { text + "Z" }.into(),
            _ => anyhow::bail!("{text} does not fit the type {kind:?}"),
        })
    }

    fn from_civil(civil: DateTime, zone: Zone) -> Self {
        Self {
            year: civil.year(),
            month: civil.month(),
            day: civil.day(),
            hour: civil.hour(),
            minute: civil.minute(),
            second: civil.second(),
            nanosecond: civil.subsec_nanosecond(),
            zone,
        }
    }

    fn offset_minutes(&self) -> i16 {
        match self.zone {
            Zone::Offset(minutes) => minutes,
            Zone::None | Zone::Utc => 0,
        }
    }

    fn read(text: &str) -> Option<Self> {
        let mut rest = Cursor(text.trim());
        let sign = if rest.take('-') { -1 } else { 1 };
        let mut moment = Self { year: sign * rest.number(4, 9999)?, ..Self::default() };
        moment.month = rest.field('-', 12)?;
        moment.day = rest.field('-', 31)?;
        if rest.take('T') || rest.take(' ') {
            moment.hour = rest.number(2, 23)?.try_into().ok()?;
            moment.minute = rest.field(':', 59)?;
            if rest.0.starts_with(':') {
                moment.second = rest.field(':', 59)?;
            }
            if rest.take('.') {
                moment.nanosecond = rest.fraction()?;
            }
            rest.take(' ');
            if rest.take('Z') {
                moment.zone = Zone::Utc;
            } else if let Some(sign) = ['+', '-'].into_iter().find(|sign| rest.take(*sign)) {
                let minutes = rest.number(2, 23)? * 60 + i16::from(rest.field(':', 59)?);
                moment.zone = Zone::Offset(if sign == '-' { -minutes } else { minutes });
            }
        }
        rest.0.is_empty().then_some(moment)
    }
}

struct Cursor<'a>(&'a str);

impl Cursor<'_> {
    fn take(&mut self, c: char) -> bool {
        self.0.strip_prefix(c).map(|rest| self.0 = rest).is_some()
    }

    fn number(&mut self, digits: usize, max: i16) -> Option<i16> {
        let (number, rest) = self.0.split_at_checked(digits)?;
        self.0 = rest;
        let digit =
            |sum: i16, byte: u8| byte.is_ascii_digit().then(|| sum * 10 + i16::from(byte - b'0'));
        number.bytes().try_fold(0, digit).filter(|number| *number <= max)
    }

    fn field(&mut self, separator: char, max: i16) -> Option<i8> {
        self.take(separator).then(|| self.number(2, max))??.try_into().ok()
    }

    fn fraction(&mut self) -> Option<i32> {
        let (digits, rest) = self.0.split_at(self.0.bytes().take_while(u8::is_ascii_digit).count());
        self.0 = rest;
        let padded = digits.bytes().chain([b'0'; 9]).take(9);
        (digits.len() <= 9).then(|| padded.fold(0, |sum, byte| sum * 10 + i32::from(byte - b'0')))
    }
}

/// Reads `2020-07-30`, with a time after `T` or a blank, and a zone after that.
impl FromStr for Moment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::read(text).with_context(|| {
            format!("{} is not a date such as 2020-07-30 15:22:00", Value::from(text))
        })
    }
}

/// As a `datetime` or a `timestamp`.
impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { year, month, day, hour, minute, second, nanosecond, zone } = *self;
        let (era, year) = (if year < 0 { "-" } else { "" }, year.unsigned_abs());
        write!(f, "{era}{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}")?;
        if nanosecond != 0 {
            write!(f, ".{}", format!("{nanosecond:09}").trim_end_matches('0'))?;
        }
        match zone {
            Zone::None => Ok(()),
            Zone::Utc => f.write_str("Z"),
            Zone::Offset(minutes) => {
                let (sign, minutes) = (if minutes < 0 { '-' } else { '+' }, minutes.unsigned_abs());
                write!(f, "{sign}{:02}:{:02}", minutes / 60, minutes % 60)
            }
        }
    }
}

impl FromValue for Moment {
    fn from_value(value: &Value) -> Result<Self> {
        match value.kind() {
            Kind::String => value.text().parse(),
            _ => Err(value.type_error("a date")),
        }
    }
}

impl From<Moment> for Value<'_> {
    fn from(moment: Moment) -> Self {
        Self::from_valid_json(format!("\"{moment}\""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moment(text: &str) -> Moment {
        text.parse().unwrap()
    }

    #[test]
    fn days_outside_the_calendar_survive() {
        for text in ["0000-00-00T00:00:00", "1500-02-29T01:02:03.04", "-4712-01-01T00:00:00-00:30"]
        {
            assert_eq!(moment(text).to_string(), text);
        }
    }

    #[test]
    fn instants_compare_across_zones() {
        let east = moment("2024-01-01 05:45:00.250000000 +05:45");
        assert_eq!(east.unix_nanos(), 1_704_067_200_250_000_000);
        assert_eq!(
            east.in_zone(Zone::Offset(-60)).unwrap(),
            moment("2023-12-31T23:00:00.25-01:00")
        );
        assert_eq!(
            Moment::from_unix_millis(1_704_067_200_250).unwrap().to_string(),
            "2024-01-01T00:00:00.25Z"
        );
    }

    #[test]
    fn other_spellings_are_refused() {
        for text in ["01/02/2024", "24-01-02", "2024-13-01", "2024-01-01 24:00:00", "2024-01-01é"]
        {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }
}

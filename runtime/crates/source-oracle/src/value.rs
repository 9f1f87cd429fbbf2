//! Converts a literal in the redo to the JSON of an event.

use std::fmt::Write;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use plugin_sdk::compact::{Part, append_all};
use plugin_sdk::{Decimal, Moment, Value, Zone};

use crate::column::OracleType;
use crate::redo::Literal;

/// Appends the value, which must not be [`Literal::Unknown`].
pub fn write(kind: OracleType, literal: &Literal, out: &mut String) -> Result<()> {
    use OracleType::*;
    match (kind, literal) {
        (_, Literal::Null) | (Text | NationalText | Raw, Literal::Empty) => out.push_str("null"),
        (Clob | Blob | Xml, Literal::Empty) => out.push_str("\"\""),
        (Text | NationalText, Literal::Text(text)) if text.is_empty() => out.push_str("null"),
        (Text | NationalText | Clob | Xml | Other, Literal::Text(text)) => {
            Value::write_text(text, out)
        }
        (Raw | Blob, Literal::Bytes(bytes)) => write_bytes(bytes, out),
        (Text | Clob | Xml, Literal::Bytes(bytes)) => {
            Value::write_text(str::from_utf8(bytes)?, out)
        }
        (Number, Literal::Text(text)) => write!(out, "{}", text.trim().parse::<Decimal>()?)?,
        (Datetime, Literal::Text(text)) if is_plain_date(text) => {
            let (day, time) = (Part::Text(&text[..10]), Part::Text(&text[11..]));
            append_all(out, [Part::Fixed("\""), day, Part::Fixed("T"), time, Part::Fixed("\"")]);
        }
        (BinaryFloat, Literal::Text(text)) => out.push_str(Value::from(float::<f32>(text)?).json()),
        (BinaryDouble, Literal::Text(text)) => {
            out.push_str(Value::from(float::<f64>(text)?).json())
        }
        (Datetime | ZonedTimestamp | LocalTimestamp, Literal::Text(text)) => {
            write!(out, "\"{}\"", moment(kind, text)?)?;
        }
        (YearToMonth | DayToSecond, Literal::Text(text)) => {
            Interval::parse(kind, text).context("it is not an interval")?.write(kind, out)?;
        }
        (Boolean, Literal::Text(text)) => match text.to_ascii_uppercase().as_str() {
            "1" | "TRUE" => out.push_str("true"),
            "0" | "FALSE" => out.push_str("false"),
            _ => bail!("it is not a boolean"),
        },
        _ => bail!("the value in the redo is not of the column's type"),
    }
    Ok(())
}

pub fn write_bytes(bytes: &[u8], out: &mut String) {
    out.push('"');
    BASE64.encode_string(bytes, out);
    out.push('"');
}

/// Whether the text is a time in the form `2020-07-30 15:22:00`.
fn is_plain_date(text: &str) -> bool {
    let Ok(bytes) = <&[u8; 19]>::try_from(text.as_bytes()) else { return false };
    let ranges = b"0000-00-00 00:00:00".iter().zip(b"9999-19-39 29:59:59");
    let within = |all, (byte, (low, high)): (&u8, (&u8, &u8))| all & (low <= byte) & (byte <= high);
    let pair = |at: usize| (bytes[at], bytes[at + 1]);
    bytes.iter().zip(ranges).fold(true, within)
        && pair(5) <= (b'1', b'2')
        && pair(8) <= (b'3', b'1')
        && pair(11) <= (b'2', b'3')
}

fn float<T: std::str::FromStr>(text: &str) -> Result<T> {
    let text = text.trim();
    let number =
        text.parse().ok().or_else(|| text.strip_suffix(['F', 'D', 'f', 'd'])?.parse().ok());
    number.with_context(|| format!("{} is not a number", Value::from(text)))
}

fn moment(kind: OracleType, text: &str) -> Result<Moment> {
    let text = text.trim();
    let region = text.rsplit_once(' ').filter(|(_, last)| last.starts_with(char::is_alphabetic));
    let mut moment: Moment = region.map_or(text, |(time, _)| time).parse()?;
    if let Some((_, region)) = region {
        moment.zone = offset_in_region(moment, region)?;
    }
    match (kind, moment.zone) {
        // The mining session is in UTC.
        (OracleType::LocalTimestamp, _) => moment.in_zone(Zone::Utc),
        (OracleType::ZonedTimestamp, Zone::None) => bail!("the time has no zone"),
        (OracleType::Datetime, Zone::Utc | Zone::Offset(_)) => {
            bail!("the time has a zone, and the column has none")
        }
        _ => Ok(moment),
    }
}

/// The region's offset at a local time. Fails for a time that is ambiguous there.
pub fn offset_in_region(local: Moment, region: &str) -> Result<Zone> {
    let Moment { year, month, day, hour, minute, second, .. } = local;
    let civil = DateTime::new(year, month, day, hour, minute, second, 0)?;
    let zoned = TimeZone::get(region)?.to_ambiguous_zoned_datetime(civil).unambiguous()?;
    Ok(Zone::Offset((zoned.offset().seconds() / 60).try_into()?))
}

#[derive(Default)]
pub struct Interval {
    pub negative: bool,
    /// Years and months, or days, hours, minutes and seconds.
    pub parts: [u32; 4],
    pub nanoseconds: u32,
}

impl Interval {
    /// Reads `+05-00` or `-001 02:03:04.56`.
    fn parse(kind: OracleType, text: &str) -> Option<Self> {
        let text = text.trim();
        let mut interval = Self { negative: text.starts_with('-'), ..Self::default() };
        let text = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let (separators, count): (&[char], _) =
            if kind == OracleType::YearToMonth { (&['-'], 2) } else { (&[' ', ':'], 4) };
        let parts: Vec<u32> =
            whole.split(separators).map(|part| part.parse().ok()).collect::<Option<_>>()?;
        (parts.len() == count && fraction.len() <= 9)
            .then(|| interval.parts[..count].copy_from_slice(&parts))?;
        interval.nanoseconds = format!("{fraction:0<9}").parse().ok()?;
        Some(interval)
    }

    /// ISO 8601, without the parts that are zero.
    pub fn write(&self, kind: OracleType, out: &mut String) -> Result<()> {
        let part = |count: u32, unit: &str| {
            if count == 0 { String::new() } else { format!("{count}{unit}") }
        };
        let [first, second, minutes, seconds] = self.parts;
        let (text, zero) = if kind == OracleType::YearToMonth {
            (part(first, "Y") + &part(second, "M"), "0M")
        } else {
            let seconds = match self.nanoseconds {
                0 => part(seconds, "S"),
                fraction => {
                    format!("{seconds}.{}S", format!("{fraction:09}").trim_end_matches('0'))
                }
            };
            let time = part(second, "H") + &part(minutes, "M") + &seconds;
            (part(first, "D") + if time.is_empty() { "" } else { "T" } + &time, "T0S")
        };
        let (sign, text) = if text.is_empty() {
            ("", zero)
        } else {
            (if self.negative { "-" } else { "" }, &*text)
        };
        Ok(write!(out, "\"{sign}P{text}\"")?)
    }
}

#[cfg(test)]
mod tests {
    use super::OracleType::*;
    use super::*;

    fn json(kind: OracleType, text: &str) -> Result<String> {
        let mut out = String::new();
        write(kind, &Literal::Text(text.into()), &mut out).map(|()| out)
    }

    #[test]
    fn each_spelling_gives_the_one_form() {
        for (kind, text, expected) in [
            (Number, "-.50", "-0.5"),
            (Number, "1.0E+3", "1000"),
            (Number, "007", "7"),
            (Number, "-0", "0"),
            (Number, "10.50", "10.5"),
            (Number, "1.", "1"),
            (Datetime, "2020-12-31 23:59:59", "\"2020-12-31T23:59:59\""),
            (BinaryFloat, "1.50000005E+010F", "15000000000"),
            (BinaryDouble, "-Inf", "\"-Infinity\""),
            (BinaryDouble, "Nan", "\"NaN\""),
            (Datetime, "-4712-01-01 00:00:00", "\"-4712-01-01T00:00:00\""),
            (
                ZonedTimestamp,
                " 2024-07-01 10:00:00.5 Europe/Paris",
                "\"2024-07-01T10:00:00.5+02:00\"",
            ),
            (LocalTimestamp, " 2024-07-01 01:00:00. +02:00", "\"2024-06-30T23:00:00Z\""),
            (DayToSecond, "-000 00:00:00.010", "\"-PT0.01S\""),
            (YearToMonth, "-00-00", "\"P0M\""),
        ] {
            assert_eq!(json(kind, text).unwrap(), expected);
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        for (kind, text) in [
            (Number, "1,5"),
            (Number, "1.2.3"),
            (Datetime, "09-MAR-24"),
            (Datetime, "2020-13-01 00:00:00"),
            (Datetime, "2020-01-01 24:00:00"),
            (ZonedTimestamp, "2024-10-27 02:30:00 Europe/Paris"),
            (ZonedTimestamp, "2024-10-27 02:30:00"),
            (Raw, "00"),
        ] {
            assert!(json(kind, text).is_err(), "{text}");
        }
    }
}

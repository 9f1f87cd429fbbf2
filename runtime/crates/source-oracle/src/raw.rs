//! Decodes values in Oracle's internal form, which is how LogMiner gives the rows of a table that
//! has been altered or dropped since.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_16BE};
use plugin_sdk::{Decimal, Moment, Value, Zone};

use crate::column::OracleType;
use crate::value::{Interval, offset_in_region, write_bytes};

/// The database settings that the internal form depends on.
#[derive(Clone)]
pub struct StorageFormat {
    pub charset: String,
    pub national_charset: String,
    /// `DBTIMEZONE`.
    pub time_zone: String,
}

/// The error for a value whose bytes may be valid, but that only the database can turn into text.
#[derive(Debug, thiserror::Error)]
#[error("{0} cannot be read from the redo")]
pub struct Unreadable(pub String);

impl StorageFormat {
    /// Refuses text that came as hex digits, unless it means the same when it is read as UTF-8.
    pub fn check_is_utf8(&self, bytes: &[u8]) -> Result<()> {
        let is_unicode = matches!(&*self.charset, "AL32UTF8" | "UTF8");
        // Oracle keeps some LOBs in UTF-16, which could pass for UTF-8 but for its zero bytes.
        let fits = str::from_utf8(bytes).is_ok_and(|text| is_unicode || text.is_ascii());
        ensure!(fits && !bytes.contains(&0), Unreadable("text that is not UTF-8".into()));
        Ok(())
    }
}

/// Whether text in that character set can be read in its internal form.
pub fn knows_charset(charset: &str) -> bool {
    text("é".as_bytes(), charset).err().is_none_or(|error| !error.is::<Unreadable>())
}

pub fn write(
    kind: OracleType,
    bytes: &[u8],
    storage: &StorageFormat,
    out: &mut String,
) -> Result<()> {
    const MISFIT: &str = "its bytes do not fit the column's type";
    let value: Value = match kind {
        OracleType::Number => number(bytes).context(MISFIT)?.into(),
        OracleType::BinaryFloat => f32::from_be_bytes(float(bytes).context(MISFIT)?).into(),
        OracleType::BinaryDouble => f64::from_be_bytes(float(bytes).context(MISFIT)?).into(),
        OracleType::Text => text(bytes, &storage.charset)?,
        OracleType::NationalText => text(bytes, &storage.national_charset)?,
        OracleType::Datetime => moment(bytes).context(MISFIT)?.into(),
        OracleType::ZonedTimestamp => zoned(bytes).context(MISFIT)?.into(),
        OracleType::LocalTimestamp => {
            let (local, name) = (moment(bytes).context(MISFIT)?, &storage.time_zone);
            let zone = zone(name).or_else(|| offset_in_region(local, name).ok());
            let zone = zone.ok_or_else(|| Unreadable(format!("this time in the zone {name}")))?;
            Moment { zone, ..local }.in_zone(Zone::Utc)?.into()
        }
        OracleType::Boolean if matches!(bytes, [0 | 1]) => (bytes == [1]).into(),
        OracleType::YearToMonth | OracleType::DayToSecond => {
            return interval(kind, bytes).context(MISFIT)?.write(kind, out);
        }
        OracleType::Raw => {
            write_bytes(bytes, out);
            return Ok(());
        }
        _ => bail!(Unreadable("a value of its type from before DDL".into())),
    };
    Ok(write!(out, "{}", value.json())?)
}

/// An exponent byte, then base-100 digits.
fn number(bytes: &[u8]) -> Option<Decimal> {
    let (&head, digits) = bytes.split_first()?;
    let negative = head < 0x80;
    let digits = if negative { digits.strip_suffix(&[102]).unwrap_or(digits) } else { digits };
    if digits.is_empty() || digits.len() > 20 {
        return (bytes == [0x80]).then(Decimal::default);
    }
    let mut text = String::from(if negative { "-0." } else { "0." });
    for byte in digits {
        let digit = if negative { 101_u8.checked_sub(*byte) } else { byte.checked_sub(1) };
        write!(text, "{:02}", digit.filter(|digit| *digit < 100)?).ok()?;
    }
    let exponent = i32::from(if negative { !head } else { head }) - 192;
    format!("{text}e{}", exponent * 2).parse().ok()
}

/// IEEE 754, changed so that the bytes sort as the numbers do.
fn float<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let mut bits: [u8; N] = bytes.try_into().ok()?;
    if bits[0] < 0x80 {
        return Some(bits.map(|byte| !byte));
    }
    bits[0] -= 0x80;
    Some(bits)
}

fn text(bytes: &[u8], charset: &str) -> Result<Value<'static>> {
    let encoding: &Encoding = match charset {
        "AL32UTF8" | "UTF8" | "US7ASCII" => encoding_rs::UTF_8,
        "AL16UTF16" => UTF_16BE,
        "WE8ISO8859P1" => return Ok(encoding_rs::mem::decode_latin1(bytes).as_ref().into()),
        "WE8MSWIN1252" => encoding_rs::WINDOWS_1252,
        "WE8ISO8859P15" => encoding_rs::ISO_8859_15,
        "EE8MSWIN1250" => encoding_rs::WINDOWS_1250,
        "CL8MSWIN1251" => encoding_rs::WINDOWS_1251,
        "ZHS16GBK" => encoding_rs::GBK,
        "ZHS32GB18030" => encoding_rs::GB18030,
        "KO16MSWIN949" => encoding_rs::EUC_KR,
        "ZHT16MSWIN950" => encoding_rs::BIG5,
        "JA16SJISTILDE" => encoding_rs::SHIFT_JIS,
        // Oracle maps some characters of the other sets in its own way.
        other if bytes.is_ascii() && !other.contains("EBCDIC") => encoding_rs::UTF_8,
        other => bail!(Unreadable(format!("{other} text from before DDL"))),
    };
    let text = encoding.decode_without_bom_handling_and_without_replacement(bytes);
    Ok(text.with_context(|| format!("its bytes are not {charset} text"))?.as_ref().into())
}

fn moment(bytes: &[u8]) -> Option<Moment> {
    let (&[century, year, month, day, hour, minute, second], fraction) =
        bytes.split_first_chunk()?;
    let field = |byte: u8, excess: u8, max: i8| {
        i8::try_from(byte.checked_sub(excess)?).ok().filter(|field| *field <= max)
    };
    let nanosecond =
        if fraction.is_empty() { 0 } else { i32::from_be_bytes(fraction.try_into().ok()?) };
    let year = (i16::from(century) - 100) * 100 + i16::from(year) - 100;
    Some(Moment {
        year: Some(year).filter(|year| (-4712..=9999).contains(year))?,
        month: field(month, 0, 12)?,
        day: field(day, 0, 31)?,
        hour: field(hour, 1, 23)?,
        minute: field(minute, 1, 59)?,
        second: field(second, 1, 59)?,
        nanosecond: Some(nanosecond)
            .filter(|nanosecond| (0..1_000_000_000).contains(nanosecond))?,
        zone: Zone::None,
    })
}

/// The time in UTC, then its offset. For a region's id in that place, it stays in UTC.
fn zoned(bytes: &[u8]) -> Option<Moment> {
    let (time, &[hours, minutes]) = bytes.split_last_chunk().filter(|_| bytes.len() == 13)?;
    let offset =
        if hours < 0x80 { (i16::from(hours) - 20) * 60 + i16::from(minutes) - 60 } else { 0 };
    Moment { zone: Zone::Utc, ..moment(time)? }
        .in_zone(Zone::Offset(offset))
        .ok()
        .filter(|_| offset.abs() <= 15 * 60)
}

fn zone(text: &str) -> Option<Zone> {
    let offset = if matches!(text, "UTC" | "GMT") { "Z" } else { text };
    format!("2000-01-01T00:00:00{offset}").parse::<Moment>().ok().map(|moment| moment.zone)
}

fn interval(kind: OracleType, bytes: &[u8]) -> Option<Interval> {
    let long =
        |bytes: &[u8]| Some(i64::from(u32::from_be_bytes(bytes.try_into().ok()?)) - (1 << 31));
    let short = |byte: &u8| i64::from(*byte) - 60;
    let (first, rest) = bytes.split_at_checked(4)?;
    let parts = match (kind, rest) {
        (OracleType::YearToMonth, [months]) => [long(first)?, short(months), 0, 0, 0],
        (OracleType::DayToSecond, [hours, minutes, seconds, fraction @ ..]) => {
            [long(first)?, short(hours), short(minutes), short(seconds), long(fraction)?]
        }
        _ => return None,
    };
    let negative = parts.iter().any(|part| *part < 0);
    let [first, second, minutes, seconds, nanoseconds] =
        parts.map(|part| part.unsigned_abs() as u32);
    let fits = second < 24 && minutes < 60 && seconds < 60 && nanoseconds < 1_000_000_000;
    fits.then_some(Interval { negative, parts: [first, second, minutes, seconds], nanoseconds })
}

#[cfg(test)]
mod tests {
    use super::OracleType::*;
    use super::*;

    fn json(kind: OracleType, digits: &str) -> Result<String> {
        let storage = StorageFormat {
            charset: "ZHS16GBK".into(),
            national_charset: "AL16UTF16".into(),
            time_zone: "+08:00".into(),
        };
        let mut out = String::new();
        write(kind, &hex::decode(digits).unwrap(), &storage, &mut out)
            .map(|()| out.replace('"', ""))
    }

    #[test]
    fn every_type_is_read() {
        for (kind, digits, expected) in [
            (Number, "80", "0"),
            (Number, "c229", "4000"),
            (Number, "c033", "0.5"),
            (Number, "3d644e3866", "-123.45"),
            (BinaryFloat, "bfc00000", "1.5"),
            (BinaryDouble, "4007ffffffffffff", "-1.5"),
            (Text, "b1b1bea9", "北京"),
            (NationalText, "00e9d83dde00", "é😀"),
            (Datetime, "787c03090f0601", "2024-03-09T14:05:00"),
            (Datetime, "35580101010101", "-4712-01-01T00:00:00"),
            (ZonedTimestamp, "787c03090f06011dcd6500195a", "2024-03-09T19:35:00.5+05:30"),
            (ZonedTimestamp, "787c03090f06010000000083e8", "2024-03-09T14:05:00+00:00"),
            (LocalTimestamp, "787c03090f0601", "2024-03-09T06:05:00Z"),
            (YearToMonth, "7fffffff3a", "-P1Y2M"),
            (DayToSecond, "800000013e3f409dcd6500", "P1DT2H3M4.5S"),
            (Raw, "00ff", "AP8="),
        ] {
            assert_eq!(json(kind, digits).unwrap(), expected);
        }
    }

    #[test]
    fn bytes_of_another_type_are_refused() {
        for (kind, digits) in
            [(Number, "c1"), (Number, "6b657474"), (Datetime, "c102"), (Text, "ff"), (Clob, "00")]
        {
            assert!(json(kind, digits).is_err(), "{digits}");
        }
    }
}

//! Decodes one value of a row image to JSON.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::tz::Offset;
use plugin_sdk::Value;

use super::bytes::ByteReader;
use super::decimal;
use super::json::{JsonNode, JsonStyle};
use crate::schema::value::{
    DateParts, TimeParts, write_bytes, write_float, write_integer, write_temporal,
    write_uuid_or_address,
};
use crate::schema::{ColumnEncoder, ColumnType, StringStorage};

/// `size` is that of the value, or of its length prefix.
pub fn write(
    field: &ColumnEncoder,
    size: usize,
    json_style: JsonStyle,
    data: &mut ByteReader,
    out: &mut String,
) -> Result<()> {
    let kind = &field.kind;
    match *kind {
        ColumnType::Integer { unsigned: false, .. } => write_integer(data.signed(size)?, out),
        ColumnType::Integer { .. } => write_integer(data.little_endian(size)?, out),
        ColumnType::Decimal { precision, scale } => decimal::write((precision, scale), data, out)?,
        ColumnType::Float => write_float(f32::from_bits(data.little_endian(4)? as u32), out),
        ColumnType::Double => write_float(f64::from_bits(data.little_endian(8)?), out),
        ColumnType::Bit { .. } => write_integer(data.big_endian(size)?, out),
        ColumnType::Year => {
            write_integer(data.little_endian(1).map(|year| year + year.min(1) * 1900)?, out)
        }
        ColumnType::Date => {
            let date = data.little_endian(size)? as u32;
            let day = DateParts { year: date >> 9, month: date >> 5 & 15, day: date & 31 };
            field.track_bad_date(day);
            write_temporal(kind, day, TimeParts::default(), out);
        }
        ColumnType::Time { fraction } | ColumnType::Datetime { fraction } => {
            let packed = read_packed(size, fraction, data)?;
            let (day, clock) = unpack(packed, matches!(kind, ColumnType::Time { .. }));
            if matches!(kind, ColumnType::Datetime { .. }) {
                field.track_bad_date(day);
            }
            write_temporal(kind, day, clock, out);
        }
        ColumnType::Timestamp { fraction } => {
            let (seconds, (size, unit)) = (data.big_endian(size)?, fraction_encoding(fraction)?);
            let (day, clock) = in_utc(seconds, (data.big_endian(size)? * unit).try_into()?)?;
            write_temporal(kind, day, clock, out);
        }
        ColumnType::Text { form, .. } => {
            let text = field.charset.decode(data.prefixed_bytes(size)?)?;
            Value::write_text(
                if form == StringStorage::Fixed { text.trim_end_matches(' ') } else { &text },
                out,
            );
        }
        ColumnType::Bytes { form: StringStorage::Fixed, length } => {
            write_bytes(&padded(data, size, length)?, out)
        }
        ColumnType::Bytes { .. } => write_bytes(data.prefixed_bytes(size)?, out),
        ColumnType::Uuid | ColumnType::Inet6 => {
            write_uuid_or_address(kind, &padded(data, size, 16)?, out)?
        }
        ColumnType::Inet4 => write_uuid_or_address(kind, &padded(data, size, 4)?, out)?,
        ColumnType::Enum { .. } => match usize::try_from(data.little_endian(size)?)?.checked_sub(1)
        {
            Some(index) => Value::write_text(label(field, index)?, out),
            // A session outside strict mode stores this for an unknown label.
            None => Value::write_text("", out),
        },
        ColumnType::Set { .. } => {
            let (members, mut text) = (data.little_endian(size)?, String::new());
            for index in (0..u64::BITS).filter(|index| members >> index & 1 == 1) {
                // As in the server, no comma follows a first label that is empty.
                text.extend((!text.is_empty()).then_some(','));
                text.push_str(label(field, index as usize)?);
            }
            Value::write_text(&text, out);
        }
        ColumnType::Json => {
            JsonNode::parse(data.prefixed_bytes(size)?).write_as_string(json_style, out)?
        }
    }
    Ok(())
}

fn label(field: &ColumnEncoder, index: usize) -> Result<&str> {
    field.labels.get(index).and_then(Option::as_deref).context("its label is not known")
}

/// The log leaves out the zeros that end a BINARY value.
fn padded(data: &mut ByteReader, size: usize, length: u32) -> Result<Vec<u8>> {
    let mut bytes = data.prefixed_bytes(size)?.to_vec();
    bytes.resize(bytes.len().max(length as usize), 0);
    Ok(bytes)
}

/// The size of a fraction, and the microseconds in its unit.
fn fraction_encoding(digits: u8) -> Result<(usize, u64)> {
    ensure!(digits <= 6, "its fraction is too long");
    Ok((digits.div_ceil(2).into(), 100_u64.pow(3 - u32::from(digits.div_ceil(2)))))
}

/// The whole part and the fraction are one number, which is offset so that it sorts.
fn read_packed(size: usize, digits: u8, data: &mut ByteReader) -> Result<i64> {
    let (fraction_size, unit) = fraction_encoding(digits)?;
    let (all, shift) = (size + fraction_size, fraction_size * 8);
    let number = data.big_endian(all)?.wrapping_sub(1 << (all * 8 - 1)).cast_signed();
    let (whole, fraction) = (number.unsigned_abs() >> shift, number.unsigned_abs() % (1 << shift));
    Ok((whole << 24 | (fraction * unit)).cast_signed().wrapping_mul(number.signum()))
}

/// Unpacks the server's packed form: bit fields for the parts, above 24 bits of microseconds.
pub fn unpack(packed: i64, is_time: bool) -> (DateParts, TimeParts) {
    let bits = |from: u32, count: u32| (packed.unsigned_abs() >> from) as u32 & ((1 << count) - 1);
    let months = bits(46, 17);
    let day = DateParts { year: months / 13, month: months % 13, day: bits(41, 5) };
    let (hours, minutes, seconds) =
        (bits(36, if is_time { 10 } else { 5 }), bits(30, 6), bits(24, 6));
    (day, TimeParts { is_negative: packed < 0, hours, minutes, seconds, micros: bits(0, 24) })
}

fn in_utc(seconds: u64, micros: u32) -> Result<(DateParts, TimeParts)> {
    if seconds == 0 && micros == 0 {
        return Ok(Default::default());
    }
    let time = Offset::UTC.to_datetime(Timestamp::from_second(seconds.try_into()?)?);
    let [month, day, hours, minutes, seconds] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()]
            .map(|part| u32::from(part.unsigned_abs()));
    let day = DateParts { year: time.year().unsigned_abs().into(), month, day };
    Ok((day, TimeParts { is_negative: false, hours, minutes, seconds, micros }))
}

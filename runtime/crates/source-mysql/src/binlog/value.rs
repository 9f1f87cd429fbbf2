//! One value of a row image.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::tz::Offset;
use plugin_sdk::Value;

use super::bytes::Bytes;
use super::decimal;
use super::json::Node;
use crate::schema::value::{
    Clock, Day, write_bytes, write_float, write_integer, write_moment, write_spelt,
};
use crate::schema::{Field, Form, Kind};

const NO_LABEL: &str = "it has no such label";

/// `size` is that of the value, or of the length before it.
pub fn write(field: &Field, size: usize, data: &mut Bytes, out: &mut String) -> Result<()> {
    let kind = &field.kind;
    match *kind {
        Kind::Integer { unsigned: false, .. } => write_integer(data.signed(size)?, out),
        Kind::Integer { .. } => write_integer(data.little(size)?, out),
        Kind::Decimal { precision, scale } => decimal::write((precision, scale), data, out)?,
        Kind::Float => write_float(f32::from_bits(data.little(4)? as u32), out),
        Kind::Double => write_float(f64::from_bits(data.little(8)?), out),
        Kind::Bit { .. } => write_integer(data.big(size)?, out),
        Kind::Year => write_integer(data.little(1).map(|year| year + year.min(1) * 1900)?, out),
        Kind::Date => {
            let date = data.little(size)? as u32;
            let day = Day { year: date >> 9, month: date >> 5 & 15, day: date & 31 };
            field.note_day(day);
            write_moment(kind, day, Clock::default(), out);
        }
        Kind::Time { fraction } | Kind::Datetime { fraction } => {
            let packed = read_packed(size, fraction, data)?;
            let (day, clock) = unpack(packed, matches!(kind, Kind::Time { .. }));
            if matches!(kind, Kind::Datetime { .. }) {
                field.note_day(day);
            }
            write_moment(kind, day, clock, out);
        }
        Kind::Timestamp { fraction } => {
            let (seconds, (size, unit)) = (data.big(size)?, fraction_form(fraction)?);
            let (day, clock) = in_utc(seconds, (data.big(size)? * unit).try_into()?)?;
            write_moment(kind, day, clock, out);
        }
        Kind::Text { form, .. } => {
            let text = field.charset.decode(data.sized(size)?)?;
            Value::write_text(
                if form == Form::Fixed { text.trim_end_matches(' ') } else { &text },
                out,
            );
        }
        Kind::Bytes { form: Form::Fixed, length } => write_bytes(&padded(data, size, length)?, out),
        Kind::Bytes { .. } => write_bytes(data.sized(size)?, out),
        Kind::Uuid | Kind::Inet6 => write_spelt(kind, &padded(data, size, 16)?, out)?,
        Kind::Inet4 => write_spelt(kind, &padded(data, size, 4)?, out)?,
        Kind::Enum { .. } => match usize::try_from(data.little(size)?)?.checked_sub(1) {
            Some(index) => Value::write_text(field.labels.get(index).context(NO_LABEL)?, out),
            // What a lenient session stores for a label that there is not.
            None => Value::write_text("", out),
        },
        Kind::Set { .. } => {
            let (members, mut text) = (data.little(size)?, String::new());
            for index in (0..u64::BITS).filter(|index| members >> index & 1 == 1) {
                // As in the server, no comma follows a first label that is empty.
                text.extend((!text.is_empty()).then_some(','));
                text.push_str(field.labels.get(index as usize).context(NO_LABEL)?);
            }
            Value::write_text(&text, out);
        }
        Kind::Json => Node::parse(data.sized(size)?).write_as_string(out)?,
    }
    Ok(())
}

/// The log leaves out the zeros that end a BINARY value.
fn padded(data: &mut Bytes, size: usize, length: u32) -> Result<Vec<u8>> {
    let mut bytes = data.sized(size)?.to_vec();
    bytes.resize(bytes.len().max(length as usize), 0);
    Ok(bytes)
}

/// The size of a fraction, and the microseconds in its unit.
fn fraction_form(digits: u8) -> Result<(usize, u64)> {
    ensure!(digits <= 6, "its fraction is too long");
    Ok((digits.div_ceil(2).into(), 100_u64.pow(3 - u32::from(digits.div_ceil(2)))))
}

/// The whole part and the fraction are one number, which is offset so that it sorts.
fn read_packed(size: usize, digits: u8, data: &mut Bytes) -> Result<i64> {
    let (fraction_size, unit) = fraction_form(digits)?;
    let (all, shift) = (size + fraction_size, fraction_size * 8);
    let number = data.big(all)?.wrapping_sub(1 << (all * 8 - 1)).cast_signed();
    let (whole, fraction) = (number.unsigned_abs() >> shift, number.unsigned_abs() % (1 << shift));
    Ok((whole << 24 | (fraction * unit)).cast_signed().wrapping_mul(number.signum()))
}

/// From the server's own form: bit fields for the parts, above 24 bits of microseconds.
pub fn unpack(packed: i64, is_time: bool) -> (Day, Clock) {
    let bits = |from: u32, count: u32| (packed.unsigned_abs() >> from) as u32 & ((1 << count) - 1);
    let months = bits(46, 17);
    let day = Day { year: months / 13, month: months % 13, day: bits(41, 5) };
    let (hours, minutes, seconds) =
        (bits(36, if is_time { 10 } else { 5 }), bits(30, 6), bits(24, 6));
    (day, Clock { is_negative: packed < 0, hours, minutes, seconds, micros: bits(0, 24) })
}

fn in_utc(seconds: u64, micros: u32) -> Result<(Day, Clock)> {
    if seconds == 0 && micros == 0 {
        return Ok(Default::default());
    }
    let time = Offset::UTC.to_datetime(Timestamp::from_second(seconds.try_into()?)?);
    let [month, day, hours, minutes, seconds] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()]
            .map(|part| u32::from(part.unsigned_abs()));
    let day = Day { year: time.year().unsigned_abs().into(), month, day };
    Ok((day, Clock { is_negative: false, hours, minutes, seconds, micros }))
}

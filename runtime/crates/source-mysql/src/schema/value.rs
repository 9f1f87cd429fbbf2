//! Writes values as JSON, in the same way for the snapshot and the binlog.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::civil::Date;
use plugin_sdk::Value;
use uuid::Uuid;

use super::ColumnType;

/// A date, which in MySQL need not be in the calendar.
#[derive(Clone, Copy, Default)]
pub struct DateParts {
    pub year: u32,
    pub month: u32,
    pub day: u32,
}

/// A time of day, or a signed duration.
#[derive(Clone, Copy, Default)]
pub struct TimeParts {
    pub is_negative: bool,
    pub hours: u32,
    pub minutes: u32,
    pub seconds: u32,
    pub micros: u32,
}

impl DateParts {
    /// Whether the date is invalid, and is not the zero date either.
    pub fn is_bad(self) -> bool {
        let Self { year, month, day } = self;
        let is_real = || Date::new(year as i16, month as i8, day as i8).is_ok();
        (month == 0 || day == 0 || day > 28) && (year, month, day) != (0, 0, 0) && !is_real()
    }

    pub fn write(self, out: &mut String) {
        write_padded(self.year, 4, out);
        for part in [self.month, self.day] {
            out.push('-');
            write_padded(part, 2, out);
        }
    }
}

impl TimeParts {
    pub fn write_whole_seconds(self, out: &mut String) {
        if self.is_negative {
            out.push('-');
        }
        write_padded(self.hours, 2, out);
        for part in [self.minutes, self.seconds] {
            out.push(':');
            write_padded(part, 2, out);
        }
    }

    fn write(self, out: &mut String) {
        self.write_whole_seconds(out);
        if self.micros > 0 {
            out.push('.');
            write_padded(self.micros, 6, out);
            out.truncate(out.trim_end_matches('0').len());
        }
    }
}

/// Writes the parts that the column's type has.
pub fn write_temporal(kind: &ColumnType, day: DateParts, clock: TimeParts, out: &mut String) {
    out.push('"');
    match kind {
        ColumnType::Date => day.write(out),
        ColumnType::Time { .. } => clock.write(out),
        _ => {
            day.write(out);
            out.push('T');
            clock.write(out);
        }
    }
    out.push_str(if matches!(kind, ColumnType::Timestamp { .. }) { "Z\"" } else { "\"" });
}

pub fn write_integer(number: impl itoa::Integer, out: &mut String) {
    out.push_str(itoa::Buffer::new().format(number));
}

pub fn write_padded(number: u32, width: usize, out: &mut String) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number);
    (digits.len()..width).for_each(|_| out.push('0'));
    out.push_str(digits);
}

/// Drops the leading zeros of ZEROFILL and of whole groups, and the sign of a zero.
pub fn write_decimal(is_negative: bool, digits: &str, out: &mut String) {
    if is_negative && digits.contains(|digit| matches!(digit, '1'..='9')) {
        out.push('-');
    }
    let digits = digits.trim_start_matches('0');
    if digits.is_empty() || digits.starts_with('.') {
        out.push('0');
    }
    out.push_str(digits);
}

pub fn write_float(number: impl Into<Value<'static>>, out: &mut String) {
    out.push_str(number.into().json());
}

pub fn write_bytes(bytes: &[u8], out: &mut String) {
    out.push('"');
    BASE64_STANDARD.encode_string(bytes, out);
    out.push('"');
}

/// Writes one of MariaDB's types that are stored as bytes and shown as text.
pub fn write_uuid_or_address(kind: &ColumnType, bytes: &[u8], out: &mut String) -> Result<()> {
    let text = match kind {
        ColumnType::Uuid => Uuid::from_slice(bytes)?.to_string(),
        ColumnType::Inet4 => Ipv4Addr::from(<[u8; 4]>::try_from(bytes)?).to_string(),
        ColumnType::Inet6 => Ipv6Addr::from(<[u8; 16]>::try_from(bytes)?).to_string(),
        _ => bail!("{kind:?} has no text form"),
    };
    Value::write_text(&text, out);
    Ok(())
}

//! Decodes MySQL's binary JSON into exactly the text that a query gives for it.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cdc_core::event::MAX_ROW_BYTES;
use plugin_sdk::Value;

use super::bytes::{ByteReader, TRUNCATED};
use super::decimal;
use super::value::unpack;
use crate::schema::value::{write_integer, write_padded};

/// The server allows 100.
const MAX_DEPTH: usize = 200;
/// The bytes in a line of the server's base64.
const BASE64_LINE_BYTES: usize = 57;

/// MySQL 5.7 writes a whole double with no `.0`, and a string of bytes in base64.
#[derive(Clone, Copy, PartialEq)]
pub enum JsonStyle {
    Mysql57,
    Mysql8,
}

pub enum JsonNode<'n> {
    /// A type and its bytes, which may run on beyond its end.
    Stored(u8, &'n [u8]),
    /// In the server's order: by the length of the keys, and then by their bytes.
    Object(Vec<(String, JsonNode<'n>)>),
    Array(Vec<JsonNode<'n>>),
}

impl<'n> JsonNode<'n> {
    pub fn parse(document: &'n [u8]) -> Self {
        match document {
            [kind, rest @ ..] => Self::Stored(*kind, rest),
            // A session outside strict mode stores this for NULL in a NOT NULL column.
            [] => Self::Stored(4, &[0]),
        }
    }

    /// Turns a stored object or array into its members.
    pub fn expand(&mut self) -> Result<()> {
        let Self::Stored(kind @ 0..=3, all) = *self else { return Ok(()) };
        let (size, is_object, mut entries) = (2 << (kind & 1), kind < 2, ByteReader(all));
        let from = |offset: u64| all.get(offset as usize..).context(TRUNCATED);
        let (count, _bytes) = (entries.little_endian(size)?, entries.take(size)?);
        let mut keys = Vec::new();
        for _ in 0..if is_object { count } else { 0 } {
            let (offset, length) = (entries.little_endian(size)?, entries.little_endian(2)?);
            keys.push(str::from_utf8(ByteReader(from(offset)?).take(length as usize)?)?.to_owned());
        }
        let values = (0..count).map(|_| match entries.byte()? {
            // Small values are inlined in place of their offset.
            kind @ 4..=6 => Ok(Self::Stored(kind, entries.take(size)?)),
            kind @ (7 | 8) if size == 4 => Ok(Self::Stored(kind, entries.take(size)?)),
            kind => Ok(Self::Stored(kind, from(entries.little_endian(size)?)?)),
        });
        let values = values.collect::<Result<Vec<_>>>()?;
        *self = match is_object {
            true => Self::Object(keys.into_iter().zip(values).collect()),
            false => Self::Array(values),
        };
        Ok(())
    }

    pub fn write_as_string(self, style: JsonStyle, out: &mut String) -> Result<()> {
        let mut text = String::new();
        self.write(0, style, &mut text)?;
        Value::write_text(&text, out);
        Ok(())
    }

    fn write(mut self, depth: usize, style: JsonStyle, out: &mut String) -> Result<()> {
        ensure!(depth < MAX_DEPTH, "its JSON is nested too deep");
        ensure!(out.len() <= MAX_ROW_BYTES, "its JSON is larger than 32 MiB");
        self.expand()?;
        let separator = |index| if index == 0 { "" } else { ", " };
        match self {
            Self::Stored(kind, data) => write_scalar(kind, ByteReader(data), style, out)?,
            Self::Object(members) => {
                out.push('{');
                for (index, (key, value)) in members.into_iter().enumerate() {
                    out.push_str(separator(index));
                    Value::write_text(&key, out);
                    out.push_str(": ");
                    value.write(depth + 1, style, out)?;
                }
                out.push('}');
            }
            Self::Array(items) => {
                out.push('[');
                for (index, item) in items.into_iter().enumerate() {
                    out.push_str(separator(index));
                    item.write(depth + 1, style, out)?;
                }
                out.push(']');
            }
        }
        Ok(())
    }
}

fn write_scalar(kind: u8, mut data: ByteReader, style: JsonStyle, out: &mut String) -> Result<()> {
    match kind {
        4 => out
            .push_str(["null", "true", "false"].get(usize::from(data.byte()?)).context(TRUNCATED)?),
        5 | 7 | 9 => write_integer(data.signed(2 << ((kind - 5) / 2))?, out),
        6 | 8 | 10 => write_integer(data.little_endian(2 << ((kind - 6) / 2))?, out),
        11 => write_double(f64::from_bits(data.little_endian(8)?), style, out)?,
        12 => Value::write_text(str::from_utf8(varint_prefixed(data)?)?, out),
        15 => write_opaque(data.byte()?, ByteReader(varint_prefixed(data)?), style, out)?,
        _ => bail!("its JSON has a value of type {kind}, which is not known"),
    }
    Ok(())
}

/// Bytes that follow their length, which is a varint of seven bits a byte.
fn varint_prefixed<'b>(mut data: ByteReader<'b>) -> Result<&'b [u8]> {
    let mut length = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = data.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    data.take(length)
}

/// Writes an opaque value, which has an SQL type.
fn write_opaque(code: u8, mut data: ByteReader, style: JsonStyle, out: &mut String) -> Result<()> {
    const DATE: u8 = 10;
    const TIME: u8 = 11;
    match code {
        246 => decimal::write((data.byte()?, data.byte()?), &mut data, out)?,
        7 | DATE | TIME | 12 => {
            let (day, clock) = unpack(data.signed(8)?, code == TIME);
            out.push('"');
            if code != TIME {
                day.write(out);
                out.extend((code != DATE).then_some(' '));
            }
            if code != DATE {
                clock.write_whole_seconds(out);
                out.push('.');
                write_padded(clock.micros, 6, out);
            }
            out.push('"');
        }
        253 if style == JsonStyle::Mysql8 => Value::write_text(str::from_utf8(data.0)?, out),
        _ => {
            let lines = data.0.chunks(BASE64_LINE_BYTES).map(|line| BASE64_STANDARD.encode(line));
            let text = format!("base64:type{code}:{}", lines.collect::<Vec<_>>().join("\n"));
            Value::write_text(&text, out);
        }
    }
    Ok(())
}

/// The shortest digits, with an exponent only where 15 zeros or more would be needed.
fn write_double(number: f64, style: JsonStyle, out: &mut String) -> Result<()> {
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e').context("its JSON has no finite number")?;
    let exponent: i32 = exponent.parse()?;
    let decimals = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    if (-15..15).contains(&exponent) || (0..decimals as i32).contains(&exponent) {
        let plain = number.to_string();
        let needs_fraction = style == JsonStyle::Mysql8 && !plain.contains('.');
        out.extend([&*plain, if needs_fraction { ".0" } else { "" }]);
    } else {
        out.push_str(&scientific);
    }
    Ok(())
}

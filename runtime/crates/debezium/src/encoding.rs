//! Maps the types of a Kafka Connect schema to columns, and decodes Debezium's encoding of each.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bigdecimal::num_bigint::BigInt;
use jiff::SignedDuration;
use plugin_sdk::{Bytes, Column, Decimal, Kind, Moment, Row, Type, Value, Zone};
use serde::Deserialize;
use serde_json::value::RawValue;

/// More than a `Decimal` can hold.
const MAX_DECIMAL_BYTES: usize = 512;

#[derive(Deserialize)]
pub struct ConnectSchema {
    #[serde(rename = "type")]
    connect_type: String,
    name: Option<String>,
    field: Option<String>,
    optional: Option<bool>,
    #[serde(default)]
    parameters: BTreeMap<String, String>,
    #[serde(default)]
    fields: Vec<ConnectSchema>,
    items: Option<Box<ConnectSchema>>,
}

pub enum Encoding {
    /// Needs no conversion.
    Plain,
    /// The unscaled number's bytes. If the scale is None, each value carries its own.
    Decimal(Option<i32>),
    Days,
    /// A count of units; the number is their fractional digits of a second, such as 3 for
    /// milliseconds.
    Time(u32),
    Datetime(u32),
    Duration(u32),
    /// ISO 8601, with a `Z` that means nothing.
    Zoneless(Type),
    Instant,
    /// A little-endian bit string.
    Bits,
    Array(Box<Encoding>),
}

impl ConnectSchema {
    /// The columns of the rows, if this is an envelope's schema.
    pub fn columns(&self) -> Result<Vec<(Column, Encoding)>> {
        let is_image = |schema: &&Self| matches!(schema.field.as_deref(), Some("before" | "after"));
        self.fields.iter().find(is_image).context("it has no `after`")?.fields()
    }

    pub fn fields(&self) -> Result<Vec<(Column, Encoding)>> {
        self.fields.iter().map(Self::column).collect()
    }

    fn column(&self) -> Result<(Column, Encoding)> {
        let name = self.name.as_deref().unwrap_or_default();
        let families = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        let name = families.iter().find_map(|family| name.strip_prefix(family));
        let name = name.unwrap_or_default();
        let number = |key: &str| self.parameters.get(key)?.parse::<i32>().ok();
        let digits = match name {
            _ if name.starts_with("Nano") => 9,
            _ if name.starts_with("Micro") => 6,
            _ => 3,
        };
        let mut column = Column::new(self.field.as_deref().unwrap_or_default(), Type::Text);
        let encoding;
        (column.kind, column.precision, encoding) = match (name, &*self.connect_type) {
            ("Decimal", _) => {
                let scale = number("scale").context("a Decimal has no scale")?;
                let precision = number("connect.decimal.precision");
                let precision = precision.filter(|precision| (0..=*precision).contains(&scale));
                column.scale = precision.map(|_| scale.unsigned_abs());
                (Type::Decimal, precision.map(i32::unsigned_abs), Encoding::Decimal(Some(scale)))
            }
            ("VariableScaleDecimal", _) => (Type::Decimal, None, Encoding::Decimal(None)),
            ("Date", _) => (Type::Date, None, Encoding::Days),
            ("Time" | "MicroTime" | "NanoTime", _) => {
                (Type::Time, Some(digits), Encoding::Time(digits))
            }
            ("Timestamp" | "MicroTimestamp" | "NanoTimestamp", _) => {
                (Type::Datetime, Some(digits), Encoding::Datetime(digits))
            }
            ("MicroDuration" | "NanoDuration", _) => {
                (Type::Interval, None, Encoding::Duration(digits))
            }
            ("IsoDate", _) => (Type::Date, None, Encoding::Zoneless(Type::Date)),
            ("IsoTime", _) => (Type::Time, Some(6), Encoding::Zoneless(Type::Time)),
            ("IsoTimestamp", _) => (Type::Datetime, Some(6), Encoding::Zoneless(Type::Datetime)),
            ("ZonedTimestamp", _) => (Type::Timestamp, Some(6), Encoding::Instant),
            ("Interval", _) => (Type::Interval, None, Encoding::Plain),
            ("Json", _) => (Type::Json, None, Encoding::Plain),
            ("Bits", _) if number("length").is_some_and(|bits| bits <= 64) => {
                (Type::Integer, Some(20), Encoding::Bits)
            }
            (_, "int8" | "int16" | "int32") => (Type::Integer, Some(10), Encoding::Plain),
            (_, "int64") => (Type::Integer, None, Encoding::Plain),
            (_, "float" | "float32") => (Type::Float, None, Encoding::Plain),
            (_, "double" | "float64") => (Type::Double, None, Encoding::Plain),
            (_, "boolean") => (Type::Boolean, None, Encoding::Plain),
            (_, "bytes") => (Type::Bytes, None, Encoding::Plain),
            (_, "string") => (Type::Text, None, Encoding::Plain),
            (_, "array" | "map" | "struct") => {
                let items = self.items.as_ref().map(|items| items.column()).transpose()?;
                let encoding = items.map(|(_, items)| Encoding::Array(items.into()));
                (Type::Json, None, encoding.unwrap_or(Encoding::Plain))
            }
            (_, other) => anyhow::bail!("{other:?} is not a Kafka Connect type"),
        };
        column.nullable = self.optional != Some(false);
        Ok((column, encoding))
    }
}

impl Encoding {
    /// Converts a value to the form that events have. None if it already has that form.
    pub fn decode(&self, value: &Value) -> Result<Option<Value<'static>>> {
        Ok(Some(match self {
            _ if value.is_null() => return Ok(None),
            Self::Plain => return Ok(None),
            // With `decimal.format = NUMERIC`, a decimal is a JSON number.
            Self::Decimal(_) if value.kind() == Kind::Number => value.get::<Decimal>()?.into(),
            Self::Decimal(Some(scale)) => decimal(value.get()?, *scale)?,
            Self::Decimal(None) => {
                let parts = Row::parse(value.json())?;
                decimal(parts.get("value")?, parts.get("scale")?)?
            }
            Self::Days => {
                let days = i64::from(value.get::<i32>()?);
                wall_clock(days * 86_400_000)?.to_value(Type::Date)?
            }
            Self::Time(digits) => time(duration(value, *digits)?),
            Self::Datetime(digits) => {
                let (count, unit) = (value.get::<i64>()?, 10_i64.pow(*digits));
                let millis = count.div_euclid(unit).saturating_mul(1000);
                let nanosecond = i32::try_from(count.rem_euclid(unit))? * 10_i32.pow(9 - digits);
                Moment { nanosecond, ..wall_clock(millis)? }.into()
            }
            Self::Duration(digits) => duration(value, *digits)?.to_string().into(),
            Self::Zoneless(Type::Time) => {
                time(value.get::<String>()?.trim_end_matches('Z').parse()?)
            }
            Self::Zoneless(kind) => {
                value.get::<String>()?.trim_end_matches('Z').parse::<Moment>()?.to_value(*kind)?
            }
            Self::Instant => value.get::<Moment>()?.to_value(Type::Timestamp)?,
            Self::Bits => {
                let Bytes(bytes) = value.get()?;
                ensure!(bytes.len() <= 8, "it has more bits than its schema says");
                bytes.iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte)).into()
            }
            Self::Array(items) => {
                let decode = |item: &RawValue| -> Result<String> {
                    let decoded = items.decode(&Value::parse(item.get())?)?;
                    Ok(decoded.as_ref().map_or(item.get(), Value::json).into())
                };
                let all = serde_json::from_str::<Vec<&RawValue>>(value.json())?.into_iter();
                let all = all.map(decode).collect::<Result<Vec<_>>>()?;
                Value::parse(&format!("[{}]", all.join(",")))?.into_owned()
            }
        }))
    }
}

fn wall_clock(millis: i64) -> Result<Moment> {
    Ok(Moment { zone: Zone::None, ..Moment::from_unix_millis(millis)? })
}

fn decimal(Bytes(unscaled): Bytes, scale: i32) -> Result<Value<'static>> {
    ensure!((1..=MAX_DECIMAL_BYTES).contains(&unscaled.len()), "it is not a decimal's bytes");
    let text = format!("{}e{}", BigInt::from_signed_bytes_be(&unscaled), -i64::from(scale));
    Ok(text.parse::<Decimal>()?.into())
}

fn duration(count: &Value, digits: u32) -> Result<SignedDuration> {
    let (count, unit) = (count.get::<i64>()?, 10_i64.pow(digits));
    Ok(SignedDuration::new(count / unit, i32::try_from(count % unit)? * 10_i32.pow(9 - digits)))
}

fn time(time: SignedDuration) -> Value<'static> {
    let (sign, seconds) = (if time.is_negative() { "-" } else { "" }, time.as_secs().abs());
    let fraction = format!(".{:09}", time.subsec_nanos().abs());
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    format!("{sign}{hours:02}:{minutes:02}:{seconds:02}{fraction}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(name: &str, json: &str) -> Result<String> {
        let schema = format!(
            r#"{{"type":"bytes","name":"io.debezium.{name}","parameters":{{"scale":"2","length":"12"}}}}"#
        );
        let (_, encoding) = serde_json::from_str::<ConnectSchema>(&schema)?.column()?;
        Ok(encoding.decode(&Value::parse(json)?)?.unwrap().text().into())
    }

    #[test]
    fn each_encoding_gives_the_form_that_events_have() {
        for (name, json, expected) in [
            ("data.Decimal", r#""C5s=""#, "29.71"),
            ("data.Decimal", r#""zg==""#, "-0.5"),
            ("data.Decimal", "29.70", "29.7"),
            ("data.VariableScaleDecimal", r#"{"scale":-2,"value":"Bw=="}"#, "700"),
            ("data.Bits", r#""AQg=""#, "2049"),
            ("time.Date", "-1", "1969-12-31"),
            ("time.Timestamp", "-1", "1969-12-31T23:59:59.999"),
            ("time.MicroTimestamp", "1529507596945104", "2018-06-20T15:13:16.945104"),
            ("time.NanoTimestamp", "1000000001", "1970-01-01T00:00:01.000000001"),
            ("time.MicroTime", "-2520000500000", "-700:00:00.5"),
            ("time.Time", "36000000", "10:00:00"),
            ("time.MicroDuration", "-3600500000", "-PT1H0.5S"),
            ("time.IsoDate", r#""2020-07-30Z""#, "2020-07-30"),
            ("time.IsoTime", r#""10:15:30.10Z""#, "10:15:30.1"),
            ("time.IsoTimestamp", r#""2020-07-30T10:15:00Z""#, "2020-07-30T10:15:00"),
            ("time.ZonedTimestamp", r#""2020-07-30T10:15:00.500Z""#, "2020-07-30T10:15:00.5Z"),
        ] {
            assert_eq!(decode(name, json).unwrap(), expected, "{name}");
        }
    }

    #[test]
    fn what_no_calendar_or_number_holds_is_refused() {
        for (name, json) in [
            ("time.Date", "2147483647"),
            ("time.MicroTimestamp", "9223372036825200000"),
            ("time.Timestamp", "-9223372036854775808"),
            ("time.ZonedTimestamp", r#""infinity""#),
            ("data.VariableScaleDecimal", r#"{"scale":-2147483648,"value":"Bw=="}"#),
            ("data.Decimal", r#""""#),
        ] {
            assert!(decode(name, json).is_err(), "{name} {json}");
        }
    }
}

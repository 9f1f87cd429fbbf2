//! An event's value as a parameter for one target column. The server would round or merge many
//! values without a word, even in strict mode, so those are refused here.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::options::Options;
use jiff::civil::DateTime;
use jiff::{SignedDuration, Unit};
use mysql_async::Value as Parameter;
use plugin_sdk::{Bytes, Column, Decimal, Kind, Moment, Type, Value, Zone};

use crate::json::Corrections;

/// A target column's type, as far as binding goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Integer,
    Decimal {
        digits: usize,
        scale: usize,
    },
    Float {
        scale: Option<usize>,
    },
    Double {
        scale: Option<usize>,
    },
    Date,
    Datetime {
        fraction: usize,
    },
    Timestamp {
        fraction: usize,
    },
    Time {
        fraction: usize,
    },
    /// It drops trailing blanks.
    Char,
    Text,
    /// It fills up with zero bytes.
    Binary {
        length: usize,
    },
    Blob,
    Json,
}

pub struct Binding {
    pub source: Column,
    pub quoted: String,
    pub declared: String,
    pub storage: Storage,
    pub is_key: bool,
    pub nullable: bool,
    /// Whether its collation takes `a` and `a ` for equal.
    pub ignores_blanks: bool,
    pub may_round: bool,
    pub json_has_decimals: bool,
    pub options: Options,
}

#[derive(Clone, PartialEq)]
pub struct Bound {
    pub parameter: Parameter,
    /// For JSON, the arguments of a JSON_REPLACE that must go round the parameter.
    pub corrections: String,
}

impl From<Parameter> for Bound {
    fn from(parameter: Parameter) -> Self {
        Self { parameter, corrections: String::new() }
    }
}

impl Storage {
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Binary { .. } | Self::Blob)
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Char | Self::Text)
    }

    pub fn parse(declared: &str) -> Self {
        let mut words = declared.split(['(', ',', ')', ' ']);
        let name = words.next().unwrap_or_default();
        let mut size = || words.next().and_then(|word| word.parse::<usize>().ok());
        let (first, second) = (size().unwrap_or(0), size());
        match name {
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "year" | "bit" => {
                Self::Integer
            }
            "decimal" => Self::Decimal { digits: first, scale: second.unwrap_or(0) },
            "float" => Self::Float { scale: second },
            "double" => Self::Double { scale: second },
            "date" => Self::Date,
            "datetime" => Self::Datetime { fraction: first },
            "timestamp" => Self::Timestamp { fraction: first },
            "time" => Self::Time { fraction: first },
            "char" => Self::Char,
            "binary" => Self::Binary { length: first },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Self::Blob,
            "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
            | "multipolygon" | "geomcollection" | "geometrycollection" | "vector" => Self::Blob,
            "json" => Self::Json,
            _ => Self::Text,
        }
    }
}

impl Binding {
    /// A parameter to compare the column with. Mixed types would be compared as doubles.
    pub fn placeholder(&self) -> String {
        match self.storage {
            Storage::Integer if self.may_round => "CAST(? AS DECIMAL(65,0))".into(),
            Storage::Decimal { scale, .. } => format!("CAST(? AS DECIMAL(65,{scale}))"),
            Storage::Datetime { fraction } | Storage::Timestamp { fraction } => {
                format!("CAST(? AS DATETIME({fraction}))")
            }
            Storage::Time { fraction } => format!("CAST(? AS TIME({fraction}))"),
            Storage::Binary { length } => format!("CAST(? AS BINARY({length}))"),
            Storage::Json => "CAST(? AS JSON)".into(),
            _ => "?".into(),
        }
    }

    /// The condition that the column has a parameter's very value, or that both are NULL.
    pub fn identical(&self) -> String {
        match self.storage {
            Storage::Char | Storage::Text => {
                format!("CAST(CONVERT({} USING utf8mb4) AS BINARY) <=> ?", self.quoted)
            }
            _ => format!("{} <=> {}", self.quoted, self.placeholder()),
        }
    }

    pub fn bind(&self, value: &Value) -> Result<Bound> {
        if value.is_null() {
            // An AUTO_INCREMENT or TIMESTAMP column would make up a value.
            ensure!(
                self.nullable,
                "{} is NULL, and its column is NOT NULL; alter the column, and run again",
                self.source.name
            );
            return Ok(Parameter::NULL.into());
        }
        self.convert(value).with_context(|| {
            format!("{} is {value}, and its column is {}", self.source.name, self.declared)
        })
    }

    /// Refuses a column that can hold no value of the source's type.
    pub fn check_type(&self) -> Result<()> {
        ensure!(
            self.source.kind != Type::Bytes || self.storage.is_binary(),
            "the source has bytes in {}, which only a binary column holds. Give {} a type such as \
             LONGBLOB with ALTER TABLE; if the table has rows, then {RESYNC}",
            self.source.name,
            self.quoted
        );
        Ok(())
    }

    fn convert(&self, value: &Value) -> Result<Bound> {
        self.check_type()?;
        Ok(Bound::from(match self.storage {
            Storage::Integer => {
                let digits = self.number(value, Some(0))?;
                let is_short_year =
                    matches!(digits.parse(), Ok(1..100_u8)) && self.declared.starts_with("year");
                ensure!(
                    !is_short_year,
                    "it would be taken for a year of two digits. {}",
                    self.widen()
                );
                let whole = digits
                    .parse()
                    .map(Parameter::Int)
                    .or_else(|_| digits.parse().map(Parameter::UInt));
                whole.unwrap_or_else(|_| digits.as_ref().into())
            }
            Storage::Decimal { digits, scale } => {
                let number = self.number(value, Some(scale))?;
                // In a comparison the server would clip it to the greatest value.
                let whole =
                    number.split('.').next().unwrap_or_default().trim_start_matches(['-', '0']);
                ensure!(whole.len() + scale <= digits, "it is too large. {}", self.widen());
                number.as_ref().into()
            }
            Storage::Float { scale } => Parameter::Float(self.float(value, scale)?),
            Storage::Double { scale } => Parameter::Double(self.float(value, scale)?),
            Storage::Date => {
                let moment = self.moment(value.get()?)?;
                self.check_kept(
                    moment.split_once(' ').is_some_and(|(_, time)| time == "00:00:00"),
                )?;
                moment.split(' ').next().into()
            }
            Storage::Datetime { fraction } => self.time(self.moment(value.get()?)?, fraction)?,
            Storage::Timestamp { fraction } => {
                self.time(self.moment(self.options.instant(value.get()?)?)?, fraction)?
            }
            Storage::Time { fraction } => {
                let text = value.text();
                // The server would take 12 for twelve seconds, and drop the day of a date.
                let is_time = text.matches(':').count() == 2
                    && text
                        .trim_start_matches('-')
                        .bytes()
                        .all(|byte| byte.is_ascii_digit() || b":.".contains(&byte));
                ensure!(is_time, "it is no time such as 15:22:00. {}", self.make_text());
                self.time(text.into(), fraction)?
            }
            Storage::Char | Storage::Text => self.text(value)?,
            Storage::Binary { .. } | Storage::Blob => {
                let bytes = match self.source.kind {
                    Type::Bytes => value.get::<Bytes>()?.0,
                    _ => value.canonical().as_bytes().into(),
                };
                let is_padded =
                    matches!(self.storage, Storage::Binary { length } if bytes.len() < length);
                self.check_allowed(!is_padded, "it would be filled up with zero bytes")?;
                bytes.into()
            }
            Storage::Json => {
                let document = value.text();
                let Corrections { arguments, rounds, needs_decimal } = Corrections::of(&document);
                self.check_kept(!rounds && (self.json_has_decimals || !needs_decimal))?;
                return Ok(Bound { parameter: document.as_ref().into(), corrections: arguments });
            }
        }))
    }

    /// Plain digits.
    fn number<'v>(&self, value: &'v Value, scale: Option<usize>) -> Result<Cow<'v, str>> {
        let digits = match value.kind() {
            Kind::Boolean => Cow::Borrowed(if value.get()? { "1" } else { "0" }),
            Kind::Number if !value.json().contains(['e', 'E']) => Cow::Borrowed(value.json()),
            _ => match value.text().parse::<Decimal>() {
                Ok(number) => Cow::Owned(number.to_string()),
                Err(_) => bail!("MySQL has no such number. {}", self.make_text()),
            },
        };
        if value.kind() == Kind::String {
            let text = value.text();
            ensure!(
                !self.is_key || digits == text,
                "as a number it would be the same key as {digits}. {}",
                self.make_text()
            );
            if self.source.kind == Type::Text && trim_fraction(&text) != trim_fraction(&digits) {
                self.check_allowed(false, &format!("it would be stored as {digits}"))?;
            }
        }
        self.check_kept(scale.is_none_or(|scale| fraction_digits(&digits) <= scale))?;
        Ok(digits)
    }

    fn float<F>(&self, value: &Value, scale: Option<usize>) -> Result<F>
    where
        F: std::str::FromStr + Copy + Into<f64> + Into<Value<'static>>,
    {
        let digits = self.number(value, scale)?;
        let float = digits.parse::<F>().ok().filter(|float| Into::<f64>::into(*float).is_finite());
        let float = float.with_context(|| format!("it is too large. {}", self.widen()))?;
        let fits = self.source.kind == Type::Float
            || (self.source.kind == Type::Double && size_of::<F>() == 8);
        self.check_kept(
            fits || Into::<Value>::into(float).canonical() == Value::parse(&digits)?.canonical(),
        )?;
        Ok(float)
    }

    /// In UTC, if it has a zone.
    fn moment(&self, moment: Moment) -> Result<String> {
        let moment = Moment { zone: Zone::None, ..moment.in_zone(Zone::Utc)? };
        ensure!(moment.year >= 0, "MySQL has no years before 0. {}", self.make_text());
        Ok(moment.to_string().replace('T', " "))
    }

    fn time(&self, text: String, fraction: usize) -> Result<Parameter> {
        let fits = fraction_digits(&text) <= fraction;
        self.check_kept(fits)?;
        // MySQL would round it, and MariaDB cut it.
        Ok((!fits).then(|| rounded(&text, fraction)).flatten().unwrap_or(text).into())
    }

    fn text(&self, value: &Value) -> Result<Parameter> {
        let text = if self.is_key { value.canonical() } else { value.text() };
        let is_char = matches!(self.storage, Storage::Char);
        let ends_in_blank = !self.source.padded && text.ends_with(' ');
        ensure!(
            !(self.is_key && (is_char || self.ignores_blanks) && ends_in_blank),
            "the column cannot tell it from the same key with no trailing blank. Make it a VARCHAR \
             with the collation utf8mb4_0900_bin (in MariaDB, utf8mb4_nopad_bin), or in MySQL 5.7 a \
             VARBINARY"
        );
        self.check_allowed(!(is_char && ends_in_blank), "it would lose its trailing blanks")?;
        ensure!(
            !self.would_become_another(&text),
            "it would be stored as another value. {}",
            self.widen()
        );
        Ok(if is_char { text.trim_end_matches(' ') } else { &text }.into())
    }

    /// Even in strict mode, a VARCHAR drops the blanks that do not fit, and an ENUM or a SET takes a
    /// number for a label's place, and a label in any letter case. A SET puts its labels in its own order.
    fn would_become_another(&self, text: &str) -> bool {
        let Some((kind, list)) = self.declared.split_once('(') else { return false };
        let quoted = |label: &str| format!("'{}'", label.replace('\\', "\\\\").replace('\'', "''"));
        let is_like_a_label = |label: &str| {
            let is_alike = list.to_lowercase().contains(&quoted(label.trim_end()).to_lowercase());
            !list.contains(&quoted(label)) && (is_alike || label.parse::<u64>().is_ok())
        };
        match kind {
            "varchar" if text.ends_with(' ') && !self.source.padded => list
                .split(')')
                .next()
                .and_then(|own| own.parse().ok())
                .is_some_and(|most: usize| text.chars().count() > most),
            "enum" => is_like_a_label(text),
            "set" => {
                let places = text.split(',').filter_map(|label| list.find(&quoted(label)));
                text.split(',').any(is_like_a_label) || !places.is_sorted_by(|a, b| a < b)
            }
            _ => false,
        }
    }

    fn check_kept(&self, kept: bool) -> Result<()> {
        self.check_allowed(kept, "it would be rounded")
    }

    fn check_allowed(&self, kept: bool, change: &str) -> Result<()> {
        let or_allow = if self.is_key { "" } else { ", or set allow_rounding = true on the sink" };
        ensure!(kept || self.may_round, "{change}. {}{or_allow}", self.widen());
        Ok(())
    }

    fn widen(&self) -> String {
        format!("Give {} a wider type, or a text type, with ALTER TABLE", self.quoted)
    }

    fn make_text(&self) -> String {
        format!(
            "Give {} a text type with ALTER TABLE, or change the value in a plugin",
            self.quoted
        )
    }
}

/// Less the zeros at the end of a fraction.
pub fn trim_fraction(text: &str) -> &str {
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }
}

fn fraction_digits(text: &str) -> usize {
    text.split_once('.').map_or(0, |(_, fraction)| fraction.trim_end_matches('0').len())
}

/// A day with a time, or a duration. None for a day that is in no calendar.
fn rounded(text: &str, digits: usize) -> Option<String> {
    let (unit, step) = match digits {
        0 => (Unit::Second, 1),
        _ => (Unit::Nanosecond, 10_i64.pow(9 - digits.min(9) as u32)),
    };
    let duration = |own: SignedDuration| own.round((unit, step)).ok();
    if let Ok(moment) = text.parse::<DateTime>() {
        let fraction = SignedDuration::from_nanos(moment.subsec_nanosecond().into());
        let moment = moment.checked_add(duration(fraction)? - fraction).ok()?;
        return Some(moment.to_string().replace('T', " "));
    }
    let time = duration(text.parse().ok()?)?;
    let (sign, seconds) = (if time.is_negative() { "-" } else { "" }, time.as_secs().abs());
    let (minutes, micros) = (seconds / 60, time.subsec_micros().abs());
    Some(format!("{sign}{:02}:{:02}:{:02}.{micros:06}", minutes / 60, minutes % 60, seconds % 60))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_that_no_double_holds_needs_a_decimal_in_json() {
        let needs_decimal = |json| Corrections::of(json).needs_decimal;
        assert!(needs_decimal(r#"{"n": 0.12345678901234567890123}"#));
        assert!(!needs_decimal(r#"{"n": 0.30000000000000004, "m": 18446744073709551615}"#));
    }

    #[test]
    fn a_time_is_rounded_with_its_carry() {
        assert_eq!(rounded("2031-12-31 23:59:59.995", 2).unwrap(), "2032-01-01 00:00:00");
        assert_eq!(
            rounded("2031-12-31 00:00:00.1234565", 6).unwrap(),
            "2031-12-31 00:00:00.123457"
        );
        assert_eq!(rounded("-699:59:59.5", 0).unwrap(), "-700:00:00.000000");
    }
}

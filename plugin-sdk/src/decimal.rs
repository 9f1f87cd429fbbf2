//! Provides exact decimal numbers and their arithmetic.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::{Add, Mul, Neg, Sub};
use std::str::FromStr;

use anyhow::{Error, Result, anyhow, ensure};
use bigdecimal::{BigDecimal, RoundingMode, Zero};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

use crate::short_decimal::ShortDecimal;
use crate::{FromValue, Kind, Value};

/// Past any database's range, and small enough that no number takes long to write out.
const MAX_DIGITS: usize = 1000;
/// As many as Oracle keeps.
const QUOTIENT_DIGITS: NonZeroU64 = NonZeroU64::MIN.saturating_add(37);

/// A number with its exact digits, for money and for keys too long for an integer.
///
/// ```
/// # use plugin_sdk::{Decimal, Row};
/// let mut row = Row::parse(r#"{"PRICE":0.1,"QTY":3}"#)?;
/// row.set("TOTAL", row.get::<Decimal>("PRICE")? * row.get::<Decimal>("QTY")?);
/// assert_eq!(row.to_json(), r#"{"PRICE":0.1,"QTY":3,"TOTAL":0.3}"#);
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Decimal(BigDecimal);

impl Decimal {
    /// `units` divided by ten to the power of `scale`, as for an amount in cents.
    pub fn of_units(units: i128, scale: u32) -> Self {
        Self(BigDecimal::new(units.into(), scale.into()))
    }

    /// The quotient to 38 significant digits, or `None` for a division by zero.
    pub fn checked_div(&self, divisor: &Self) -> Option<Self> {
        let short = ShortDecimal::of(&self.0).zip(ShortDecimal::of(&divisor.0));
        if let Some(quotient) = short.and_then(|(dividend, divisor)| dividend.divide(divisor)) {
            return Some(Self(quotient.into()));
        }
        let quotient = (!divisor.0.is_zero()).then(|| &self.0 / &divisor.0)?;
        Some(Self(quotient.with_precision_round(QUOTIENT_DIGITS, RoundingMode::HalfUp)))
    }

    /// The remainder, with this number's sign, or `None` for a division by zero.
    pub fn checked_rem(&self, divisor: &Self) -> Option<Self> {
        (!divisor.0.is_zero()).then(|| Self(&self.0 % &divisor.0))
    }

    /// Rounded to `places` after the point, halves away from zero.
    pub fn round(&self, places: i16) -> Self {
        match ShortDecimal::of(&self.0).and_then(|short| short.round(places.into())) {
            Some(rounded) => Self(rounded.into()),
            None => Self(self.0.with_scale_round(places.into(), RoundingMode::HalfUp)),
        }
    }

    /// The greatest whole number that is not above this one.
    pub fn floor(&self) -> Self {
        Self(self.0.with_scale_round(0, RoundingMode::Floor))
    }

    /// The number without its sign.
    pub fn abs(&self) -> Self {
        Self(self.0.abs())
    }
}

impl FromStr for Decimal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(short) = ShortDecimal::parse(text) {
            return Ok(Self(short.into()));
        }
        ensure!(text.len() <= MAX_DIGITS, "a number has more than {MAX_DIGITS} digits");
        // The parser would pass over underscores.
        let number = text.parse::<BigDecimal>().ok().filter(|_| !text.contains('_'));
        let number = number.ok_or_else(|| anyhow!("{text:?} is not a number"))?;
        let exponent = number.fractional_digit_count().unsigned_abs();
        ensure!(exponent <= MAX_DIGITS as u64, "{text} has more than {MAX_DIGITS} digits");
        Ok(Self(number))
    }
}

/// Plain digits, with no exponent and no trailing zeros.
impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ShortDecimal::of(&self.0).filter(ShortDecimal::is_short_in_writing) {
            Some(short) => short.write(f),
            None => self.0.normalized().write_plain_string(f),
        }
    }
}

impl From<i64> for Decimal {
    fn from(number: i64) -> Self {
        Self(number.into())
    }
}

impl FromValue for Decimal {
    fn from_value(value: &Value) -> Result<Self> {
        match value.kind() {
            Kind::Number => value.json().parse(),
            _ => Err(value.type_error("a number")),
        }
    }
}

impl From<Decimal> for Value<'_> {
    fn from(number: Decimal) -> Self {
        Self::from_valid_json(number.to_string())
    }
}

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(self.to_string()).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer)?.get().parse().map_err(de::Error::custom)
    }
}

impl Neg for Decimal {
    type Output = Self;

    fn neg(self) -> Self {
        Self(-self.0)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Decimal {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul);

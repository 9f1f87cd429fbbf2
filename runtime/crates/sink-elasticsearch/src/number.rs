//! Which numbers a numeric field indexes as they are.

use plugin_sdk::{Column, Type};
use serde_json::Value as Json;

use crate::mapping;
use crate::mapping::{DOUBLE_DIGITS, PADDED_DIGITS};

/// Up to here, each whole number has a double of its own.
const MOST_WHOLE_DOUBLE: f64 = 9_007_199_254_740_991.0;

#[derive(Clone, Copy, PartialEq)]
pub enum NumberType {
    /// With its least and greatest value.
    Integer(i128, i128),
    /// [`mapping::padded_digits`].
    Digits,
    Half,
    Float,
    Double,
    /// With its `scaling_factor`.
    Scaled(f64),
}

#[derive(PartialEq)]
pub enum Fit {
    Exact,
    /// Searches would see another number.
    Changed,
    /// The server would take it for malformed.
    OutOfRange,
}

impl NumberType {
    pub fn of(field: &Json) -> Option<Self> {
        let signed = |bits: u32| Self::Integer(-(1 << (bits - 1)), (1 << (bits - 1)) - 1);
        Some(match mapping::type_of(field) {
            "byte" => signed(8),
            "short" => signed(16),
            "integer" => signed(32),
            "long" => signed(64),
            "unsigned_long" => Self::Integer(0, u64::MAX.into()),
            "half_float" => Self::Half,
            "float" => Self::Float,
            "double" => Self::Double,
            "scaled_float" => Self::Scaled(field["scaling_factor"].as_f64()?),
            _ if *field == mapping::padded_digits() => Self::Digits,
            _ => return None,
        })
    }

    pub fn is_whole(self) -> bool {
        matches!(self, Self::Integer(..) | Self::Digits)
    }

    /// `digits` is a number in its canonical form.
    pub fn fit(self, digits: &str) -> Fit {
        let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let number = || digits.parse::<f64>().unwrap_or(f64::NAN);
        let within = |is_within| if is_within { Fit::Exact } else { Fit::OutOfRange };
        let indexed = match self {
            Self::Integer(..) | Self::Digits if places > 0 => return Fit::Changed,
            Self::Integer(least, most) => {
                return within(digits.parse().is_ok_and(|whole| (least..=most).contains(&whole)));
            }
            Self::Digits => {
                return within(!digits.starts_with('-') && digits.len() <= PADDED_DIGITS);
            }
            // No type is finer for fractions.
            Self::Double if places > 0 || number().abs() <= MOST_WHOLE_DOUBLE => return Fit::Exact,
            Self::Double => return Fit::Changed,
            Self::Float => f64::from(number() as f32),
            Self::Half if number().abs() > 65504.0 => f64::INFINITY,
            Self::Half => {
                let step = (number().abs().log2().floor().max(-14.0) - 10.0).exp2();
                (number() / step).round() * step
            }
            Self::Scaled(factor) => (number() * factor).round() / factor,
        };
        match format!("{indexed:.places$}") == digits {
            true => Fit::Exact,
            false if indexed.is_finite() => Fit::Changed,
            false => Fit::OutOfRange,
        }
    }

    /// Whether the column is declared with fraction digits that this type would cut.
    pub fn cuts_fractions(self, column: &Column) -> bool {
        let scale = column.scale.unwrap_or(0);
        match (self, column.kind) {
            (Self::Double, _) | (Self::Float, Type::Float) => false,
            (_, Type::Float | Type::Double) => true,
            _ if scale == 0 => false,
            (Self::Integer(..) | Self::Digits, _) => true,
            (Self::Scaled(factor), _) => factor % 10_f64.powf(scale.into()) != 0.0,
            (Self::Half | Self::Float, _) => !self.has_range_for(column),
        }
    }

    /// Whether it has as many digits as the column.
    pub fn has_range_for(self, column: &Column) -> bool {
        let digits = match self {
            Self::Integer(least, most) if least < 0 && most == i64::MAX.into() => u32::MAX,
            Self::Integer(_, most) => most.ilog10(),
            Self::Digits => u32::MAX,
            Self::Half => 3,
            Self::Float => 7,
            Self::Double | Self::Scaled(_) if mapping::is_whole(column) => DOUBLE_DIGITS,
            Self::Double | Self::Scaled(_) => u32::MAX,
        };
        matches!(column.kind, Type::Float | Type::Double | Type::Boolean)
            || column.precision.unwrap_or(u32::MAX) <= digits
    }

    /// For an [unbounded](mapping::is_unbounded) column, the mapping that comes after this one and
    /// takes `digits`. They go one way, so a field is widened three times at most.
    pub fn wider(self, digits: &str) -> Json {
        let skipped = match self {
            Self::Double => 0,
            Self::Integer(..) => 1,
            _ => 2,
        };
        let takes =
            |field: &Json| Self::of(field).is_some_and(|kind| kind.fit(digits) == Fit::Exact);
        let mut exact =
            [mapping::plain("long"), mapping::padded_digits()].into_iter().skip(skipped);
        exact.find(takes).unwrap_or_else(mapping::double_with_keyword)
    }
}

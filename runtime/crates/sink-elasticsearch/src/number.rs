//! Decides which numbers a numeric field can index exactly.

use plugin_sdk::{Column, Type};
use serde_json::Value as Json;

use crate::mapping;
use crate::mapping::{DOUBLE_DIGITS, PADDED_DIGITS};

/// Up to this value, distinct integers map to distinct doubles.
const MAX_SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;

#[derive(Clone, Copy, PartialEq)]
pub enum NumberType {
    /// An integer type, with its minimum and maximum.
    Integer(i128, i128),
    /// A keyword of [padded digits](mapping::padded_digits).
    PaddedDigits,
    Half,
    Float,
    Double,
    /// A `scaled_float`, with its `scaling_factor`.
    Scaled(f64),
}

#[derive(PartialEq)]
pub enum NumberFit {
    Exact,
    /// Searches would see a rounded number.
    Changed,
    /// The server would treat the number as malformed.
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
            _ if *field == mapping::padded_digits() => Self::PaddedDigits,
            _ => return None,
        })
    }

    pub fn is_whole(self) -> bool {
        matches!(self, Self::Integer(..) | Self::PaddedDigits)
    }

    /// `digits` is a number in its canonical form.
    pub fn fit(self, digits: &str) -> NumberFit {
        let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let number = || digits.parse::<f64>().unwrap_or(f64::NAN);
        let within = |is_within| if is_within { NumberFit::Exact } else { NumberFit::OutOfRange };
        let indexed = match self {
            Self::Integer(..) | Self::PaddedDigits if places > 0 => return NumberFit::Changed,
            Self::Integer(min, max) => {
                return within(digits.parse().is_ok_and(|whole| (min..=max).contains(&whole)));
            }
            Self::PaddedDigits => {
                return within(!digits.starts_with('-') && digits.len() <= PADDED_DIGITS);
            }
            // No type is finer for fractions.
            Self::Double if places > 0 || number().abs() <= MAX_SAFE_INTEGER => {
                return NumberFit::Exact;
            }
            Self::Double => return NumberFit::Changed,
            Self::Float => f64::from(number() as f32),
            Self::Half if number().abs() > 65504.0 => f64::INFINITY,
            Self::Half => {
                let step = (number().abs().log2().floor().max(-14.0) - 10.0).exp2();
                (number() / step).round() * step
            }
            Self::Scaled(factor) => (number() * factor).round() / factor,
        };
        match format!("{indexed:.places$}") == digits {
            true => NumberFit::Exact,
            false if indexed.is_finite() => NumberFit::Changed,
            false => NumberFit::OutOfRange,
        }
    }

    /// Whether the column is declared with fraction digits that this type would cut.
    pub fn truncates_fractions(self, column: &Column) -> bool {
        let scale = column.scale.unwrap_or(0);
        match (self, column.kind) {
            (Self::Double, _) | (Self::Float, Type::Float) => false,
            (_, Type::Float | Type::Double) => true,
            _ if scale == 0 => false,
            (Self::Integer(..) | Self::PaddedDigits, _) => true,
            (Self::Scaled(factor), _) => factor % 10_f64.powf(scale.into()) != 0.0,
            (Self::Half | Self::Float, _) => !self.has_range_for(column),
        }
    }

    /// Whether this type has as many digits as the column.
    pub fn has_range_for(self, column: &Column) -> bool {
        let digits = match self {
            Self::Integer(min, max) if min < 0 && max == i64::MAX.into() => u32::MAX,
            Self::Integer(_, max) => max.ilog10(),
            Self::PaddedDigits => u32::MAX,
            Self::Half => 3,
            Self::Float => 7,
            Self::Double | Self::Scaled(_) if mapping::is_whole(column) => DOUBLE_DIGITS,
            Self::Double | Self::Scaled(_) => u32::MAX,
        };
        matches!(column.kind, Type::Float | Type::Double | Type::Boolean)
            || column.precision.unwrap_or(u32::MAX) <= digits
    }

    /// The next wider mapping that holds `digits`, for an [unbounded](mapping::is_unbounded)
    /// column. Widening never goes back, so a field is widened at most three times.
    pub fn wider(self, digits: &str) -> Json {
        let skipped = match self {
            Self::Double => 0,
            Self::Integer(..) => 1,
            _ => 2,
        };
        let holds =
            |field: &Json| Self::of(field).is_some_and(|kind| kind.fit(digits) == NumberFit::Exact);
        let mut exact =
            [mapping::plain("long"), mapping::padded_digits()].into_iter().skip(skipped);
        exact.find(holds).unwrap_or_else(mapping::double_with_keyword)
    }
}

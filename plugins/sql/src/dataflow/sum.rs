//! Adds numbers exactly, so that a total does not depend on the order of its changes.

use plugin_sdk::{Decimal, Result};
use sql_expr::units_and_scale;

/// The sum of both its parts. Most numbers need only the first, which is much quicker.
#[derive(Default)]
pub struct ExactSum {
    /// In units of ten to the power of minus `scale`.
    pub units: i128,
    pub scale: u32,
    /// A [`Decimal`], or empty.
    pub rest: String,
}

impl ExactSum {
    /// Takes a number as JSON has it.
    pub fn add(&mut self, number: &str, weight: i64) -> Result<()> {
        let added = units_and_scale(number)
            .and_then(|(units, scale)| self.add_units(units.checked_mul(weight)?.into(), scale));
        if added.is_none() {
            let sum = self.rest()? + number.parse::<Decimal>()? * weight.into();
            self.rest = if sum == 0.into() { String::new() } else { sum.to_string() };
        }
        Ok(())
    }

    pub fn add_sum(&mut self, other: &Self) -> Result<()> {
        if self.add_units(other.units, other.scale).is_none() {
            self.add(&Decimal::of_units(other.units, other.scale).to_string(), 1)?;
        }
        if other.rest.is_empty() { Ok(()) } else { self.add(&other.rest, 1) }
    }

    pub fn to_decimal(&self) -> Result<Decimal> {
        let units = Decimal::of_units(self.units, self.scale);
        if self.rest.is_empty() { Ok(units) } else { Ok(self.rest()? + units) }
    }

    /// Changes nothing if the result would not fit.
    fn add_units(&mut self, units: i128, scale: u32) -> Option<()> {
        let common = self.scale.max(scale);
        let scaled = |units: i128, scale: u32| {
            if scale == common {
                Some(units)
            } else {
                let factor = 10_i64.checked_pow(common - scale)?;
                // A checked product of 128 bits is slow in WebAssembly.
                match i64::try_from(units).ok().and_then(|units| units.checked_mul(factor)) {
                    Some(product) => Some(product.into()),
                    None => units.checked_mul(factor.into()),
                }
            }
        };
        (self.units, self.scale) =
            (scaled(self.units, self.scale)?.checked_add(scaled(units, scale)?)?, common);
        Some(())
    }

    fn rest(&self) -> Result<Decimal> {
        if self.rest.is_empty() { Ok(0.into()) } else { self.rest.parse() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_is_exact_at_any_size_and_in_any_order() {
        let numbers =
            ["0.10", "-7", "1e300", "999999999999999999", "0.00000000000000001", "5e-324", "-0.5"];
        let mut random = fastrand::Rng::with_seed(1);
        let (mut sum, mut expected) = (ExactSum::default(), Decimal::from(0));
        for _ in 0..500 {
            let mut part = ExactSum::default();
            for _ in 0..3 {
                let (number, weight) =
                    (numbers[random.usize(..numbers.len())], [1, -1, i64::MAX][random.usize(..3)]);
                part.add(number, weight).unwrap();
                expected = expected + number.parse::<Decimal>().unwrap() * weight.into();
            }
            sum.add_sum(&part).unwrap();
            assert_eq!(sum.to_decimal().unwrap(), expected);
        }
    }
}

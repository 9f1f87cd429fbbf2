//! Does a [`Decimal`](crate::Decimal)'s slowest operations in machine words, for up to 38 digits.
//! Each gives the number that `BigDecimal` would, or None where that is needed.

use std::fmt;

use bigdecimal::{BigDecimal, ToPrimitive};

use crate::bytes::find_ascii;

const MAX_DIGITS: u32 = 38;
/// So many digits fit a `u64`.
const WORD_DIGITS: u32 = 19;
const ZEROS: &str = "00000000000000000000000000000000000000000000000000000000";
const POWERS: [u128; MAX_DIGITS as usize + 1] = {
    let (mut powers, mut exponent) = ([1; _], 1);
    while exponent < powers.len() {
        (powers[exponent], exponent) = (powers[exponent - 1] * 10, exponent + 1);
    }
    powers
};

/// `units` times ten to the power of minus `scale`.
#[derive(Clone, Copy)]
pub struct ShortDecimal {
    is_negative: bool,
    units: u128,
    scale: i64,
}

impl ShortDecimal {
    pub fn of(number: &BigDecimal) -> Option<Self> {
        let (units, scale) = number.as_bigint_and_scale();
        let units =
            units.to_i128().filter(|units| units.unsigned_abs() < POWERS[MAX_DIGITS as usize])?;
        Some(Self { is_negative: units < 0, units: units.unsigned_abs(), scale })
    }

    /// Takes digits with an optional minus and an optional point between them.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
        let (whole, rest) = digits.split_at(find_ascii(digits, 0, b'.'));
        let (fraction, mut units) = (rest.get(1..).unwrap_or_default(), 0);
        let is_short = whole.len() + fraction.len() <= MAX_DIGITS as usize;
        (is_short && !whole.is_empty() && rest != b".").then_some(())?;
        let add_digit = |word: u64, byte: &u8| {
            byte.is_ascii_digit().then(|| word * 10 + u64::from(byte - b'0'))
        };
        for part in
            [whole, fraction].into_iter().flat_map(|digits| digits.chunks(WORD_DIGITS as usize))
        {
            units = units * POWERS[part.len()] + u128::from(part.iter().try_fold(0, add_digit)?);
        }
        Some(Self { is_negative: digits.len() < text.len(), units, scale: fraction.len() as i64 })
    }

    /// To 38 significant digits, halves away from zero.
    pub fn divide(self, divisor: Self) -> Option<Self> {
        let by = u128::from(u64::try_from(divisor.units).ok().filter(|units| *units > 0)?);
        let (mut units, mut scale) = (self.units / by, self.scale - divisor.scale);
        let mut remainder = self.units - units * by;
        while remainder > 0 {
            let digits = POWERS.partition_point(|power| *power <= units) as u32;
            let step = (MAX_DIGITS - digits).min(WORD_DIGITS);
            if step == 0 {
                units += u128::from(remainder * 2 >= by);
                break;
            }
            let (power, shifted) = (POWERS[step as usize], remainder * POWERS[step as usize]);
            let part = shifted / by;
            (units, remainder) = (units * power + part, shifted - part * by);
            scale += i64::from(step);
        }
        Some(Self { is_negative: self.is_negative != divisor.is_negative, units, scale })
    }

    /// Halves go away from zero.
    pub fn round(self, places: i64) -> Option<Self> {
        let Ok(cut @ 1..) = usize::try_from(self.scale - places) else { return Some(self) };
        let power = POWERS.get(cut)?;
        Some(Self { units: (self.units + power / 2) / power, scale: places, ..self })
    }

    pub fn is_short_in_writing(&self) -> bool {
        self.scale.unsigned_abs() <= ZEROS.len() as u64
    }

    /// Plain digits with no trailing zeros. It must be [short in writing](Self::is_short_in_writing).
    pub fn write(self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.units == 0 {
            return out.write_str("0");
        }
        let mut buffer = itoa::Buffer::new();
        let digits = match u64::try_from(self.units) {
            Ok(units) => buffer.format(units),
            Err(_) => buffer.format(self.units),
        };
        let places = self.scale.unsigned_abs() as usize;
        let (whole, fraction) = match self.scale {
            ..=0 => (digits, ""),
            _ => digits.split_at(digits.len().saturating_sub(places)),
        };
        let (zeros, fraction) = (&ZEROS[..places - fraction.len()], fraction.trim_end_matches('0'));
        let (sign, whole) =
            (if self.is_negative { "-" } else { "" }, if whole.is_empty() { "0" } else { whole });
        let point = if fraction.is_empty() { "" } else { "." };
        let mut parts =
            [sign, whole, point, zeros, fraction].into_iter().filter(|part| !part.is_empty());
        parts.try_for_each(|part| out.write_str(part))
    }
}

impl From<ShortDecimal> for BigDecimal {
    fn from(ShortDecimal { is_negative, units, scale }: ShortDecimal) -> Self {
        let number = Self::new(units.into(), scale);
        if is_negative { -number } else { number }
    }
}

#[cfg(test)]
mod tests {
    use bigdecimal::{RoundingMode, Zero};
    use proptest::prelude::*;

    use super::*;
    use crate::Decimal;

    const NUMBER: &str =
        "-?([0-9]{1,6}|[0-9]{1,41}|[059]{1,40})(\\.[0-9]{1,4}|\\.[059]{1,40})?(e-?[0-9]{1,2})?";

    fn plain(number: BigDecimal) -> String {
        number.normalized().to_plain_string()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn it_gives_what_long_arithmetic_does(one in NUMBER, other in NUMBER, places in -5..45_i16) {
            let [long, long_other] = [&one, &other].map(|text| text.parse::<BigDecimal>().unwrap());
            let [ours, our_other] = [&one, &other].map(|text| text.parse::<Decimal>().unwrap());
            prop_assert_eq!(ours.to_string(), plain(long.clone()));
            let rounded = long.with_scale_round(places.into(), RoundingMode::HalfUp);
            prop_assert_eq!(ours.round(places).to_string(), plain(rounded));
            let quotient = (!long_other.is_zero()).then(|| {
                plain((long / long_other).with_precision_round(38.try_into().unwrap(), RoundingMode::HalfUp))
            });
            prop_assert_eq!(ours.checked_div(&our_other).map(|ours| ours.to_string()), quotient);
        }

        #[test]
        fn it_takes_no_text_that_is_not_a_number(text in "[-.0-9_ ]{0,5}") {
            let short = ShortDecimal::parse(&text).map(BigDecimal::from);
            prop_assert!(short.is_none() || (short == text.parse().ok() && !text.contains('_')));
        }
    }
}

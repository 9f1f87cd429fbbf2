//! Parses short numbers as integers with a scale, to compare and add them without allocating.

/// The number times a million. It is `None` if that is no exact `i64`, and for any other JSON.
pub fn parse(json: &str) -> Option<i64> {
    let (units, scale) = units_and_scale(json)?;
    units.checked_mul(*[1_000_000, 100_000, 10_000, 1000, 100, 10, 1].get(scale as usize)?)
}

/// The digits as one integer, and how many follow the point. It is `None` for a number with over 18
/// characters or an exponent, and for any other JSON.
#[inline]
pub fn units_and_scale(json: &str) -> Option<(i64, u32)> {
    let digits = json.strip_prefix('-').unwrap_or(json).as_bytes();
    let (mut units, mut scale) = (0, None);
    (1..=18).contains(&digits.len()).then_some(())?;
    for (index, byte) in digits.iter().enumerate() {
        match (byte, scale) {
            (b'0'..=b'9', _) => units = units * 10 + i64::from(byte - b'0'),
            (b'.', None) => scale = Some(digits.len() - index - 1),
            _ => return None,
        }
    }
    Some((if digits.len() < json.len() { -units } else { units }, scale.unwrap_or(0) as u32))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_number_is_exact_or_none() {
        let exact = [("-0.5", -500_000), ("29.710", 29_710_000), ("-0", 0), ("0.000001", 1)];
        for (json, expected) in exact {
            assert_eq!(super::parse(json), Some(expected));
        }
        for json in
            ["0.0000001", "1e3", "9223372036855", "99999999999999999999", "null", "\"1\"", ""]
        {
            assert_eq!(super::parse(json), None, "{json}");
        }
    }
}

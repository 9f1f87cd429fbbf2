//! Parses numbers as fixed-point integers with six decimal places, to compare them without allocating.

/// The number times a million. It is `None` if that is no exact `i64`, and for any other JSON.
pub fn parse(json: &str) -> Option<i64> {
    let digits = json.strip_prefix('-').unwrap_or(json);
    let (mut number, mut places) = (0_i64, None);
    for byte in digits.bytes() {
        match (byte, places) {
            (b'.', None) => places = Some(0),
            (b'0'..=b'9', None | Some(..6)) if number < 10_i64.pow(17) => {
                number = number * 10 + i64::from(byte - b'0');
                places = places.map(|count: usize| count + 1);
            }
            _ => return None,
        }
    }
    let number =
        number.checked_mul([1_000_000, 100_000, 10_000, 1000, 100, 10, 1][places.unwrap_or(0)])?;
    (!digits.is_empty()).then_some(if digits.len() < json.len() { -number } else { number })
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

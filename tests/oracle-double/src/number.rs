//! Encodes and decodes Oracle's NUMBER format: an exponent byte, then base-100 digits.

use bigdecimal::BigDecimal;

pub fn encode(text: &str) -> Vec<u8> {
    let (number, scale) =
        text.parse::<BigDecimal>().unwrap().normalized().into_bigint_and_exponent();
    let (mut digits, negative) = (number.magnitude().to_string(), text.starts_with('-'));
    if digits == "0" {
        return vec![0x80];
    }
    digits.extend((scale % 2 != 0).then_some('0'));
    digits.insert_str(0, if digits.len() % 2 == 1 { "0" } else { "" });
    let pairs = digits.as_bytes().chunks(2).map(|pair| (pair[0] - b'0') * 10 + pair[1] - b'0');
    let exponent = pairs.len() as i64 - 1 - (scale + scale.rem_euclid(2)) / 2;
    let head = u8::try_from(exponent + 193).unwrap();
    match negative {
        false => [head].into_iter().chain(pairs.map(|pair| pair + 1)).collect(),
        true => {
            let end = (pairs.len() < 20).then_some(102);
            [255 - head].into_iter().chain(pairs.map(|pair| 101 - pair)).chain(end).collect()
        }
    }
}

pub fn decode(bytes: &[u8]) -> String {
    let negative = bytes[0] < 0x80;
    let pairs = bytes[1..].iter().filter(|byte| !negative || **byte != 102);
    let digits: String =
        pairs.map(|byte| format!("{:02}", if negative { 101 - byte } else { byte - 1 })).collect();
    let exponent = i32::from(if negative { 255 - bytes[0] } else { bytes[0] }) - 192;
    let text = format!("{}0.{digits}0e{}", if negative { "-" } else { "" }, 2 * exponent);
    text.parse::<BigDecimal>().unwrap().normalized().to_plain_string()
}

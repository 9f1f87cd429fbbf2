//! Parses numbers as a spreadsheet writes them: `1234.5`, `1,234.5`, `1.234,5` or `1 234,5`.

use plugin_sdk::{Context, Decimal, Result, Type, Value, ensure};
use serde::Deserialize;

/// These can separate thousands, as can whichever of `.` and `,` is not the decimal mark.
const GROUP_SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum DecimalMark {
    #[serde(rename = ".")]
    Point,
    #[serde(rename = ",")]
    Comma,
}

pub fn read(field: &str, kind: Type, mark: DecimalMark) -> Result<Value<'static>> {
    let number = parse(field, mark).with_context(|| {
        format!("{field:?} is not a number; write just its digits, with no unit, or leave the field empty for NULL")
    })?;
    let number = Value::from(number);
    if kind != Type::Integer {
        return Ok(number);
    }
    check_is_not_rounded(field)?;
    Ok(number
        .get::<i128>()
        .ok()
        .with_context(|| format!("{field:?} is not a whole number"))?
        .into())
}

/// A spreadsheet saves a long number as it shows it, as in `1.23457E+11`.
pub fn check_is_not_rounded(field: &str) -> Result<()> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_rounded = field.split_once("E+").is_some_and(|(digits, exponent)| {
        let (whole, fraction) = digits.split_once(['.', ',']).unwrap_or((digits, "0"));
        whole.len() == 1
            && [whole, fraction, exponent].into_iter().all(is_digits)
            && exponent.parse().is_ok_and(|exponent: usize| exponent > fraction.len().max(10))
    });
    ensure!(
        !is_rounded,
        "{field:?} is a long number that a spreadsheet has rounded. Format the column as text, \
         put the digits back, and save it again"
    );
    Ok(())
}

fn parse(field: &str, mark: DecimalMark) -> Option<Decimal> {
    let (point, thousands) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    let (sign, digits) = match field.strip_prefix(['-', '−']) {
        Some(digits) => ("-", digits),
        None => ("", field.strip_prefix('+').unwrap_or(field)),
    };
    let (whole, fraction) = digits
        .split_once(point)
        .map_or((digits, None), |(whole, fraction)| (whole, Some(fraction)));
    let groups: Vec<&str> =
        whole.split(|c| c == thousands || GROUP_SEPARATORS.contains(&c)).collect();
    if let [first, middle @ .., last] = &groups[..] {
        // In India the groups before the last have two digits.
        let is_even = [2, 3]
            .into_iter()
            .any(|size| first.len() <= size && middle.iter().all(|group| group.len() == size));
        let is_digits = groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
        (is_even && is_digits && last.len() == 3 && !first.is_empty() && !first.starts_with('0'))
            .then_some(())?;
    }
    let fraction = fraction.map_or(String::new(), |fraction| format!(".{fraction}"));
    format!("{sign}{}{fraction}", groups.concat()).parse().ok()
}

//! Keeps the long numbers in a JSON document exact.
//!
//! The server reads such a number as a double, and not always as the nearest one. So the statement
//! sets each of them again, as a SQL literal in a JSON_REPLACE.

use std::collections::BTreeMap;

use cdc_mysql_client::text_literal;
use plugin_sdk::{Kind, Value};
use serde_json::value::RawValue;

use super::codec::Parameter;

/// Any parser reads this many digits exactly.
const SAFE_DIGITS: usize = 15;
/// The server refuses a deeper document.
const MAX_DEPTH: usize = 100;
const MAX_DECIMAL_DIGITS: usize = 65;
const MAX_DECIMAL_SCALE: usize = 30;

#[derive(Default)]
pub struct JsonCorrections {
    /// `, path, number` for each number, as JSON_REPLACE takes them.
    pub arguments: String,
    /// Some number fits neither a double nor a decimal.
    pub loses_digits: bool,
    /// Some number is exact only as a decimal, which TiDB's JSON does not have.
    pub needs_decimal: bool,
}

impl JsonCorrections {
    /// Text that is not JSON gets no corrections, and the server refuses it.
    pub fn of(document: &str) -> Self {
        let mut corrections = Self::default();
        corrections.add(document.trim(), "$", 0);
        corrections
    }

    fn add(&mut self, json: &str, path: &str, depth: usize) {
        if depth > MAX_DEPTH || !may_be_misread(json) {
            return;
        }
        if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(json) {
            for (key, value) in members {
                self.add(value.get(), &format!("{path}.{}", Value::from(key).json()), depth + 1);
            }
        } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) {
            for (index, item) in items.iter().enumerate() {
                self.add(item.get(), &format!("{path}[{index}]"), depth + 1);
            }
        } else if let Some(number) = Value::parse(json).ok().filter(is_non_integer_number) {
            match exact_literal(&number) {
                Some(sql) => {
                    self.needs_decimal |= !sql.contains('e');
                    self.arguments += &format!(", {}, {sql}", text_literal(path));
                }
                None => self.loses_digits = true,
            }
        }
    }
}

/// Wraps the placeholder of each parameter that has corrections in a JSON_REPLACE.
pub fn add_corrections(sql: &str, values: &[Parameter]) -> String {
    let (mut values, mut is_in_name, mut out) = (values.iter(), false, String::new());
    for character in sql.chars() {
        is_in_name ^= character == '`';
        let value = (character == '?' && !is_in_name).then(|| values.next()).flatten();
        match value.filter(|value| !value.json_corrections.is_empty()) {
            Some(value) => {
                out.extend(["JSON_REPLACE(CAST(? AS JSON)", &value.json_corrections, ")"])
            }
            None => out.push(character),
        }
    }
    out
}

/// A quick test, for which digits within strings can give a false positive.
fn may_be_misread(json: &str) -> bool {
    let mut digits = 0;
    json.bytes().any(|byte| {
        let has_exponent = digits > 0 && matches!(byte, b'e' | b'E');
        digits = match byte {
            b'0'..=b'9' => digits + 1,
            b'.' => digits,
            _ => 0,
        };
        has_exponent || digits > SAFE_DIGITS
    })
}

fn is_non_integer_number(value: &Value) -> bool {
    let json = value.json();
    value.kind() == Kind::Number && json.parse::<i64>().is_err() && json.parse::<u64>().is_err()
}

fn exact_literal(number: &Value) -> Option<String> {
    let (double, digits) = (number.json().parse::<f64>().ok()?, number.canonical());
    if double.is_finite() && Value::from(double).canonical() == digits {
        return Some(format!("{double:e}"));
    }
    let unsigned = digits.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let fits =
        fraction.len() <= MAX_DECIMAL_SCALE && whole.len() + fraction.len() <= MAX_DECIMAL_DIGITS;
    (fits && !digits.contains(['e', 'E'])).then(|| digits.into())
}

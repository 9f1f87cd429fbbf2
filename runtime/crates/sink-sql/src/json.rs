//! The server reads a long number in JSON text as a double, and not always as the nearest one. Such
//! numbers are put in afterwards, as SQL.

use std::collections::BTreeMap;

use cdc_mysql_client::text_literal;
use plugin_sdk::{Kind, Value};
use serde_json::value::RawValue;

/// Any parser reads this many exactly.
const SAFE_DIGITS: usize = 15;
/// The server refuses a deeper document.
const DEPTH: usize = 100;
const DECIMAL_DIGITS: usize = 65;
const DECIMAL_SCALE: usize = 30;

#[derive(Default)]
pub struct Corrections {
    /// `, path, number` for each, as JSON_REPLACE takes them.
    pub arguments: String,
    /// Some number fits neither a double nor a decimal.
    pub rounds: bool,
    /// Some number is exact only as a decimal, which TiDB's JSON does not have.
    pub needs_decimal: bool,
}

impl Corrections {
    /// Text that is no JSON has none, and the server refuses it.
    pub fn of(document: &str) -> Self {
        let mut all = Self::default();
        all.add(document.trim(), "$", 0);
        all
    }

    fn add(&mut self, json: &str, path: &str, depth: usize) {
        if depth > DEPTH || !may_be_misread(json) {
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
        } else if let Some(number) = Value::parse(json).ok().filter(is_not_integer) {
            match literal(&number) {
                Some(sql) => {
                    self.needs_decimal |= !sql.contains('e');
                    self.arguments += &format!(", {}, {sql}", text_literal(path));
                }
                None => self.rounds = true,
            }
        }
    }
}

/// A quick look, which strings can mislead into a yes.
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

fn is_not_integer(value: &Value) -> bool {
    let json = value.json();
    value.kind() == Kind::Number && json.parse::<i64>().is_err() && json.parse::<u64>().is_err()
}

fn literal(number: &Value) -> Option<String> {
    let (double, digits) = (number.json().parse::<f64>().ok()?, number.canonical());
    if double.is_finite() && Value::from(double).canonical() == digits {
        return Some(format!("{double:e}"));
    }
    let unsigned = digits.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let fits = fraction.len() <= DECIMAL_SCALE && whole.len() + fraction.len() <= DECIMAL_DIGITS;
    (fits && !digits.contains(['e', 'E'])).then(|| digits.into())
}

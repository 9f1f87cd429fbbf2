//! The mapping of the fields that the sink creates. `_source` always has the exact value.

use plugin_sdk::{Column, Type};
use serde_json::{Map, Value, json};

/// Every decimal of this many digits has a double of its own.
const DOUBLE_DIGITS: u32 = 15;
const LONG_DIGITS: u32 = 18;

/// `chosen` is the user's entry in `types`.
pub fn field(column: &Column, is_key: bool, chosen: Option<&str>) -> Value {
    let plain = |kind: &str| json!({ "type": kind });
    // NaN and zero dates cannot be searched, but they must not stop the run.
    let lenient = |kind: &str| json!({ "type": kind, "ignore_malformed": true });
    if !column.members.is_empty() && matches!(chosen, None | Some("object" | "nested")) {
        let typed = column.members.iter().filter(|member| !member.untyped);
        let members: Map<_, _> =
            typed.map(|own| (own.name.clone(), field(own, false, None))).collect();
        // A guess from a later member's first value could refuse its second.
        return json!({ "type": chosen.unwrap_or("object"), "dynamic": false, "properties": members });
    }
    if let Some(kind) = chosen {
        return plain(kind);
    }
    match (column.kind, column.precision) {
        (Type::Boolean, _) => plain("boolean"),
        (Type::Integer, None | Some(..=LONG_DIGITS)) => plain("long"),
        (Type::Decimal, Some(..=LONG_DIGITS)) if column.scale.unwrap_or(0) == 0 => plain("long"),
        (Type::Decimal, Some(..=DOUBLE_DIGITS)) => plain("double"),
        (Type::Decimal, None) if !is_key => plain("double"),
        (Type::Integer | Type::Decimal | Type::Time | Type::Interval, _) => plain("keyword"),
        (Type::Float, _) => lenient("float"),
        (Type::Double, _) => lenient("double"),
        (Type::Date | Type::Datetime | Type::Timestamp, _) => lenient("date"),
        (Type::Bytes, _) => plain("binary"),
        // Its members could have other types in each row.
        (Type::Json, _) => json!({ "type": "object", "enabled": false }),
        _ => {
            json!({ "type": "text", "fields": { "keyword": { "type": "keyword", "ignore_above": 1024 } } })
        }
    }
}

/// The name under which a field can be matched exactly.
pub fn exact_name(name: &str, field: &Value) -> Option<String> {
    let is_exact = |field: &Value| {
        matches!(
            field["type"].as_str(),
            Some("keyword" | "long" | "integer" | "short" | "byte" | "boolean")
        ) && field.get("normalizer").is_none()
    };
    if is_exact(field) {
        return Some(name.to_owned());
    }
    let (part, _) = field["fields"].as_object()?.iter().find(|(_, part)| is_exact(part))?;
    Some(format!("{name}.{part}"))
}

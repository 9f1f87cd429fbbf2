//! The mappings of the fields that the sink creates. `_source` always has the exact value.

use plugin_sdk::{Column, Type};
use serde_json::{Map, Value as Json, json};

/// Every decimal of this many digits has a double of its own.
pub const DOUBLE_DIGITS: u32 = 15;
const LONG_DIGITS: u32 = 18;
/// As many as MySQL's DECIMAL has.
pub const PADDED_DIGITS: usize = 65;
const PADDING_NORMALIZER: &str = "cdc_run_digits";

/// `chosen` is the user's entry in `types`.
pub fn field(column: &Column, is_key: bool, chosen: Option<&str>) -> Json {
    // NaN and zero dates are no numbers or instants, so only the subfield finds them.
    let lenient = |kind: &str, keyword: Json| json!({ "type": kind, "ignore_malformed": true, "fields": { "keyword": keyword } });
    let short_text = json!({ "type": "keyword", "ignore_above": "-Infinity".len() });
    if !column.members.is_empty() && matches!(chosen, None | Some("object" | "nested")) {
        let typed = column.members.iter().filter(|member| !member.untyped);
        let members: Map<_, _> =
            typed.map(|member| (member.name.clone(), field(member, false, None))).collect();
        // A guess from an undeclared member's first value could refuse its second.
        return json!({ "type": chosen.unwrap_or("object"), "dynamic": false, "properties": members });
    }
    if let Some(kind) = chosen {
        return plain(kind);
    }
    match (column.kind, column.precision) {
        (Type::Boolean, _) => plain("boolean"),
        (Type::Integer | Type::Decimal, _) if is_whole(column) => plain("long"),
        (Type::Decimal, None) => plain(if is_key { "long" } else { "double" }),
        (Type::Decimal, Some(..=DOUBLE_DIGITS)) => plain("double"),
        (Type::Decimal, _) => double_with_keyword(),
        (Type::Time | Type::Interval, _) => plain("keyword"),
        (Type::Float, _) => lenient("float", short_text),
        (Type::Double, _) => lenient("double", short_text),
        (Type::Date | Type::Datetime | Type::Timestamp, _) => {
            lenient("date", json!({ "type": "keyword", "doc_values": false }))
        }
        (Type::Bytes, _) => plain("binary"),
        // Its members could have other types in each row.
        (Type::Json, _) => json!({ "type": "object", "enabled": false }),
        _ => text(),
    }
}

pub fn text() -> Json {
    json!({ "type": "text", "fields": { "keyword": { "type": "keyword", "ignore_above": 1024 } } })
}

pub fn plain(kind: &str) -> Json {
    json!({ "type": kind })
}

/// For numbers that may share a double with their neighbours.
pub fn double_with_keyword() -> Json {
    json!({ "type": "double", "fields": { "keyword": { "type": "keyword" } } })
}

/// For whole numbers above a long's range. With zeros before them, their text sorts and compares
/// as they do, and no digit is lost. It needs [`padding_settings`].
pub fn padded_digits() -> Json {
    json!({
        "type": "keyword", "normalizer": PADDING_NORMALIZER, "fields": { "number": { "type": "double" } }
    })
}

pub fn padding_settings() -> Map<String, Json> {
    let (pad, cut) = (format!("{PADDING_NORMALIZER}_pad"), format!("{PADDING_NORMALIZER}_cut"));
    let mut settings = Map::new();
    for (filter, pattern, replacement) in [
        (&pad, r"^(?=\d)".into(), "0".repeat(PADDED_DIGITS)),
        (&cut, format!(r"^0*(\d{{{PADDED_DIGITS}}})(?!\d)"), "$1".into()),
    ] {
        let prefix = format!("index.analysis.char_filter.{filter}");
        settings.insert(format!("{prefix}.type"), "pattern_replace".into());
        settings.insert(format!("{prefix}.pattern"), Json::String(pattern));
        settings.insert(format!("{prefix}.replacement"), replacement.into());
    }
    let prefix = format!("index.analysis.normalizer.{PADDING_NORMALIZER}");
    settings.insert(format!("{prefix}.type"), "custom".into());
    settings.insert(format!("{prefix}.char_filter"), json!([pad, cut]));
    settings
}

pub fn is_whole(column: &Column) -> bool {
    column.kind == Type::Integer
        || (column.kind == Type::Decimal
            && column.precision.is_some()
            && column.scale.unwrap_or(0) == 0)
}

/// Whether no one type is right for all that the column may hold, so that its values decide.
pub fn is_unbounded(column: &Column) -> bool {
    match column.precision {
        None => column.kind == Type::Decimal,
        Some(digits) => digits > LONG_DIGITS && is_whole(column),
    }
}

pub fn type_of(mapping: &Json) -> &str {
    mapping["type"].as_str().unwrap_or("object")
}

/// The server gives some flags as text.
pub fn is_off(flag: &Json) -> bool {
    *flag == false || *flag == "false"
}

/// Whether it is an object whose members are indexed.
pub fn has_members(mapping: &Json) -> bool {
    matches!(type_of(mapping), "object" | "nested") && !is_off(&mapping["enabled"])
}

/// Puts a field into `mappings`, where the dots of its `path` lead.
pub fn set(mappings: &mut Json, path: &str, mapping: Json) {
    *path.split('.').fold(mappings, |parent, name| &mut parent["properties"][name]) = mapping;
}

/// Every field by its path. The server turns a name with dots into objects; this gives both forms.
pub fn flatten(mappings: &Json) -> Map<String, Json> {
    let mut fields = Map::new();
    for (name, mapping) in mappings["properties"].as_object().into_iter().flatten() {
        let members = flatten(mapping).into_iter();
        fields.extend(members.map(|(path, member)| (format!("{name}.{path}"), member)));
        fields.insert(name.clone(), mapping.clone());
    }
    fields
}

/// The name under which a field can be matched exactly.
pub fn exact_name(name: &str, field: &Json) -> Option<String> {
    let is_exact = |field: &Json| {
        matches!(type_of(field), "keyword" | "long" | "integer" | "short" | "byte" | "boolean")
            && field.get("normalizer").is_none_or(|name| name == PADDING_NORMALIZER)
    };
    if is_exact(field) {
        return Some(name.to_owned());
    }
    let (part, _) = field["fields"].as_object()?.iter().find(|(_, part)| is_exact(part))?;
    Some(format!("{name}.{part}"))
}

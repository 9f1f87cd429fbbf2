//! Builds one shape that fits the rows of several tables. DDL reaches shards one after the other, so
//! they may differ in any way for a while.

use plugin_sdk::{Bytes, Kind, RESYNC, Result, Shape, Type, Value, ensure};

/// Makes `shape` wide enough for the rows of `other` too.
pub fn merge_columns(shape: &mut Shape, other: &Shape) {
    for column in &mut shape.columns {
        match other.exact(&column.name) {
            Some(other_column) => column.widen(other_column),
            None => column.nullable = true,
        }
    }
    for other_column in &other.columns {
        if shape.exact(&other_column.name).is_none() {
            shape.columns.push(other_column.copy_as(&other_column.name));
        }
    }
}

/// The union of the shards' keys, or no key if one shard has none.
pub fn merged_key<'s>(shards: impl Iterator<Item = &'s Shape> + Clone) -> Result<Vec<String>> {
    let mut key = Vec::new();
    if shards.clone().any(|shard| shard.key.is_empty()) {
        return Ok(key);
    }
    for name in shards.clone().flat_map(|shard| &shard.key) {
        if !key.contains(name) {
            let has_values = |shard: &Shape| {
                shard.key.contains(name) || shard.exact(name).is_some_and(|column| !column.nullable)
            };
            ensure!(
                shards.clone().all(has_values),
                "the merged tables have different keys: {name} is in that of one, and another \
                 lacks it or allows NULL in it. Give them all one key; if rows have been written, \
                 {RESYNC}"
            );
            key.push(name.clone());
        }
    }
    Ok(key)
}

/// Converts a shard's value to the merged column's type. `None` means that its JSON stays the same.
pub fn convert_value(value: &Value, merged: Type) -> Option<Value<'static>> {
    match (value.kind(), merged) {
        (Kind::Null, _) | (Kind::String, Type::Text) => None,
        (_, Type::Text) => Some(value.json().to_owned().into()),
        (_, Type::Bytes) => Some(Bytes(value.text().as_bytes().to_vec()).into()),
        _ => None,
    }
}

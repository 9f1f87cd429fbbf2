//! Decides which field mappings can hold which column types.

use plugin_sdk::{Column, Moment, Type, Value};
use serde_json::Value as Json;

use crate::date_format::DateFormats;
use crate::encode::{FieldType, is_temporal};
use crate::mapping;

/// Types whose values sort and compare alike.
#[derive(PartialEq)]
enum TypeFamily {
    Boolean,
    Number,
    Text,
    Bytes,
    Date,
    Json,
}

/// Whether a field still suits a column whose type has changed from `previous`.
pub fn fits_new_type(mapping: &Json, previous: &Column, column: &Column) -> bool {
    let (field, family) = (FieldType::of(mapping), TypeFamily::of(column));
    let has_range = match &field {
        FieldType::Number(number) => number.has_range_for(column),
        // MySQL's BOOLEAN is a TINYINT.
        FieldType::Boolean => {
            column.kind == Type::Boolean || column.precision.is_some_and(|digits| digits <= 3)
        }
        _ => true,
    };
    incompatibility(mapping, column).is_none()
        && has_range
        && (family == TypeFamily::of(previous)
            || TypeFamily::of_field(&field, mapping) == Some(family))
}

/// Whether the field can hold every value of the column unchanged. A text field can, although it
/// sorts them differently.
pub fn holds(mapping: &Json, column: &Column) -> bool {
    let field = FieldType::of(mapping);
    matches!(field, FieldType::Text)
        || (column.kind.is_numeric() && *mapping == mapping::double_with_keyword())
        || (TypeFamily::of_field(&field, mapping) == Some(TypeFamily::of(column))
            && fits_new_type(mapping, column, column))
}

/// Describes how the field would change the column's values, as the middle of a sentence. Returns
/// `None` if it would not.
pub fn incompatibility(mapping: &Json, column: &Column) -> Option<String> {
    let (kind, cannot_hold) = (column.kind, || Some("cannot hold the values of".into()));
    let has_fractions = column.scale.unwrap_or(0) > 0 || matches!(kind, Type::Float | Type::Double);
    match &FieldType::of(mapping) {
        FieldType::Other if mapping::type_of(mapping) == "alias" => cannot_hold(),
        FieldType::Other | FieldType::Text => None,
        FieldType::Binary if kind == Type::Bytes => None,
        FieldType::Binary => cannot_hold(),
        _ if kind == Type::Json => None,
        FieldType::Object(_) => cannot_hold(),
        FieldType::Date(formats) if is_temporal(kind) => {
            (!holds_times(formats, column)).then(|| {
                format!("has the format {}, which cannot spell the whole of", mapping["format"])
            })
        }
        _ if is_temporal(kind) || matches!(kind, Type::Bytes | Type::Interval) => cannot_hold(),
        FieldType::Date(_) if kind == Type::Boolean => cannot_hold(),
        FieldType::Boolean if has_fractions || kind == Type::Time => cannot_hold(),
        FieldType::Date(_) | FieldType::Boolean => None,
        FieldType::Number(_) if !kind.is_numeric() && kind != Type::Boolean => {
            Some("would coerce the text of".into())
        }
        FieldType::Number(number) => {
            number.truncates_fractions(column).then(|| "would cut the fractions of".into())
        }
    }
}

fn holds_times(formats: &DateFormats, column: &Column) -> bool {
    let mut most_precise = Moment { year: 2001, month: 2, day: 3, ..Moment::default() };
    if column.kind != Type::Date {
        let digits = column.precision.unwrap_or(0).min(9);
        (most_precise.hour, most_precise.minute, most_precise.second) = (4, 5, 6);
        most_precise.nanosecond = 10_i32.pow(9 - digits) % 1_000_000_000;
    }
    formats.format(&most_precise, &Value::from(most_precise)).is_some()
}

impl TypeFamily {
    fn of(column: &Column) -> Self {
        match column.kind {
            Type::Boolean => Self::Boolean,
            Type::Bytes => Self::Bytes,
            Type::Json => Self::Json,
            kind if kind.is_numeric() => Self::Number,
            kind if is_temporal(kind) => Self::Date,
            _ => Self::Text,
        }
    }

    fn of_field(field: &FieldType, mapping: &Json) -> Option<Self> {
        Some(match field {
            FieldType::Boolean => Self::Boolean,
            FieldType::Number(_) => Self::Number,
            FieldType::Text => Self::Text,
            FieldType::Binary => Self::Bytes,
            FieldType::Date(_) => Self::Date,
            FieldType::Object(_) => Self::Json,
            FieldType::Other => {
                return (mapping::type_of(mapping) == "object").then_some(Self::Json);
            }
        })
    }
}

//! Which fields can hold which types of column.

use plugin_sdk::{Column, Moment, Type, Value};
use serde_json::Value as Json;

use crate::date_format::DateFormats;
use crate::encode::{Field, is_temporal};
use crate::mapping;

/// Types whose values sort and compare alike.
#[derive(PartialEq)]
enum Family {
    Boolean,
    Number,
    Text,
    Bytes,
    Date,
    Json,
}

/// Whether a field that held a column when it `was` of another type is right for it still.
pub fn suits_new_type(mapping: &Json, was: &Column, column: &Column) -> bool {
    let (field, family) = (Field::of(mapping), Family::of(column));
    let has_range = match &field {
        Field::Number(number) => number.has_range_for(column),
        // MySQL's BOOLEAN is a TINYINT.
        Field::Boolean => {
            column.kind == Type::Boolean || column.precision.is_some_and(|digits| digits <= 3)
        }
        _ => true,
    };
    fault(mapping, column).is_none()
        && has_range
        && (family == Family::of(was) || Family::of_field(&field, mapping) == Some(family))
}

/// Whether the field takes every value of the column as it is, though text sorts it otherwise.
pub fn holds(mapping: &Json, column: &Column) -> bool {
    let field = Field::of(mapping);
    matches!(field, Field::Text)
        || (column.kind.is_numeric() && *mapping == mapping::double_with_keyword())
        || (Family::of_field(&field, mapping) == Some(Family::of(column))
            && suits_new_type(mapping, column, column))
}

/// How the field would change the values that the column is declared to have.
pub fn fault(mapping: &Json, column: &Column) -> Option<String> {
    let (kind, cannot_hold) = (column.kind, || Some("cannot hold the values of".into()));
    let has_fractions = column.scale.unwrap_or(0) > 0 || matches!(kind, Type::Float | Type::Double);
    match &Field::of(mapping) {
        Field::Other if mapping::type_of(mapping) == "alias" => cannot_hold(),
        Field::Other | Field::Text => None,
        Field::Binary if kind == Type::Bytes => None,
        Field::Binary => cannot_hold(),
        _ if kind == Type::Json => None,
        Field::Object(_) => cannot_hold(),
        Field::Date(formats) if is_temporal(kind) => (!holds_times(formats, column)).then(|| {
            format!("has the format {}, which cannot spell the whole of", mapping["format"])
        }),
        _ if is_temporal(kind) || matches!(kind, Type::Bytes | Type::Interval) => cannot_hold(),
        Field::Date(_) if kind == Type::Boolean => cannot_hold(),
        Field::Boolean if has_fractions || kind == Type::Time => cannot_hold(),
        Field::Date(_) | Field::Boolean => None,
        Field::Number(_) if !kind.is_numeric() && kind != Type::Boolean => {
            Some("would coerce the text of".into())
        }
        Field::Number(number) => {
            number.cuts_fractions(column).then(|| "would cut the fractions of".into())
        }
    }
}

fn holds_times(formats: &DateFormats, column: &Column) -> bool {
    let mut finest = Moment { year: 2001, month: 2, day: 3, ..Moment::default() };
    if column.kind != Type::Date {
        let digits = column.precision.unwrap_or(0).min(9);
        (finest.hour, finest.minute, finest.second) = (4, 5, 6);
        finest.nanosecond = 10_i32.pow(9 - digits) % 1_000_000_000;
    }
    formats.spell(&finest, &Value::from(finest)).is_some()
}

impl Family {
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

    fn of_field(field: &Field, mapping: &Json) -> Option<Self> {
        Some(match field {
            Field::Boolean => Self::Boolean,
            Field::Number(_) => Self::Number,
            Field::Text => Self::Text,
            Field::Binary => Self::Bytes,
            Field::Date(_) => Self::Date,
            Field::Object(_) => Self::Json,
            Field::Other => return (mapping::type_of(mapping) == "object").then_some(Self::Json),
        })
    }
}

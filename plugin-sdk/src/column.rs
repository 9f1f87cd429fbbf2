//! Describes a column: its type, its limits, and what DDL and transforms have done to it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Kind, Value};

/// A column's type, which decides how sinks store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Type {
    /// `true` or `false`.
    Boolean,
    /// A whole number, of `precision` digits if that is given, else of 64 bits.
    Integer,
    /// An exact number, of `precision` and `scale` if they are given.
    Decimal,
    /// A 32-bit float.
    Float,
    /// A 64-bit float.
    Double,
    /// Text, of at most `length` characters if that is given.
    Text,
    /// Bytes as base64, at most `length` of them if that is given.
    Bytes,
    /// `2020-07-30`.
    Date,
    /// `15:22:00`, or a signed duration in that form.
    Time,
    /// `2020-07-30T15:22:00`, with no zone.
    Datetime,
    /// An instant: `2020-07-30T15:22:00+08:00`.
    Timestamp,
    /// An ISO 8601 duration.
    Interval,
    /// JSON: its text in a string, or an array or object as it is.
    Json,
}

impl Type {
    /// Whether values of this type are JSON numbers.
    pub fn is_numeric(self) -> bool {
        matches!(self, Self::Integer | Self::Decimal | Self::Float | Self::Double)
    }

    /// A type wide enough for any value like this one; none for NULL.
    pub fn of(value: &Value) -> Option<Self> {
        match value.kind() {
            Kind::Null => None,
            Kind::Boolean => Some(Self::Boolean),
            Kind::Number => Some(Self::Decimal),
            Kind::String => Some(Self::Text),
            Kind::Nested => Some(Self::Json),
        }
    }
}

/// One column of a [`Shape`](crate::Shape).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The name, exactly as it appears in rows.
    pub name: String,
    /// The type.
    #[serde(rename = "type")]
    pub kind: Type,
    /// Digits of a number, or fraction digits of a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<u32>,
    /// Digits of a decimal after the point.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<u32>,
    /// The most characters or bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<u32>,
    /// Whether it may hold NULL.
    #[serde(default = "yes")]
    pub nullable: bool,
    /// Padded with blanks to its length, as Oracle's CHAR is; comparisons ignore them.
    #[serde(default, skip_serializing_if = "is_false")]
    pub padded: bool,
    /// For text in a MySQL source's key, the collation under which the keys are unique.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collation: Option<String>,
    /// For text from a MySQL source, the collation under which the source compares and sorts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared_by: Option<String>,
    /// For a column of a PostgreSQL source, its type there, such as `uuid` or `integer[]`. It says
    /// nothing of values that a plugin has [made](Self::made_by).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub postgres_type: Option<String>,
    /// The name that it had before the source's latest DDL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// The name that its values had before the latest DDL, where it took a name that another column
    /// had had. The table is then copied again, so a target has nothing to rename.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_from: Option<String>,
    /// The latest DDL has let it hold other values in a way that its type here does not show, such
    /// as another sign, character set or list of labels.
    #[serde(default, skip_serializing_if = "is_false")]
    pub retyped: bool,
    /// Made from event metadata, so it says nothing of which row this is.
    #[serde(default, skip_serializing_if = "is_false")]
    pub volatile: bool,
    /// Added by DDL with a default, which older rows got with no event.
    #[serde(default, skip_serializing_if = "is_false")]
    pub backfilled: bool,
    /// DDL has given the name to another column, so what a target holds under it is wrong.
    #[serde(default, skip_serializing_if = "is_false")]
    pub stale: bool,
    /// Added by a plugin that did not declare it, so rows need not carry it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub inferred: bool,
    /// Inferred from nothing but NULLs so far, so its type means nothing yet.
    #[serde(default, skip_serializing_if = "is_false")]
    pub untyped: bool,
    /// Where a plugin made the values: text that changes whenever they would. A change is refused
    /// where it would leave stored rows under keys that no longer find them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub made_by: Option<String>,
    /// For JSON that holds an object or an array of objects, their members, where those are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Column>,
    /// For JSON that holds an array of plain values, their type, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub element: Option<Box<Column>>,
    /// Its name when it came into this plugin, if the plugin has renamed it.
    #[serde(skip)]
    pub(crate) input_name: Option<String>,
}

fn yes() -> bool {
    true
}

fn is_false(flag: &bool) -> bool {
    !flag
}

impl Column {
    /// A nullable column with no limits.
    pub fn new(name: &str, kind: Type) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            precision: None,
            scale: None,
            length: None,
            nullable: true,
            padded: false,
            collation: None,
            compared_by: None,
            postgres_type: None,
            renamed_from: None,
            moved_from: None,
            retyped: false,
            volatile: false,
            backfilled: false,
            stale: false,
            inferred: false,
            untyped: false,
            made_by: None,
            members: Vec::new(),
            element: None,
            input_name: None,
        }
    }

    /// A nullable column of this one's type, under another name.
    #[must_use]
    pub fn copy_as(&self, name: &str) -> Self {
        let name = name.to_owned();
        Self {
            name,
            nullable: true,
            collation: None,
            renamed_from: None,
            moved_from: None,
            backfilled: false,
            stale: false,
            input_name: None,
            ..self.clone()
        }
    }

    /// Widens this column so that it also holds the values of `other`.
    ///
    /// Limits grow to the larger of the two, where no limit is the largest. An integer and a decimal
    /// give a decimal, and a float and a double give a double. Any other two types give unlimited
    /// text, or bytes if one is bytes, and the caller must then convert the values. An
    /// [`untyped`](Self::untyped) column gives way to the other, and becomes a
    /// [copy](Self::copy_as) of it under its own name.
    ///
    /// ```
    /// # use plugin_sdk::{Column, Type};
    /// let (mut total, mut count) = (Column::new("N", Type::Decimal), Column::new("N", Type::Integer));
    /// (total.precision, total.scale, count.precision) = (Some(5), Some(2), Some(10));
    /// total.widen(&count);
    /// assert_eq!((total.kind, total.precision, total.scale), (Type::Decimal, Some(12), Some(2)));
    /// ```
    pub fn widen(&mut self, other: &Self) {
        let larger = |a: Option<u32>, b: Option<u32>| Some(a?.max(b?));
        let whole_digits =
            |column: &Self| Some(column.precision?.saturating_sub(column.scale.unwrap_or(0)));
        self.nullable |= other.nullable;
        if !other.untyped && self.postgres_type != other.postgres_type {
            self.postgres_type = None;
        }
        match (self.kind, other.kind) {
            _ if other.untyped => return,
            _ if self.untyped => *self = other.copy_as(&self.name),
            (Type::Decimal, Type::Decimal | Type::Integer) | (Type::Integer, Type::Decimal) => {
                let scale = self.scale.unwrap_or(0).max(other.scale.unwrap_or(0));
                let whole = larger(whole_digits(self), whole_digits(other));
                self.kind = Type::Decimal;
                (self.precision, self.scale) = whole.map(|whole| (whole + scale, scale)).unzip();
            }
            (a, b) if a == b => self.precision = larger(self.precision, other.precision),
            (Type::Float | Type::Double, Type::Float | Type::Double) => self.kind = Type::Double,
            (a, b) => {
                self.kind =
                    if a == Type::Bytes || b == Type::Bytes { Type::Bytes } else { Type::Text };
                (self.precision, self.scale, self.length) = (None, None, None);
                (self.padded, self.collation, self.members) = (false, None, Vec::new());
                (self.compared_by, self.element) = (None, None);
            }
        }
        self.length = larger(self.length, other.length);
    }

    /// Sets [`made_by`](Self::made_by) to `method`, and to how its `inputs` were made.
    pub fn set_made_by<'c>(&mut self, method: &str, inputs: impl IntoIterator<Item = &'c Self>) {
        let earlier: BTreeSet<&str> =
            inputs.into_iter().filter_map(|input| input.made_by.as_deref()).collect();
        self.made_by = Some([method].into_iter().chain(earlier).collect::<Vec<_>>().join(" < "));
    }

    pub(crate) fn input_name(&self) -> &str {
        self.input_name.as_deref().unwrap_or(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::Type::{Bytes, Date, Datetime, Decimal, Double, Float, Integer, Text};
    use super::*;

    /// A type with its precision, scale and length.
    type Limits = (Type, Option<u32>, Option<u32>, Option<u32>);

    fn column((kind, precision, scale, length): Limits) -> Column {
        Column { precision, scale, length, nullable: false, ..Column::new("A", kind) }
    }

    #[test]
    fn a_widened_column_holds_the_values_of_both() {
        let unlimited = |kind| (kind, None, None, None);
        let digits = |kind, precision| (kind, Some(precision), None, None);
        let decimal = |precision, scale| (Decimal, Some(precision), Some(scale), None);
        let text = |length| (Text, None, None, Some(length));
        for (one, other, expected) in [
            (digits(Integer, 3), digits(Integer, 10), digits(Integer, 10)),
            (decimal(5, 4), decimal(8, 2), decimal(10, 4)),
            (digits(Integer, 10), decimal(5, 2), decimal(12, 2)),
            (unlimited(Integer), decimal(5, 2), unlimited(Decimal)),
            (unlimited(Float), unlimited(Double), unlimited(Double)),
            (digits(Datetime, 3), digits(Datetime, 6), digits(Datetime, 6)),
            (text(5), text(9), text(9)),
            (text(5), unlimited(Text), unlimited(Text)),
            (text(5), decimal(5, 2), unlimited(Text)),
            (digits(Integer, 10), unlimited(Double), unlimited(Text)),
            (unlimited(Date), digits(Datetime, 3), unlimited(Text)),
            (text(5), (Bytes, None, None, Some(9)), unlimited(Bytes)),
        ] {
            for (first, second) in [(one, other), (other, one)] {
                let mut widened = column(first);
                widened.widen(&column(second));
                assert_eq!(widened, column(expected), "{first:?} and {second:?}");
            }
        }
    }

    #[test]
    fn an_untyped_column_gives_way_and_allows_null() {
        let typed = column((Integer, Some(3), None, None));
        let untyped = Column { untyped: true, ..Column::new("B", Text) };
        for (first, second) in [(&typed, &untyped), (&untyped, &typed)] {
            let mut widened = first.clone();
            widened.widen(second);
            assert_eq!(widened, typed.copy_as(&first.name));
        }
    }
}

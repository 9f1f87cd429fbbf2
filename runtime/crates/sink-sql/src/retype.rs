//! The type that a target's column needs once its source's has changed.
//!
//! Types are spelt as the server spells them. `needed` is the one that the sink would create.

use std::f64::consts::LOG10_2;

use plugin_sdk::{Column, Type};

use crate::bind::Storage;
use crate::bind::Storage::*;

/// A number or a time as text takes no more characters.
const SPELT_LENGTH: usize = 80;
/// Every number of so many digits has a double of its own.
const DOUBLE_DIGITS: usize = 15;
/// The digits of BIGINT UNSIGNED.
const UNSIGNED_DIGITS: u32 = 20;

/// None where `held` will do. A column that `is_unused` has no value that must be kept.
pub fn new_type(held: &str, (column, needed): (&Column, &str), is_unused: bool) -> Option<String> {
    let storage = Storage::parse(held);
    // It stays an integer, as AUTO_INCREMENT and foreign keys need.
    if storage == Integer
        && held.contains("unsigned")
        && column.kind == Type::Integer
        && column.precision == Some(UNSIGNED_DIGITS)
    {
        return (name(held) != "bigint").then(|| "bigint unsigned".into());
    }
    let common = common_type(held, needed);
    let reads_alike = match (storage, Storage::parse(needed)) {
        (Decimal { scale, .. }, Decimal { scale: new, .. }) => scale == new,
        (Timestamp { fraction }, Datetime { fraction: new }) => {
            column.kind == Type::Timestamp && fraction == new
        }
        (held, needed) => held == needed,
    };
    if !is_unused || (reads_alike && common.is_none()) {
        return common;
    }
    Some(needed.into())
}

/// Whether the default and other attributes of the one type suit the other.
pub fn is_same_kind(held: &str, new: &str) -> bool {
    let (held, new) = (Storage::parse(held), Storage::parse(new));
    std::mem::discriminant(&held) == std::mem::discriminant(&new)
        || (held.is_text() && new.is_text())
}

/// A type that holds all values of both, unless `held` does already.
fn common_type(held: &str, needed: &str) -> Option<String> {
    let (own, new) = (Storage::parse(held), Storage::parse(needed));
    let fits_double = |declared| Range::of(declared).digits() <= DOUBLE_DIGITS;
    let length = length(held).max(length(needed));
    let common = match (own, new) {
        (Integer | Decimal { .. }, Integer | Decimal { .. }) => return common_number(held, needed),
        (Double { scale: None }, Float { .. } | Double { .. })
        | (Float { scale: None }, Float { .. })
        | (Date | Datetime { .. }, Date)
        | (Json, Json) => return None,
        (Double { scale: None }, Integer | Decimal { .. }) if fits_double(needed) => return None,
        (Float { .. } | Double { .. }, Float { .. } | Double { .. }) => "double".into(),
        (Integer | Decimal { .. }, Float { .. } | Double { .. }) if fits_double(held) => {
            "double".into()
        }
        (Date, Datetime { .. }) => needed.into(),
        (Datetime { fraction } | Timestamp { fraction }, Datetime { fraction: finer })
        | (Time { fraction }, Time { fraction: finer }) => {
            return (finer > fraction).then(|| format!("{}({finer})", name(held)));
        }
        _ if holds_any(held)
            && self::length(held) == length
            && (own.is_binary() || !new.is_binary()) =>
        {
            return None;
        }
        _ if own.is_binary() == new.is_binary()
            && holds_any(needed)
            && self::length(needed) == length =>
        {
            needed.into()
        }
        _ if own.is_binary() || new.is_binary() => {
            // Text takes up to four bytes for a character.
            let bytes =
                if own.is_binary() == new.is_binary() { length } else { length.saturating_mul(4) };
            if bytes <= 4_000 { format!("varbinary({bytes})") } else { "longblob".into() }
        }
        _ if length <= 1_000 => format!("varchar({length})"),
        _ => "longtext".into(),
    };
    Some(common)
}

fn common_number(held: &str, needed: &str) -> Option<String> {
    let both = [Range::of(held), Range::of(needed)];
    let holds_both = |declared: &&str| both.iter().all(|range| Range::of(declared).holds(range));
    match [held, needed, "int", "bigint"].into_iter().find(holds_both) {
        Some(found) => (found != held).then(|| found.into()),
        None => {
            let scale = both[0].scale.max(both[1].scale);
            let whole = both[0].whole_digits.max(both[1].whole_digits).ceil() as usize;
            Some(format!("decimal({},{scale})", (whole + scale).min(65)))
                .filter(|common| common != held)
        }
    }
}

/// The exact numbers that a type holds.
struct Range {
    /// The logarithm of the greatest.
    whole_digits: f64,
    scale: usize,
    is_signed: bool,
}

impl Range {
    fn of(declared: &str) -> Self {
        let is_signed = !declared.contains("unsigned") && !matches!(name(declared), "bit" | "year");
        let bits = match (Storage::parse(declared), name(declared)) {
            (Decimal { digits, scale }, _) => {
                return Self {
                    whole_digits: digits.saturating_sub(scale) as f64,
                    scale,
                    is_signed,
                };
            }
            (_, "bit") => size(declared).unwrap_or(1),
            (_, "bigint") => 64,
            (_, "int") => 32,
            (_, "mediumint") => 24,
            (_, "smallint" | "year") => 16,
            _ => 8,
        };
        Self { whole_digits: (bits - usize::from(is_signed)) as f64 * LOG10_2, scale: 0, is_signed }
    }

    fn holds(&self, other: &Self) -> bool {
        self.whole_digits >= other.whole_digits
            && self.scale >= other.scale
            && self.is_signed >= other.is_signed
    }

    fn digits(&self) -> usize {
        self.whole_digits.ceil() as usize + self.scale
    }
}

/// Whether it holds any text, or any bytes, of its length just as they are.
fn holds_any(declared: &str) -> bool {
    matches!(name(declared), "varchar" | "varbinary")
        || ["text", "blob"].iter().any(|end| name(declared).ends_with(end))
}

/// That of its longest value: as text in characters of up to four bytes, or in bytes.
fn length(declared: &str) -> usize {
    let bytes = match (name(declared), Storage::parse(declared)) {
        ("char" | "varchar" | "binary" | "varbinary", _) => return size(declared).unwrap_or(1),
        ("enum", _) => return u8::MAX.into(),
        ("tinytext" | "tinyblob", _) => u8::MAX.into(),
        ("text" | "blob", _) => u16::MAX.into(),
        ("mediumtext" | "mediumblob", _) => (1 << 24) - 1,
        (_, Text | Blob | Json) => u32::MAX as usize,
        _ => return SPELT_LENGTH,
    };
    if Storage::parse(declared).is_binary() { bytes } else { bytes / 4 }
}

fn size(declared: &str) -> Option<usize> {
    declared.split(['(', ')']).nth(1)?.parse().ok()
}

fn name(declared: &str) -> &str {
    declared.split(['(', ' ']).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_of_either_type_is_lost() {
        for (held, needed, right) in [
            ("int", "bigint", "bigint"),
            ("bigint", "int", ""),
            ("int unsigned", "int", "bigint"),
            ("bigint unsigned", "bigint", "decimal(20,0)"),
            ("bigint unsigned", "decimal(22,2)", "decimal(22,2)"),
            ("decimal(10,4)", "decimal(10,2)", "decimal(12,4)"),
            ("int", "decimal(5,2)", "decimal(12,2)"),
            ("int", "double", "double"),
            ("bigint", "double", "varchar(80)"),
            ("varchar(10)", "varchar(20)", "varchar(20)"),
            ("char(10)", "varchar(5)", "varchar(10)"),
            ("text", "varchar(2000)", ""),
            ("text", "longtext", "longtext"),
            ("text", "blob", "longblob"),
            ("varchar(5)", "varbinary(5)", "varbinary(20)"),
            ("longblob", "longtext", ""),
            ("enum('a')", "varchar(255)", "varchar(255)"),
            ("timestamp", "datetime(3)", "timestamp(3)"),
            ("date", "bigint", "varchar(80)"),
            ("bigint", "varchar(5)", "varchar(80)"),
            ("varchar(5)", "bigint", "varchar(80)"),
            ("json", "varchar(5)", "longtext"),
            ("longtext", "json", ""),
        ] {
            assert_eq!(common_type(held, needed).unwrap_or_default(), right, "{held}, {needed}");
        }
    }
}

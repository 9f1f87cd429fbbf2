//! The type that a target's column needs once its source's has grown.

use super::bind::Storage;

/// A number or a time as text takes no more characters.
const SPELT_LENGTH: usize = 80;

/// A type that holds all values of both, unless `held` does already. Both are as the server spells
/// them, and `needed` is one that the sink would create.
pub fn wider(held: &str, needed: &str) -> Option<String> {
    use Storage::*;
    let takes_needed = match (Storage::parse(held), Storage::parse(needed)) {
        (Integer | Decimal { .. }, Integer | Decimal { .. }) => {
            let (own, new) = (digits(held), digits(needed));
            let (whole, scale) = (own.0.max(new.0), own.1.max(new.1));
            match (whole, scale) {
                both if both == own => false,
                both if both == new && !held.contains("unsigned") => true,
                _ => return Some(format!("decimal({},{scale})", (whole + scale).min(65))),
            }
        }
        (Float { .. }, Double { .. }) | (Date, Datetime { .. }) => true,
        (Datetime { fraction } | Timestamp { fraction }, Datetime { fraction: finer })
        | (Time { fraction }, Time { fraction: finer }) => {
            let name = held.split('(').next()?;
            return (finer > fraction).then(|| format!("{name}({finer})"));
        }
        (Char | Text, Text) | (Binary { .. } | Blob, Blob) => length(needed) > length(held)?.into(),
        (Char | Text | Binary { .. } | Blob, _) => false,
        (_, Text) if length(needed)? < SPELT_LENGTH && !held.starts_with("json") => {
            return Some(format!("varchar({SPELT_LENGTH})"));
        }
        (Json, Text) => return Some("longtext".into()),
        (_, Text) => true,
        _ => false,
    };
    takes_needed.then(|| needed.into())
}

/// Those before and after the point that it can always hold.
fn digits(declared: &str) -> (usize, usize) {
    match (Storage::parse(declared), name(declared)) {
        (Storage::Decimal { digits, scale }, _) => (digits.saturating_sub(scale), scale),
        (_, "bigint") => (19, 0),
        (_, "int") => (9, 0),
        (_, "mediumint") => (6, 0),
        (_, "smallint") => (4, 0),
        _ => (2, 0),
    }
}

/// In characters of up to four bytes, or in bytes. None for a type such as ENUM.
fn length(declared: &str) -> Option<usize> {
    let bytes = match name(declared) {
        "char" | "varchar" | "binary" | "varbinary" => {
            return declared.split(['(', ')']).nth(1)?.parse().ok();
        }
        "tinytext" | "tinyblob" => u8::MAX.into(),
        "text" | "blob" => u16::MAX.into(),
        "mediumtext" | "mediumblob" => (1 << 24) - 1,
        "longtext" | "longblob" => u32::MAX as usize,
        _ => return None,
    };
    Some(if name(declared).ends_with("text") { bytes / 4 } else { bytes })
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
            ("bigint unsigned", "decimal(21,2)", "decimal(21,2)"),
            ("decimal(10,4)", "decimal(10,2)", "decimal(12,4)"),
            ("int", "decimal(5,2)", "decimal(11,2)"),
            ("varchar(10)", "varchar(20)", "varchar(20)"),
            ("text", "varchar(2000)", ""),
            ("text", "longtext", "longtext"),
            ("enum('a')", "varchar(255)", ""),
            ("timestamp", "datetime(3)", "timestamp(3)"),
            ("bigint", "varchar(5)", "varchar(80)"),
            ("varchar(5)", "bigint", ""),
        ] {
            assert_eq!(wider(held, needed).unwrap_or_default(), right, "{held}, {needed}");
        }
    }
}

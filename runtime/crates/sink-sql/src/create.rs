//! The types of the columns that the sink creates.

use anyhow::{Result, ensure};
use cdc_mysql_client::quote;
use cdc_sink_kit::options::Options;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape, Type};

const KEY_BYTES: u32 = 3072;
/// No type but text and bytes takes more than DECIMAL(65,30) does.
const FIXED_BYTES: u32 = 30;
/// MySQL's limit for all that is not TEXT or BLOB, less room for columns that come later.
const ROW_BYTES: u32 = 60_000;
/// InnoDB's limit for the part of a row that stays in its page.
const PAGE_BYTES: u32 = 7_900;
/// What a value that can move out of the page leaves in it. One of up to 255 bytes cannot.
const POINTER_BYTES: u32 = 42;

/// Refuses an entry of `types` that is more than a type.
pub fn check_type(text: &str) -> Result<()> {
    let (name, rest) = text.split_once('(').unwrap_or((text, ")"));
    let words = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || " _".contains(c));
    let sizes = |text: &str| text.chars().all(|c| c.is_ascii_digit() || " ,".contains(c));
    let plain = words(name)
        && rest.split_once(')').is_some_and(|(inside, after)| sizes(inside) && words(after));
    ensure!(
        plain && !name.trim().is_empty(),
        "`{text}` is no MySQL type such as bigint or decimal(20,4)"
    );
    Ok(())
}

/// What goes between the brackets of CREATE TABLE.
pub fn definition(shape: &Shape, options: &Options, key_collation: Option<&str>) -> Result<String> {
    let mut parts: Vec<String> = columns(shape, options, key_collation)?
        .into_iter()
        .map(|(column, kind)| format!("{} {kind}", quote(&options.spell(&column.name))))
        .collect();
    if !shape.key.is_empty() {
        let key: Vec<String> = shape.key.iter().map(|name| quote(&options.spell(name))).collect();
        parts.push(format!("PRIMARY KEY ({})", key.join(", ")));
    }
    Ok(parts.join(", "))
}

/// Each column with its type. All but the key are nullable: the source checks its own rules.
pub fn columns<'s>(
    shape: &'s Shape,
    options: &Options,
    key_collation: Option<&str>,
) -> Result<Vec<(&'s Column, String)>> {
    let typed: Vec<&Column> = shape.columns.iter().filter(|column| !column.untyped).collect();
    for (index, column) in typed.iter().enumerate() {
        let twin = typed[..index].iter().find(|other| same_but_for_case(&other.name, &column.name));
        if let Some(twin) = twin {
            anyhow::bail!(
                "{} has the columns {} and {}, which are one to MySQL; rename one with the rename plugin",
                shape.name,
                twin.name,
                column.name
            );
        }
    }
    let is_key = |column: &Column| shape.key.contains(&column.name);
    let lengths = lengths(&typed, is_key);
    let define = |(column, length): (&'s Column, Option<u32>)| {
        let chosen = options.type_of(&shape.name, &column.name);
        let mut kind =
            chosen.map_or_else(|| sql_type(column, length, is_key(column)), str::to_uppercase);
        if is_key(column) {
            let is_text = kind.starts_with("VARCHAR") || kind.starts_with("CHAR");
            match key_collation {
                _ if !is_text || kind.contains("COLLATE") || kind.contains(" SET ") => {}
                Some(collation) => kind += &format!(" COLLATE {collation}"),
                None if chosen.is_some() => kind += " COLLATE utf8mb4_bin",
                None => kind = format!("VARBINARY({})", length.unwrap_or(64) * 4),
            }
            kind += " NOT NULL";
        }
        (column, kind)
    };
    Ok(typed.iter().copied().zip(lengths).map(define).collect())
}

/// The length of each text or bytes column, so that key and row fit; none for TEXT or BLOB.
fn lengths(columns: &[&Column], is_key: impl Fn(&Column) -> bool) -> Vec<Option<u32>> {
    let unit = |index: usize| match columns[index].kind {
        Type::Bytes => Some(1),
        Type::Text | Type::Interval | Type::Json => Some(4),
        _ => None,
    };
    let declared =
        |column: &&Column| if column.kind == Type::Interval { Some(64) } else { column.length };
    let mut lengths: Vec<Option<u32>> = columns.iter().map(declared).collect();
    let bytes = |lengths: &[Option<u32>], index: usize| match unit(index) {
        Some(unit) => lengths[index].map(|length| length.saturating_mul(unit)),
        None => Some(FIXED_BYTES),
    };

    // The narrowest first, so that what they leave goes to the others.
    let (mut key, mut others): (Vec<usize>, Vec<usize>) =
        (0..columns.len()).partition(|i| is_key(columns[*i]));
    key.sort_by_key(|index| (unit(*index).is_some(), bytes(&lengths, *index).unwrap_or(u32::MAX)));
    let mut left = KEY_BYTES;
    for (waiting, index) in (1..=key.len() as u32).rev().zip(key) {
        if let Some(unit) = unit(index) {
            lengths[index] = Some(lengths[index].unwrap_or(u32::MAX).min(left / waiting / unit));
        }
        left = left.saturating_sub(bytes(&lengths, index).unwrap_or(0));
    }

    others.retain(|index| unit(*index).is_some());
    others.sort_by_key(|index| std::cmp::Reverse(bytes(&lengths, *index)));
    let in_row = |bytes: Option<u32>| bytes.map_or(12, |bytes| bytes.saturating_add(2));
    let in_page = |bytes: Option<u32>| {
        bytes.filter(|bytes| *bytes <= 255).map_or(POINTER_BYTES, |bytes| bytes + 1)
    };
    for (cost, limit) in [(in_row as fn(Option<u32>) -> u32, ROW_BYTES), (in_page, PAGE_BYTES)] {
        let mut total: u64 =
            (0..columns.len()).map(|index| u64::from(cost(bytes(&lengths, index)))).sum();
        for index in &others {
            let saved = cost(bytes(&lengths, *index)).saturating_sub(cost(None));
            if total > limit.into() && saved > 0 {
                (total, lengths[*index]) = (total - u64::from(saved), None);
            }
        }
    }
    lengths
}

fn sql_type(column: &Column, length: Option<u32>, is_key: bool) -> String {
    let fraction = column.precision.unwrap_or(6).min(6);
    let short = column.length.is_some_and(|length| length <= 16_000);
    match (column.kind, length) {
        (Type::Boolean, _) => "BOOLEAN".into(),
        (Type::Integer, _) => match column.precision {
            Some(..=9) => "INT".into(),
            Some(..=18) | None => "BIGINT".into(),
            Some(digits) => format!("DECIMAL({},0)", digits.min(65)),
        },
        (Type::Decimal, _) => match (column.precision, column.scale.unwrap_or(0)) {
            (Some(digits @ ..=65), scale @ ..=30) => {
                format!("DECIMAL({},{scale})", digits.max(scale))
            }
            (Some(_), 0) => "DECIMAL(65,0)".into(),
            (None, _) if is_key => "DECIMAL(38,0)".into(),
            _ => "DECIMAL(65,30)".into(),
        },
        (Type::Float, _) => "FLOAT".into(),
        (Type::Double, _) => "DOUBLE".into(),
        (Type::Date, _) => "DATE".into(),
        (Type::Time, _) => format!("TIME({fraction})"),
        // TIMESTAMP would end in 2038.
        (Type::Datetime | Type::Timestamp, _) => format!("DATETIME({fraction})"),
        (Type::Json, _) if !is_key => "JSON".into(),
        (Type::Bytes, Some(length)) => format!("VARBINARY({length})"),
        (Type::Bytes, None) => if short { "BLOB" } else { "LONGBLOB" }.into(),
        (_, Some(length)) => format!("VARCHAR({length})"),
        (_, None) => if short { "TEXT" } else { "LONGTEXT" }.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_cannot_carry_other_sql() {
        for text in ["bigint", "DECIMAL(20, 4) unsigned", "varchar(10) collate utf8mb4_bin"] {
            assert!(check_type(text).is_ok(), "{text}");
        }
        for text in ["", "int, x int", "int); DROP TABLE t", "int(1) -- ", "enum('a')", "int(1"] {
            assert!(check_type(text).is_err(), "{text}");
        }
    }
}

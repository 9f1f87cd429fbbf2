//! Builds expressions that format values as text the way Flink does.

use crate::expression::TypedExpr;
use crate::types::SqlType;

/// Each supported pattern field, and the position of its digits in an ISO 8601 time.
const PATTERN_FIELDS: [(&str, u8); 6] =
    [("yyyy", 1), ("MM", 6), ("dd", 9), ("HH", 12), ("mm", 15), ("ss", 18)];

/// Translates a CAST to STRING. Returns `None` if Flink's text depends on something that is not
/// known here.
pub fn cast_to_string(TypedExpr { sql, kind, .. }: &TypedExpr) -> Option<String> {
    let (text, zeros) =
        (format!("CAST({sql} AS TEXT)"), |count: u32| "0".repeat(count.min(38) as usize));
    Some(match *kind {
        SqlType::Text | SqlType::Integer | SqlType::Date | SqlType::Decimal(Some((_, 0))) => text,
        SqlType::Boolean => format!("UPPER({text})"),
        SqlType::Decimal(Some((_, scale))) => format!(
            "CASE INSTR({text}, '.') WHEN 0 THEN {text} || '.{0}' ELSE LEFT({text} || '{0}', INSTR({text}, '.') + {scale}) END",
            zeros(scale)
        ),
        SqlType::Datetime(0) => format!("REPLACE(LEFT({text}, 19), 'T', ' ')"),
        SqlType::Datetime(digits) => format!(
            "CONCAT(REPLACE(LEFT({text}, 19), 'T', ' '), '.', LEFT(SUBSTR({text}, 21) || '{}', {digits}))",
            zeros(digits)
        ),
        _ => return None,
    })
}

/// Translates DATE_FORMAT of a time with no zone. Returns `None` for a pattern with unsupported
/// letters.
pub fn date_format(time: &TypedExpr, pattern: &TypedExpr) -> Option<String> {
    let pattern =
        pattern.sql.strip_prefix('\'')?.strip_suffix('\'').filter(|pattern| !pattern.is_empty())?;
    let part = |run: &[u8]| {
        let run = str::from_utf8(run).ok()?;
        match PATTERN_FIELDS.iter().find(|(letters, _)| *letters == run) {
            Some((_, start)) => {
                Some(format!("SUBSTR(CAST({} AS TEXT), {start}, {})", time.sql, run.len()))
            }
            None if run.contains(|character: char| {
                character.is_ascii_alphabetic() || "'[]{}#".contains(character)
            }) =>
            {
                None
            }
            None => Some(format!("'{run}'")),
        }
    };
    let runs = pattern
        .as_bytes()
        .chunk_by(|a, b| a == b || !(a.is_ascii_alphabetic() || b.is_ascii_alphabetic()));
    let parts = runs.map(part).collect::<Option<Vec<_>>>().filter(|parts| parts.len() <= 20)?;
    matches!(time.kind, SqlType::Datetime(_)).then(|| format!("CONCAT({})", parts.join(", ")))
}

/// Translates CONCAT_WS, which skips NULLs.
pub fn concat_ws(TypedExpr { sql: separator, .. }: &TypedExpr, parts: &[TypedExpr]) -> String {
    let parts: Vec<_> = parts
        .iter()
        .map(|part| format!("COALESCE(CONCAT({separator}, {}), '')", part.sql))
        .collect();
    format!("SUBSTR(CONCAT({}), CHAR_LENGTH({separator}) + 1)", parts.join(", "))
}

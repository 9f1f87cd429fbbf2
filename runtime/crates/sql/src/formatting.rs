//! Expressions that spell values as Flink does.

use crate::expression::Term;
use crate::types::Type;

/// The letters of a date's pattern, and where their digits are in its ISO form.
const PARTS: [(&str, u8); 6] =
    [("yyyy", 1), ("MM", 6), ("dd", 9), ("HH", 12), ("mm", 15), ("ss", 18)];

/// A CAST to STRING. None where Flink's text depends on what is not known here.
pub fn as_text(Term { sql, kind, .. }: &Term) -> Option<String> {
    let (text, zeros) =
        (format!("CAST({sql} AS TEXT)"), |count: u32| "0".repeat(count.min(38) as usize));
    Some(match *kind {
        Type::Text | Type::Integer | Type::Date | Type::Decimal(Some((_, 0))) => text,
        Type::Boolean => format!("UPPER({text})"),
        Type::Decimal(Some((_, scale))) => format!(
            "CASE INSTR({text}, '.') WHEN 0 THEN {text} || '.{0}' ELSE LEFT({text} || '{0}', INSTR({text}, '.') + {scale}) END",
            zeros(scale)
        ),
        Type::Datetime(0) => format!("REPLACE(LEFT({text}, 19), 'T', ' ')"),
        Type::Datetime(digits) => format!(
            "CONCAT(REPLACE(LEFT({text}, 19), 'T', ' '), '.', LEFT(SUBSTR({text}, 21) || '{}', {digits}))",
            zeros(digits)
        ),
        _ => return None,
    })
}

/// DATE_FORMAT of a zoneless time. None for a pattern with other letters.
pub fn formatted(time: &Term, pattern: &Term) -> Option<String> {
    let pattern =
        pattern.sql.strip_prefix('\'')?.strip_suffix('\'').filter(|own| !own.is_empty())?;
    let part = |run: &[u8]| {
        let run = str::from_utf8(run).ok()?;
        match PARTS.iter().find(|(letters, _)| *letters == run) {
            Some((_, start)) => {
                Some(format!("SUBSTR(CAST({} AS TEXT), {start}, {})", time.sql, run.len()))
            }
            None if run
                .contains(|own: char| own.is_ascii_alphabetic() || "'[]{}#".contains(own)) =>
            {
                None
            }
            None => Some(format!("'{run}'")),
        }
    };
    let runs = pattern
        .as_bytes()
        .chunk_by(|a, b| a == b || !(a.is_ascii_alphabetic() || b.is_ascii_alphabetic()));
    let parts = runs.map(part).collect::<Option<Vec<_>>>().filter(|own| own.len() <= 20)?;
    matches!(time.kind, Type::Datetime(_)).then(|| format!("CONCAT({})", parts.join(", ")))
}

/// CONCAT_WS, which leaves out NULLs.
pub fn parted_by(Term { sql: separator, .. }: &Term, parts: &[Term]) -> String {
    let parts: Vec<_> =
        parts.iter().map(|own| format!("COALESCE(CONCAT({separator}, {}), '')", own.sql)).collect();
    format!("SUBSTR(CONCAT({}), CHAR_LENGTH({separator}) + 1)", parts.join(", "))
}

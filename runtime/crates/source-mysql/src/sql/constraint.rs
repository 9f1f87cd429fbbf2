//! Parses the keys and other constraints in a CREATE TABLE or an ALTER TABLE.

use plugin_sdk::TableName;

use super::{StatementContext, Tokens};
use crate::schema::{ForeignKey, ReferentialAction};

/// In a table's definition, and after ADD or DROP, these begin something other than a column.
pub const NON_COLUMN_KEYWORDS: [&str; 12] = [
    "INDEX",
    "KEY",
    "PRIMARY",
    "UNIQUE",
    "FULLTEXT",
    "SPATIAL",
    "VECTOR INDEX",
    "CONSTRAINT",
    "FOREIGN",
    "CHECK",
    "PARTITION",
    "PERIOD FOR",
];

pub enum Constraint {
    PrimaryKey(Vec<String>),
    /// None if it is on a prefix or an expression, and so cannot be the table's key.
    Unique(Option<Vec<String>>),
    ForeignKey(ForeignKey),
    /// A check, a plain index or the like.
    Other,
}

/// Gives None for one that is not understood.
pub fn parse(mut clause: Tokens, table: &TableName, ignores_case: bool) -> Option<Constraint> {
    let mut name = None;
    if clause.consume("CONSTRAINT")
        && !clause.starts_with_any(&["PRIMARY", "UNIQUE", "FOREIGN", "CHECK"])
    {
        name = Some(clause.name()?.to_owned());
    }
    let is_primary = clause.consume("PRIMARY KEY");
    let is_foreign = clause.consume("FOREIGN KEY");
    if !is_primary && !is_foreign && !clause.consume("UNIQUE") {
        return Some(Constraint::Other);
    }
    // With these, MariaDB may do nothing, or keep a hash of the columns in their place.
    (!clause.has_any(&["IF NOT EXISTS", "USING HASH"])).then_some(())?;
    while !clause.starts_with_any(&["("]) {
        clause.skip()?;
    }
    let parts = clause.bracketed()?;
    Some(if is_primary {
        Constraint::PrimaryKey(
            parts.items().map(key_part).map(|part| Some(part?.0)).collect::<Option<_>>()?,
        )
    } else if is_foreign {
        clause.consume("REFERENCES").then_some(())?;
        let key = references(whole_columns(parts)?, &mut clause, table, ignores_case)?;
        clause.0.is_empty().then_some(Constraint::ForeignKey(ForeignKey { name, ..key }))?
    } else {
        Constraint::Unique(whole_columns(parts))
    })
}

/// Parses what follows REFERENCES.
pub fn references(
    columns: Vec<String>,
    clause: &mut Tokens,
    table: &TableName,
    ignores_case: bool,
) -> Option<ForeignKey> {
    // A parent with no schema is in its child's.
    let parent =
        StatementContext { schema: &table.schema, sql_mode: 0, ignores_case }.table(clause)?;
    let parent_columns = whole_columns(clause.bracketed()?)?;
    let mut key = ForeignKey {
        name: None,
        columns,
        parent,
        parent_columns,
        on_delete: None,
        on_update: None,
    };
    // MySQL ignores the actions after a MATCH in some versions.
    (!clause.starts_with_any(&["MATCH"])).then_some(())?;
    loop {
        let action = match () {
            () if clause.consume("ON DELETE") => &mut key.on_delete,
            () if clause.consume("ON UPDATE") => &mut key.on_update,
            () => return Some(key),
        };
        *action = match () {
            () if clause.consume("CASCADE") => Some(ReferentialAction::Cascade),
            () if clause.consume("SET NULL") => Some(ReferentialAction::SetNull),
            () => clause.consume_any(&["RESTRICT", "NO ACTION", "SET DEFAULT"]).then_some(None)?,
        };
    }
}

fn whole_columns(parts: Tokens) -> Option<Vec<String>> {
    let whole = |part| key_part(part).filter(|(_, is_whole)| *is_whole).map(|(name, _)| name);
    parts.items().map(whole).collect()
}

/// The column's name, and whether the index has all of its value.
fn key_part(mut part: Tokens) -> Option<(String, bool)> {
    let name = part.name()?.into();
    let is_whole = part.bracketed().is_none();
    part.consume_any(&["ASC", "DESC"]);
    part.0.is_empty().then_some((name, is_whole))
}

//! Finds what an ALTER TABLE does to the rows. It needs no schema, and passes over what it does not know.

use plugin_sdk::TableName;

use super::constraint::NON_COLUMN_KEYWORDS;
use super::{Statement, StatementContext, Token, Tokens};
use crate::schema::evolve::{AddedColumn, Alteration, ColumnChange};

const ROW_MOVING_CLAUSES: [&str; 11] = [
    "DROP PARTITION",
    "TRUNCATE PARTITION",
    "EXCHANGE PARTITION",
    "REORGANIZE PARTITION",
    "DISCARD PARTITION",
    "IMPORT PARTITION",
    "CONVERT PARTITION",
    "CONVERT TABLE",
    "DISCARD TABLESPACE",
    "IMPORT TABLESPACE",
    "DROP SYSTEM VERSIONING",
];

/// A tool that copies the table loses rows under a new constraint, and values under a renaming that
/// it does not see.
const UNSAFE_ONLINE_CLAUSES: [&str; 8] = [
    "UNIQUE",
    "PRIMARY KEY",
    "SERIAL",
    "CHECK",
    "ENFORCED",
    "REFERENCES",
    "PARTITION",
    "RENAME COLUMN",
];

/// `ignores` is MariaDB's ALTER IGNORE, which drops the rows that a new index has twice.
pub fn parse(
    table: TableName,
    all: Tokens,
    ignores: bool,
    context: StatementContext,
) -> Option<Statement> {
    let is_strict = context.is_strict() && !ignores;
    let mut alteration = Alteration { is_strict, replaces_rows: ignores, ..Alteration::default() };
    let (mut new_name, mut exchanged_with, mut is_unsafe_online) = (None, None, false);
    for mut clause in all.items() {
        // The rows stay the same, and a catch-all partition is often split like this every day.
        let only_splits = clause.consume("REORGANIZE PARTITION") && keeps_every_row(all);
        is_unsafe_online |=
            clause.has_any(&UNSAFE_ONLINE_CLAUSES) && !clause.starts_with_any(&["DROP"]);
        alteration.replaces_rows |= leaves_innodb(clause);
        if only_splits {
            break;
        } else if all.has_any(&ROW_MOVING_CLAUSES) {
            alteration.replaces_rows = true;
            exchanged_with = all.after("TABLE").and_then(|mut rest| context.table(&mut rest));
        } else if clause.consume("RENAME COLUMN") {
            clause.consume("IF EXISTS");
            let from = clause.name().filter(|_| clause.consume("TO"))?.into();
            alteration.changed.push(ColumnChange {
                from,
                to: clause.name()?.into(),
                ..ColumnChange::default()
            });
        } else if clause.consume("RENAME") {
            if !clause.consume_any(&["INDEX", "KEY"]) {
                clause.consume_any(&["TO", "AS", "="]);
                new_name = Some(context.table(&mut clause)?);
            }
        } else if clause.consume("ADD") {
            alteration.added.extend(additions(clause));
        } else if clause.consume("DROP") && !clause.starts_with_any(&NON_COLUMN_KEYWORDS) {
            alteration.dropped.extend(column_name(&mut clause));
        } else if clause.consume("MODIFY") {
            let name = column_name(&mut clause)?;
            alteration.changed.push(change(name.clone(), name, clause));
        } else if clause.consume("CHANGE") {
            let (from, to) = (column_name(&mut clause)?, clause.name()?.into());
            alteration.changed.push(change(from, to, clause));
        } else {
            // This is a table option, or concerns only indexes, defaults or where rows are kept.
            alteration.converts_charset |= clause.has_any(&["CONVERT TO"]);
        }
    }
    if all.has_any(&["SET DEFAULT"]) {
        alteration.sets_default = true;
        alteration.added.iter_mut().for_each(|added| added.has_values = true);
    }
    Some(Statement::Alter {
        table,
        alteration,
        is_unsafe_online,
        clauses: all.0.into(),
        new_name,
        exchanged_with,
    })
}

/// New ranges must cover the old ones, but new lists may leave out values and so drop their rows.
fn keeps_every_row(all: Tokens) -> bool {
    !all.0.windows(2).any(|pair| pair[0].is("VALUES") && pair[1].is("IN"))
}

fn leaves_innodb(clause: Tokens) -> bool {
    let is_option =
        !clause.starts_with_any(&["ADD", "DROP", "MODIFY", "CHANGE", "RENAME", "ALTER"]);
    clause.after("ENGINE").filter(|_| is_option).is_some_and(|mut rest| {
        rest.consume("=");
        !matches!(
            rest.0.first(),
            Some(Token::Word(name) | Token::Name(name) | Token::Text(name))
                if name.eq_ignore_ascii_case("InnoDB")
        )
    })
}

fn column_name(clause: &mut Tokens) -> Option<String> {
    clause.consume("COLUMN");
    clause.consume("IF EXISTS");
    clause.name().map(Into::into)
}

fn additions(mut clause: Tokens) -> Vec<AddedColumn> {
    clause.consume("COLUMN");
    // A column that was there already keeps its values. One that was not is then copied.
    if clause.consume("IF NOT EXISTS") {
        return Vec::new();
    }
    let addition = |mut column: Tokens| {
        let name = (!column.starts_with_any(&NON_COLUMN_KEYWORDS)).then(|| column.name())??.into();
        let has_default = column.after("DEFAULT").is_some_and(|mut rest| !rest.consume("NULL"));
        Some(AddedColumn {
            name,
            has_values: has_default || column.has_any(&["AS", "AUTO_INCREMENT"]),
        })
    };
    clause.bracketed().unwrap_or(clause).items().filter_map(addition).collect()
}

fn change(from: String, to: String, definition: Tokens) -> ColumnChange {
    let floats = ["FLOAT (", "FLOAT4 (", "FLOAT8 (", "REAL (", "DOUBLE (", "DOUBLE PRECISION ("];
    let rewrites = definition.starts_with_any(&floats) || definition.has_any(&["AS"]);
    let is_auto_increment = definition.has_any(&["AUTO_INCREMENT", "SERIAL"]);
    let is_integer = definition.starts_with_any(&[
        "TINYINT",
        "SMALLINT",
        "MEDIUMINT",
        "INT",
        "INTEGER",
        "BIGINT",
    ]);
    let may_clip = definition.starts_with_any(&["DATE", "DATETIME"])
        || (!is_integer && definition.has_any(&["UNSIGNED", "ZEROFILL"]));
    ColumnChange { from, to, retypes: true, rewrites, may_clip, is_auto_increment }
}

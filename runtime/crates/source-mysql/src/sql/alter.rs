//! The clauses of ALTER TABLE.

use plugin_sdk::TableName;

use super::{Context, Statement, Token, Tokens};
use crate::schema::evolve::{Addition, Alteration, Change};

/// After ADD or DROP, these begin something other than a column.
const NO_COLUMN: [&str; 12] = [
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
const MOVE_ROWS: [&str; 11] = [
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
const UNSAFE_ONLINE: [&str; 8] = [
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
pub fn parse(table: TableName, all: Tokens, ignores: bool, context: Context) -> Option<Statement> {
    let is_strict = context.is_strict() && !ignores;
    let mut alteration = Alteration { is_strict, replaces_rows: ignores, ..Alteration::default() };
    let (mut new_name, mut partner, mut is_unsafe_online) = (None, None, false);
    for mut clause in all.items() {
        // It stays the same table, and a partition that takes the rest is split so every day.
        let only_splits = clause.take("REORGANIZE PARTITION") && keeps_every_row(all);
        is_unsafe_online |= clause.has_any(&UNSAFE_ONLINE) && !clause.starts_with_any(&["DROP"]);
        alteration.replaces_rows |= leaves_innodb(clause);
        if only_splits {
            break;
        } else if all.has_any(&MOVE_ROWS) {
            alteration.replaces_rows = true;
            partner = all.after("TABLE").and_then(|mut rest| context.table(&mut rest));
        } else if clause.take("RENAME COLUMN") {
            clause.take("IF EXISTS");
            let from = clause.name().filter(|_| clause.take("TO"))?.into();
            alteration.changed.push(Change {
                from,
                to: clause.name()?.into(),
                ..Change::default()
            });
        } else if clause.take("RENAME") {
            if !clause.take_any(&["INDEX", "KEY"]) {
                clause.take_any(&["TO", "AS", "="]);
                new_name = Some(context.table(&mut clause)?);
            }
        } else if clause.take("ADD") {
            alteration.added.extend(additions(clause));
        } else if clause.take("DROP") && !clause.starts_with_any(&NO_COLUMN) {
            alteration.dropped.extend(column_name(&mut clause));
        } else if clause.take("MODIFY") {
            let name = column_name(&mut clause)?;
            alteration.changed.push(change(name.clone(), name, clause));
        } else if clause.take("CHANGE") {
            let (from, to) = (column_name(&mut clause)?, clause.name()?.into());
            alteration.changed.push(change(from, to, clause));
        } else {
            // Options, and what concerns only indexes, defaults or where rows are kept.
            alteration.converts |= clause.has_any(&["CONVERT TO"]);
        }
    }
    if all.has_any(&["SET DEFAULT"]) {
        alteration.sets_default = true;
        alteration.added.iter_mut().for_each(|own| own.has_values = true);
    }
    let cascades = all.cascades();
    Some(Statement::Alter { table, alteration, is_unsafe_online, cascades, new_name, partner })
}

/// New ranges must cover the old, where new lists may leave values out, and with them their rows.
fn keeps_every_row(all: Tokens) -> bool {
    !all.0.windows(2).any(|pair| pair[0].is("VALUES") && pair[1].is("IN"))
}

fn leaves_innodb(clause: Tokens) -> bool {
    let is_option =
        !clause.starts_with_any(&["ADD", "DROP", "MODIFY", "CHANGE", "RENAME", "ALTER"]);
    clause.after("ENGINE").filter(|_| is_option).is_some_and(|mut rest| {
        rest.take("=");
        !matches!(
            rest.0.first(),
            Some(Token::Word(name) | Token::Name(name) | Token::Text(name))
                if name.eq_ignore_ascii_case("InnoDB")
        )
    })
}

fn column_name(clause: &mut Tokens) -> Option<String> {
    clause.take("COLUMN");
    clause.take("IF EXISTS");
    clause.name().map(Into::into)
}

fn additions(mut clause: Tokens) -> Vec<Addition> {
    clause.take("COLUMN");
    // A column that was there already keeps its values. One that was not is then copied.
    if clause.take("IF NOT EXISTS") {
        return Vec::new();
    }
    let addition = |mut own: Tokens| {
        let name = (!own.starts_with_any(&NO_COLUMN)).then(|| own.name())??.into();
        let has_default = own.after("DEFAULT").is_some_and(|mut rest| !rest.take("NULL"));
        Some(Addition { name, has_values: has_default || own.has_any(&["AS", "AUTO_INCREMENT"]) })
    };
    clause.bracketed().unwrap_or(clause).items().filter_map(addition).collect()
}

fn change(from: String, to: String, definition: Tokens) -> Change {
    let floats = ["FLOAT (", "FLOAT4 (", "FLOAT8 (", "REAL (", "DOUBLE (", "DOUBLE PRECISION ("];
    let rewrites = definition.starts_with_any(&floats) || definition.has_any(&["AS"]);
    let counts = definition.has_any(&["AUTO_INCREMENT", "SERIAL"]);
    let is_whole = definition.starts_with_any(&[
        "TINYINT",
        "SMALLINT",
        "MEDIUMINT",
        "INT",
        "INTEGER",
        "BIGINT",
    ]);
    let may_clip = definition.starts_with_any(&["DATE", "DATETIME"])
        || (!is_whole && definition.has_any(&["UNSIGNED", "ZEROFILL"]));
    Change { from, to, retypes: true, rewrites, may_clip, counts }
}

//! Derives a table's definition just after a DDL statement.
//!
//! The dictionary has only the present definition. That is used if it is what the statement leads
//! to. If more DDL has followed, the definition is derived from the statement's text.

use crate::column::{ColumnDefinition, OracleType};
use crate::redo::ddl::Alteration;
use crate::redo::declare::{DeclaredColumn, declared};
use crate::table::TableDefinition;

/// No `COL n` has this number, so redo that needs the real one makes the table be copied again.
const UNKNOWN_POSITION: usize = 0;
/// How Oracle's name for a column that is set unused begins.
const UNUSED_PREFIX: &str = "SYS_C";

/// Whether rows that were read under one definition fit the other.
pub fn is_same(one: &TableDefinition, other: &TableDefinition) -> bool {
    let identity = |table: &TableDefinition| {
        (table.name(), table.object_id, table.primary_key.clone(), table.key_deferrable)
    };
    identity(one) == identity(other) && one.columns == other.columns
}

pub fn has_unknown_position(table: &TableDefinition) -> bool {
    table.columns.iter().any(|column| column.segment_column_id == Some(UNKNOWN_POSITION))
}

/// Adds the partition ids of `old` to `new`.
pub fn with_ids(mut new: TableDefinition, old: &TableDefinition) -> TableDefinition {
    new.partition_ids.extend(&old.partition_ids);
    new.partition_ids.sort_unstable();
    new.partition_ids.dedup();
    new
}

/// Gives a stored definition the defaults that it was stored without.
pub fn with_defaults(mut known: TableDefinition, present: &TableDefinition) -> TableDefinition {
    for column in known.columns.iter_mut().filter(|column| column.default_length.is_none()) {
        let same = present.columns.iter().find(|other| other.column_name == column.column_name);
        column.default_length = same.and_then(|same| same.default_length);
    }
    known
}

pub fn after_ddl(
    old: &TableDefinition,
    sql: &str,
    alterations: &[Alteration],
    present: Option<&TableDefinition>,
) -> TableDefinition {
    let mut new = old.clone();
    alterations.iter().for_each(|alteration| alter(&mut new, alteration));
    declared(sql).iter().for_each(|column| declare(&mut new, column, present));
    let Some(present) = present else { return new };
    let captured = |table: &TableDefinition| -> Vec<ColumnDefinition> {
        table.columns.iter().filter(|column| column.is_captured()).cloned().collect()
    };
    let (derived, real) = (captured(&new), captured(present));
    let fits = |(derived, real): (&ColumnDefinition, &ColumnDefinition)| {
        derived.column_name == real.column_name
            && derived.kind() == real.kind()
            && [Some(UNKNOWN_POSITION), real.segment_column_id].contains(&derived.segment_column_id)
    };
    let unused =
        |table: &TableDefinition| table.columns.iter().filter(|column| is_unused(column)).count();
    if derived.len() == real.len()
        && derived.iter().zip(&real).all(fits)
        && unused(&new) == unused(present)
    {
        let last =
            new.columns.iter().chain(&real).filter_map(|column| column.segment_column_id).max();
        new = TableDefinition { table_name: new.table_name, ..present.clone() };
        // A hidden column behind all that are known may be from later DDL.
        for column in new.columns.iter_mut().filter(|column| column.segment_column_id > last) {
            column.segment_column_id = Some(UNKNOWN_POSITION);
        }
    }
    with_ids(with_ids(new, old), present)
}

fn alter(table: &mut TableDefinition, alteration: &Alteration) {
    match alteration {
        Alteration::RenameTable(name) => table.table_name.clone_from(name),
        Alteration::RenameColumn { from, to } => {
            let names = table.columns.iter_mut().map(|column| &mut column.column_name);
            let mut names: Vec<&mut String> = names.chain(&mut table.primary_key).collect();
            if !names.iter().any(|name| *name == to) {
                names.iter_mut().filter(|name| **name == from).for_each(|name| name.clone_from(to));
            }
        }
        Alteration::RemoveColumns { names, moves_others } => {
            if table.primary_key.iter().any(|name| names.contains(name)) {
                table.primary_key.clear();
            }
            for column in
                table.columns.iter_mut().filter(|column| names.contains(&column.column_name))
            {
                column.column_name = format!("{UNUSED_PREFIX}_{}$", column.column_name);
                (column.hidden_column, column.user_generated) =
                    (Some("YES".into()), Some("NO".into()));
            }
            // Dropping one column drops all unused ones too.
            if *moves_others {
                drop_unused(&mut table.columns);
            }
        }
        Alteration::AddWithValues(_) | Alteration::DropTable => {}
    }
}

fn is_unused(column: &ColumnDefinition) -> bool {
    !column.is_captured() && column.column_name.starts_with(UNUSED_PREFIX)
}

fn drop_unused(columns: &mut Vec<ColumnDefinition>) {
    let dropped: Vec<ColumnDefinition> =
        columns.extract_if(.., |column| is_unused(column)).collect();
    let is_plain = dropped.iter().all(|column| {
        column.segment_column_id != Some(UNKNOWN_POSITION) && !has_hidden_columns(column)
    });
    for position in columns.iter_mut().filter_map(|column| column.segment_column_id.as_mut()) {
        let before =
            dropped.iter().flat_map(|gone| gone.segment_column_id).filter(|at| at < position);
        *position = if is_plain { *position - before.count() } else { UNKNOWN_POSITION };
    }
}

fn has_hidden_columns(column: &ColumnDefinition) -> bool {
    matches!(column.kind(), OracleType::Xml | OracleType::Other)
}

fn declare(
    table: &mut TableDefinition,
    declared: &DeclaredColumn,
    present: Option<&TableDefinition>,
) {
    let is_named = |column: &&ColumnDefinition| column.column_name == declared.name;
    let known = table.columns.iter().position(|column| is_named(&column));
    let real = present.and_then(|present| present.columns.iter().find(is_named));
    let typed = declared.data_type.as_ref().map(|data_type| typed(declared, data_type));
    match (known, typed) {
        (Some(index), Some(typed)) if !declared.is_new => {
            let old = &table.columns[index];
            let (nullable, virtual_column) = (old.nullable.clone(), old.virtual_column.clone());
            let (segment_column_id, default_length) = (old.segment_column_id, old.default_length);
            table.columns[index] = ColumnDefinition {
                nullable,
                virtual_column,
                segment_column_id,
                default_length,
                ..typed
            };
        }
        (None, typed) if declared.is_new => {
            let Some(mut column) = typed.or_else(|| real.cloned()) else { return };
            let has_moved = |old: &ColumnDefinition| {
                let same = |other: &ColumnDefinition| {
                    (&other.column_name, other.segment_column_id)
                        == (&old.column_name, old.segment_column_id)
                };
                !present.is_some_and(|present| present.columns.iter().any(same))
            };
            let positions = || table.columns.iter().filter_map(|other| other.segment_column_id);
            let is_long = ColumnDefinition::is_long;
            // A default may bring a hidden column before it, and a LONG is always stored last.
            let (has_long, next) =
                (table.columns.iter().any(is_long), positions().max().unwrap_or(0) + 1);
            let is_next = !declared.has_default
                && !has_hidden_columns(&column)
                && positions().all(|at| at != UNKNOWN_POSITION);
            column.segment_column_id = match real {
                _ if column.is_virtual() => None,
                _ if has_long => Some(UNKNOWN_POSITION),
                _ if is_next => Some(next),
                Some(real) if !table.columns.iter().any(has_moved) => real.segment_column_id,
                _ => Some(UNKNOWN_POSITION),
            };
            for long in
                table.columns.iter_mut().filter(|other| is_long(other) && !column.is_virtual())
            {
                long.segment_column_id = Some(UNKNOWN_POSITION);
            }
            let skipped = next..column.segment_column_id.unwrap_or(0);
            let is_skipped = |hidden: &&ColumnDefinition| {
                !hidden.is_captured()
                    && hidden.segment_column_id.is_some_and(|at| skipped.contains(&at))
            };
            table.columns.extend(
                present.iter().flat_map(|present| &present.columns).filter(is_skipped).cloned(),
            );
            table.columns.push(column);
        }
        _ => {}
    }
}

fn typed(declared: &DeclaredColumn, data_type: &str) -> ColumnDefinition {
    let mut column = ColumnDefinition {
        column_name: declared.name.clone(),
        data_type: data_type.into(),
        virtual_column: declared.is_virtual.then(|| "YES".into()),
        default_length: declared.has_default.then_some(1),
        ..ColumnDefinition::default()
    };
    match column.kind() {
        OracleType::Number => (column.data_precision, column.data_scale) = declared.size,
        _ => (column.data_length, column.char_length) = (declared.size.0, declared.size.0),
    }
    column
}

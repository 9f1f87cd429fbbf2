//! Adds columns and constraints to a schema, as both CREATE TABLE and ALTER TABLE do.

use crate::schema::{
    ColumnDefinition, ColumnType, ForeignKey, StringStorage, TableDefinition, TableSchema,
};
use crate::sql::column::ParsedColumn;
use crate::sql::constraint::Constraint;

/// A schema in the making. Constraints come last, as they may name any of the columns.
pub struct Draft {
    pub schema: TableSchema,
    pub constraints: Vec<Constraint>,
}

impl Draft {
    /// Takes note of all but the column's place, and gives its definition.
    pub fn take(&mut self, column: ParsedColumn) -> ColumnDefinition {
        let (name, schema) = (&column.definition.name, &mut self.schema);
        if column.is_auto_increment {
            schema.definition.auto_increment = Some(name.clone());
        }
        schema.generated.extend(column.inputs.map(|inputs| (name.clone(), inputs)));
        self.constraints.extend(column.constraints);
        column.definition
    }

    /// `may_change_key` says that, with no primary key, another index may now stand in for one.
    pub fn finish(self, may_change_key: bool) -> Option<TableSchema> {
        let Self { mut schema, constraints } = self;
        let (had_unique_index, mut unique) = (schema.may_have_unique_index, Vec::new());
        for constraint in constraints {
            match constraint {
                Constraint::PrimaryKey(columns) => {
                    schema.definition.key = spelt_as_defined(&columns, &schema.definition)?;
                    schema.has_primary_key = true;
                }
                Constraint::Unique(columns) => unique.push(columns),
                Constraint::ForeignKey(key) if schema.is_innodb => {
                    let columns = spelt_as_defined(&key.columns, &schema.definition)?;
                    schema.foreign_keys.push(ForeignKey { columns, ..key });
                }
                Constraint::ForeignKey(_) | Constraint::Other => {}
            }
        }
        schema.may_have_unique_index |= !unique.is_empty();
        let TableDefinition { columns, key, .. } = &mut schema.definition;
        if schema.has_primary_key {
            columns
                .iter_mut()
                .filter(|column| key.contains(&column.name))
                .for_each(|column| column.nullable = false);
        } else if !had_unique_index {
            schema.definition.key = implicit_key(unique, &schema.definition)?;
        } else if may_change_key || !unique.is_empty() {
            return None;
        }
        (!schema.definition.columns.is_empty()).then_some(schema)
    }
}

/// With no primary key, the server takes the first unique index that has no NULL for one.
fn implicit_key(unique: Vec<Option<Vec<String>>>, table: &TableDefinition) -> Option<Vec<String>> {
    for names in unique {
        // A prefix that is as long as its column counts as the whole.
        let names = spelt_as_defined(&names?, table)?;
        let columns = || names.iter().filter_map(|name| table.column(name));
        // MariaDB hashes a key that is too long for an index.
        let may_be_hashed = columns().any(|column| match column.kind {
            ColumnType::Text { form, length, .. } | ColumnType::Bytes { form, length } => {
                form == StringStorage::Large || length > 255
            }
            _ => false,
        });
        if columns().all(|column| !column.nullable) {
            return (!may_be_hashed).then_some(names);
        }
    }
    Some(Vec::new())
}

fn spelt_as_defined(names: &[String], table: &TableDefinition) -> Option<Vec<String>> {
    names.iter().map(|name| Some(table.columns[table.position(name)?].name.clone())).collect()
}

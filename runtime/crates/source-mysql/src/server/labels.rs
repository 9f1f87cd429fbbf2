//! Reads from a table's rows the labels that the catalog cannot spell.

use anyhow::Result;
use cdc_mysql_client::quote_identifier;
use plugin_sdk::TableName;

use super::Session;
use super::catalog::quote_table;
use crate::schema::{ColumnType, TableDefinition};

/// A doubtful label that no row has stays doubtful. Finding that out reads the whole table.
pub fn resolve_doubtful(
    session: &mut Session,
    name: &TableName,
    table: &mut TableDefinition,
) -> Result<()> {
    for column in &mut table.columns {
        let (quoted, is_set) =
            (quote_identifier(&column.name), matches!(column.kind, ColumnType::Set { .. }));
        for index in std::mem::take(&mut column.doubtful_labels) {
            let bit = 1_u64.unbounded_shl(index.try_into()?);
            let (label, condition) = match is_set {
                true => (
                    format!(
                        "SUBSTRING_INDEX(SUBSTRING_INDEX({quoted}, ',', BIT_COUNT({quoted} & {}) + 1), ',', -1)",
                        bit.wrapping_sub(1)
                    ),
                    format!("{quoted} & {bit}"),
                ),
                false => (quoted.clone(), format!("{quoted} = {}", index + 1)),
            };
            let (query, mut found) = (
                format!("SELECT {label} FROM {} WHERE {condition} LIMIT 1", quote_table(name)),
                None,
            );
            session.each_row(&query, |row| {
                found = row.get_opt::<String, _>(0).and_then(Result::ok);
                Ok(())
            })?;
            match found.zip(column.labels.get_mut(index)) {
                Some((found, label)) => *label = found,
                None => column.doubtful_labels.push(index),
            }
        }
    }
    Ok(())
}

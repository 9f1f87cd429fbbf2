//! Defines the error for a change that cannot be delivered.

use cdc_core::RESYNC;
use plugin_sdk::TableName;

use crate::table::CapturedTable;

#[derive(Debug, thiserror::Error)]
#[error("{cause}. To get past this change, {RESYNC}")]
pub struct Undeliverable {
    pub table: TableName,
    /// Begins with the table and the SCN.
    pub cause: String,
}

pub fn undeliverable(table: &CapturedTable, scn: u64, cause: &anyhow::Error) -> anyhow::Error {
    let table = table.shape.name.clone();
    Undeliverable { cause: format!("{table} at SCN {scn}: {cause:#}"), table }.into()
}

//! Defines the error for a change whose values neither the redo nor a query can give for certain.

use cdc_core::RESYNC;
use plugin_sdk::TableName;

use crate::table::CapturedTable;

#[derive(Debug, thiserror::Error)]
#[error("{cause}. To get past this change, {RESYNC}")]
pub struct UnreadableChange {
    pub table: TableName,
    /// Begins with the table and the SCN.
    pub cause: String,
}

pub fn unreadable_change(table: &CapturedTable, scn: u64, cause: &anyhow::Error) -> anyhow::Error {
    let table = table.shape.name.clone();
    UnreadableChange { cause: format!("{table} at SCN {scn}: {cause:#}"), table }.into()
}

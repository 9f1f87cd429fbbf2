//! The error for a change that cannot be delivered.

use std::fmt;

use cdc_core::RESYNC;
use plugin_sdk::TableName;

use crate::table::Table;

#[derive(Debug)]
pub struct Undeliverable {
    pub table: TableName,
    /// With the table and the SCN.
    pub cause: String,
}

impl fmt::Display for Undeliverable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. To get past this change, {RESYNC}", self.cause)
    }
}

impl std::error::Error for Undeliverable {}

pub fn stop(table: &Table, scn: u64, cause: &anyhow::Error) -> anyhow::Error {
    let table = table.shape.name.clone();
    Undeliverable { cause: format!("{table} at SCN {scn}: {cause:#}"), table }.into()
}

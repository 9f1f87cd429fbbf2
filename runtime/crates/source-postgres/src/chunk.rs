//! Reads one snapshot chunk, less the rows that the WAL has just sent.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use cdc_postgres_client::{quote_identifier, text_literal};
use cdc_source_kit::snapshot::{ChunkReader, RowSender};
use plugin_sdk::TableName;

use crate::position::Lsn;
use crate::row::{Cell, RowEncoder};
use crate::session::Session;
use crate::visibility::Visibility;

/// A chunk may need a sort before its first row.
const ROW_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Chunk {
    pub table: RowEncoder,
    pub last_key: Option<Vec<String>>,
    pub rows: u32,
    /// The keys of the rows that the WAL has sent, and that the view has as they were before.
    pub changed_keys: HashSet<String>,
    /// What the view has seen, all of which commits before the offset.
    pub view: (Visibility, Lsn),
}

impl Chunk {
    fn query(&self) -> String {
        let RowEncoder { name, definition, .. } = &self.table;
        let columns =
            Vec::from_iter(definition.columns.iter().map(|column| quote_identifier(&column.name)));
        let mut query = format!("SELECT {} FROM {}", columns.join(", "), definition.sql_name(name));
        let key =
            Vec::from_iter(definition.key.iter().map(|column| quote_identifier(column))).join(", ");
        if let Some(last_key) = &self.last_key {
            let values = Vec::from_iter(last_key.iter().map(|value| text_literal(value)));
            query += &format!(" WHERE ({key}) > ({})", values.join(", "));
        }
        if !key.is_empty() {
            query += &format!(" ORDER BY {key} LIMIT {}", self.rows);
        }
        query
    }
}

impl ChunkReader for Chunk {
    type Connection = Session;

    fn table(&self) -> &TableName {
        &self.table.name
    }

    fn read(&self, session: &mut Session, rows: &mut RowSender) -> Result<()> {
        let (table, query, mut json) = (&self.table, self.query(), String::new());
        let on_row = |values: &[Option<&str>]| {
            let cells = Vec::from_iter(values.iter().copied().map(Cell::from));
            let is_sent =
                !self.changed_keys.is_empty() && self.changed_keys.contains(&table.key_of(&cells)?);
            json.clear();
            table.write_row(&cells, &mut json)?;
            let key = table.key.iter().map(|index| values[*index].unwrap_or_default());
            rows.push((!is_sent).then_some(&json), key)
        };
        session.with_timeout(Some(ROW_TIMEOUT), |session| {
            session.block_on(async |connection| connection.each_row(&query, on_row).await)
        })?;
        session.run("COMMIT")
    }
}

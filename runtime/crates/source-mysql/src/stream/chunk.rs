//! Reads one snapshot chunk, less the rows that the binlog has just sent.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use cdc_source_kit::snapshot::{ChunkReader, RowSender};
use plugin_sdk::TableName;

use crate::schema::split_values;
use crate::server::Session;
use crate::server::table_checks::{MAX_KEYLESS_LOCKED_ROWS, too_large_to_lock};
use crate::server::table_query::{BufferedRows, TableQuery};

/// A query of a table that is not transactional holds back its writers, so it is kept short.
const LOCKED_ROWS: u32 = 2_000;

pub struct Chunk {
    pub query: TableQuery,
    /// The keys of the rows that the binlog has sent.
    pub changed_keys: HashSet<String>,
    pub rows: u32,
    /// The rows of a table that has no read views. They were read before the binlog was.
    pub buffered: Option<BufferedRows>,
}

impl ChunkReader for Chunk {
    type Connection = Session;

    fn table(&self) -> &TableName {
        &self.query.table.name
    }

    fn read(&self, session: &mut Session, rows: &mut RowSender) -> Result<()> {
        let (table, has_changes) = (&self.query.table, !self.changed_keys.is_empty());
        let is_sent = |values: &str| {
            has_changes && self.changed_keys.contains(&table.identity(split_values(values)))
        };
        if let Some(buffered) = &self.buffered {
            session.end_view()?;
            return buffered.for_each(|values, last_key| {
                let mut json = String::new();
                table.write_values(&split_values(values).collect::<Vec<_>>(), &mut json)?;
                rows.push((!is_sent(values)).then_some(&json), split_values(last_key))
            });
        }
        let limit = (!table.definition.key.is_empty()).then_some(self.rows);
        self.query.run(session, (limit, has_changes), |row| {
            rows.push(
                (!is_sent(row.values)).then_some(row.json),
                row.last_key.iter().map(String::as_str),
            )
        })?;
        session.end_view()
    }
}

/// Reads a chunk of a table that is not transactional.
pub fn read_at_once(
    query: &mut TableQuery,
    rows: u32,
    session: &mut Session,
    folder: &Path,
) -> Result<BufferedRows> {
    let mut buffered = BufferedRows::new(folder);
    if query.table.definition.key.is_empty() {
        query.run(session, (Some(MAX_KEYLESS_LOCKED_ROWS + 1), true), |row| buffered.push(row))?;
        ensure!(
            buffered.count <= MAX_KEYLESS_LOCKED_ROWS.into(),
            too_large_to_lock(&query.table.name.to_string())
        );
        return Ok(buffered);
    }
    for first in (0..rows).step_by(LOCKED_ROWS as usize) {
        if buffered.count < first.into() {
            break;
        }
        query
            .run(session, (Some(LOCKED_ROWS.min(rows - first)), true), |row| buffered.push(row))?;
        query.go_on_after(buffered.last_key.as_ref());
    }
    Ok(buffered)
}

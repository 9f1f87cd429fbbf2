//! Copies a store or parts of it, and replaces one store with another.

use std::collections::BTreeSet;
use std::fs::{self, File};

use anyhow::{Context, Result};
use cdc_core::event::SourceNotes;
use plugin_sdk::TableName;
use redb::{
    Key, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError,
    TableHandle, Value,
};

use crate::backlog::{self, BATCHES, NOTES, PIECES};
use crate::store::{FILE, META, STATE_PREFIX};
use crate::{Checkpoint, Store};

/// What a backfill makes a store forget, so that some tables are read again.
pub struct Reset<'r> {
    /// They lose their state.
    pub transforms: &'r BTreeSet<String>,
    /// Their events leave the backlog.
    pub tables: &'r BTreeSet<TableName>,
    /// They replace the source's notes of the same keys.
    pub notes: SourceNotes,
}

impl Store {
    /// Fills an empty store with this one's contents as of one moment, less the state of the
    /// transforms in `except` and what the sinks have recorded.
    pub fn copy_to(&self, copy: &Self, except: &BTreeSet<String>) -> Result<()> {
        let all = self.database.begin_read()?;
        copy.copy_table(&all, META)?;
        copy.copy_table(&all, BATCHES)?;
        copy.copy_table(&all, PIECES)?;
        copy.copy_table(&all, NOTES)?;
        copy.copy_tables(&all, |name| {
            name.strip_prefix(STATE_PREFIX).is_some_and(|transform| !except.contains(transform))
        })
    }

    pub(super) fn copy_tables(
        &self,
        from: &ReadTransaction,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let mut tables = from.list_tables()?.filter(|table| is_wanted(table.name()));
        tables.try_for_each(|table| {
            self.copy_table(from, TableDefinition::<&[u8], &[u8]>::new(table.name()))
        })
    }

    fn copy_table<K: Key + 'static, V: Value + 'static>(
        &self,
        from: &ReadTransaction,
        definition: TableDefinition<K, V>,
    ) -> Result<()> {
        let entries = match from.open_table(definition) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(()),
            table => table?,
        };
        self.write(|transaction| {
            let mut table = transaction.open_table(definition)?;
            entries.iter()?.try_for_each(|entry| {
                let (key, value) = entry?;
                Ok(table.insert(key.value(), value.value()).map(drop)?)
            })
        })
    }

    /// Applies the reset and stores the checkpoint, in one transaction.
    pub fn reset(&self, reset: &Reset, checkpoint: &Checkpoint) -> Result<()> {
        self.write(|transaction| {
            for name in reset.transforms.iter().map(|name| format!("{STATE_PREFIX}{name}")) {
                transaction.delete_table(TableDefinition::<&[u8], &[u8]>::new(&name))?;
            }
            backlog::remove_tables(transaction, reset.tables)?;
            let mut notes = transaction.open_table(NOTES)?;
            for (key, value) in &reset.notes {
                notes.insert(&**key, &**value)?;
            }
            Self::put_in(transaction, "checkpoint", checkpoint)
        })
    }

    /// Atomically puts this store in the place of `old`, and keeps what the sinks have recorded there.
    pub fn replace(self, old: &Self) -> Result<Self> {
        let path = old.folder.join(FILE);
        fs::rename(self.folder.join(FILE), &path)
            .and_then(|()| File::open(&old.folder)?.sync_all())
            .with_context(|| format!("cannot replace {}", path.display()))?;
        Ok(Self { folder: old.folder.clone(), targets: old.targets.clone(), ..self })
    }
}

//! Copies a store or parts of it, and replaces one store with another.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use cdc_core::event::SourceNotes;
use redb::{
    Key, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError,
    TableHandle, Value,
};

use crate::Store;
use crate::backlog::{BATCHES, NOTES, PIECES};
use crate::store::{FILE, META, SHAPE_PREFIX, STATE_PREFIX, WRITTEN_PREFIX};

impl Store {
    /// Fills an empty store with this one's contents as of one moment.
    pub fn copy_to(&self, copy: &Self) -> Result<()> {
        let all = self.database.begin_read()?;
        copy.copy_table(&all, META)?;
        copy.copy_table(&all, BATCHES)?;
        copy.copy_table(&all, PIECES)?;
        copy.copy_table(&all, NOTES)?;
        copy.copy_tables(&all, STATE_PREFIX)?;
        copy.copy_tables(&all, WRITTEN_PREFIX)
    }

    fn copy_tables(&self, from: &ReadTransaction, prefix: &str) -> Result<()> {
        let mut tables = from.list_tables()?.filter(|table| table.name().starts_with(prefix));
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

    /// Drops these transforms' state, and replaces these of the source's notes.
    pub fn reset_transforms(&self, transforms: &[&str], notes: &SourceNotes) -> Result<()> {
        self.write(|transaction| {
            for name in transforms.iter().map(|transform| format!("{STATE_PREFIX}{transform}")) {
                transaction.delete_table(TableDefinition::<&[u8], &[u8]>::new(&name))?;
            }
            let mut table = transaction.open_table(NOTES)?;
            notes
                .iter()
                .try_for_each(|(key, value)| Ok(table.insert(&**key, &**value).map(drop)?))
        })
    }

    /// Takes over what `other` knows of the targets: the shapes that they were made to fit, and
    /// the keys that were written to them.
    pub fn inherit_targets(&self, other: &Self) -> Result<()> {
        let from = other.database.begin_read()?;
        let is_about_targets =
            |key: &str| key.starts_with(SHAPE_PREFIX) || key.starts_with(WRITTEN_PREFIX);
        self.write(|transaction| {
            for table in transaction.list_tables()?.collect::<Vec<_>>() {
                if table.name().starts_with(WRITTEN_PREFIX) {
                    transaction.delete_table(table)?;
                }
            }
            let mut table = transaction.open_table(META)?;
            for entry in from.open_table(META)?.iter()? {
                let (key, value) = entry?;
                if is_about_targets(key.value()) {
                    table.insert(key.value(), value.value())?;
                }
            }
            Ok(())
        })?;
        self.copy_tables(&from, WRITTEN_PREFIX)
    }

    /// Atomically replaces the store in `folder` with this one.
    pub fn move_to(self, folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        fs::rename(self.folder.join(FILE), &path)
            .and_then(|()| File::open(folder)?.sync_all())
            .with_context(|| format!("cannot replace {}", path.display()))?;
        Ok(Self { folder: folder.into(), ..self })
    }
}

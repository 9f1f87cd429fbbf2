//! Copies of a store, and one store taking another's place.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use redb::{
    Key, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError,
    TableHandle, Value,
};

use super::Store;
use super::backlog::{BATCHES, NOTES, PIECES, PLAIN_PIECES};
use super::store::{FILE, META, SHAPE_PREFIX, STATE_PREFIX};
use crate::event::Notes;

impl Store {
    /// Fills an empty store with this one's contents as of one moment.
    pub fn copy_to(&self, copy: &Self) -> Result<()> {
        let all = self.database.begin_read()?;
        copy.fill(&all, META)?;
        copy.fill(&all, BATCHES)?;
        copy.fill(&all, PIECES)?;
        copy.fill(&all, PLAIN_PIECES)?;
        copy.fill(&all, NOTES)?;
        for table in all.list_tables()?.filter(|own| own.name().starts_with(STATE_PREFIX)) {
            copy.fill(&all, TableDefinition::<&[u8], &[u8]>::new(table.name()))?;
        }
        Ok(())
    }

    fn fill<K: Key + 'static, V: Value + 'static>(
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
    pub fn forget(&self, transforms: &[&str], notes: &Notes) -> Result<()> {
        self.write(|transaction| {
            for name in transforms.iter().map(|own| format!("{STATE_PREFIX}{own}")) {
                transaction.delete_table(TableDefinition::<&[u8], &[u8]>::new(&name))?;
            }
            let mut table = transaction.open_table(NOTES)?;
            notes
                .iter()
                .try_for_each(|(key, value)| Ok(table.insert(&**key, &**value).map(drop)?))
        })
    }

    /// Takes over what `other` knows of the shapes that the targets were made to fit.
    pub fn inherit_shapes(&self, other: &Self) -> Result<()> {
        let Some(entries) = other.table(META)? else { return Ok(()) };
        self.write(|transaction| {
            let mut table = transaction.open_table(META)?;
            for entry in entries.iter()? {
                let (key, value) = entry?;
                if key.value().starts_with(SHAPE_PREFIX) {
                    table.insert(key.value(), value.value())?;
                }
            }
            Ok(())
        })
    }

    /// Takes the place of the store in `folder`, at one stroke.
    pub fn move_to(self, folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        fs::rename(self.folder.join(FILE), &path)
            .and_then(|()| File::open(folder)?.sync_all())
            .with_context(|| format!("cannot replace {}", path.display()))?;
        Ok(Self { folder: folder.into(), ..self })
    }
}

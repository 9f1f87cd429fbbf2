//! Copies a store or parts of it, and replaces one store with another.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc_core::event::SourceNotes;
use plugin_sdk::TableName;
use redb::{Key, ReadOnlyTable, ReadableTable, TableDefinition, Value};

use crate::backlog::{self, BATCHES, NOTES, PIECES};
use crate::database::{StoreFile, open_table};
use crate::map::LISTS;
use crate::store::{FILE, META, STATE_PREFIX};
use crate::{Checkpoint, Store, Transaction};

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
        let is_wanted =
            |name: &str| name.strip_prefix(STATE_PREFIX).is_none_or(|name| !except.contains(name));
        let read = self.file.catalog.read(&self.file.database, |all, runs_of| {
            let mut maps = Vec::new();
            for list in open_table(all, LISTS)?
                .as_ref()
                .map(ReadableTable::iter)
                .transpose()?
                .into_iter()
                .flatten()
            {
                let name = list?.0.value().to_owned();
                maps.extend(is_wanted(&name).then_some((runs_of(&name)?, name)));
            }
            let tables = (
                open_table(all, META)?,
                open_table(all, BATCHES)?,
                open_table(all, PIECES)?,
                open_table(all, NOTES)?,
            );
            Ok((maps, tables))
        });
        let (maps, (meta, batches, pieces, notes)) =
            read.map_err(|error| self.file.explain("read", error))?;
        copy.write(|transaction| {
            copy_table(meta, META, transaction)?;
            copy_table(batches, BATCHES, transaction)?;
            copy_table(pieces, PIECES, transaction)?;
            copy_table(notes, NOTES, transaction)?;
            maps.into_iter().try_for_each(|(runs, name)| transaction.copy_map(&name, runs))
        })
    }

    /// Applies the reset and stores the checkpoint, in one transaction.
    pub fn reset(&self, reset: &Reset, checkpoint: &Checkpoint) -> Result<()> {
        self.write(|transaction| {
            for name in reset.transforms.iter().map(|name| format!("{STATE_PREFIX}{name}")) {
                transaction.delete_map(&name)?;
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
    /// Neither may be written to again. A crash leaves `old` whole or replaced, but this one damaged.
    pub fn replace(self, old: &Self) -> Result<Self> {
        self.merger.stop();
        old.merger.stop();
        self.sync()?;
        let (folder, path) = (old.folder.clone(), old.folder.join(FILE));
        let replace = || {
            self.file.catalog.files.move_all_to(&old.file.catalog.files)?;
            fs::rename(self.folder.join(FILE), &path)?;
            anyhow::Ok(File::open(&folder)?.sync_all()?)
        };
        replace().with_context(|| format!("cannot replace {}", path.display()))?;
        let file = Arc::new(StoreFile::new(self.file.database.clone(), &folder, FILE));
        file.load_maps()?;
        Ok(Self { file, merger: Arc::default(), folder, targets: old.targets.clone() })
    }
}

fn copy_table<K: Key + 'static, V: Value + 'static>(
    from: Option<ReadOnlyTable<K, V>>,
    definition: TableDefinition<K, V>,
    transaction: &Transaction,
) -> Result<()> {
    let Some(from) = from else { return Ok(()) };
    let mut table = transaction.open_table(definition)?;
    from.iter()?.try_for_each(|entry| {
        let (key, value) = entry?;
        Ok(table.insert(key.value(), value.value()).map(drop)?)
    })
}

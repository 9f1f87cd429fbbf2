//! Opens the store for what the sinks record of their targets. It is a file of its own, so that a
//! backfill can replace the rest of the state at one stroke.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use redb::{ReadableDatabase, ReadableTable, TableHandle, WriteTransaction};

use crate::Store;
use crate::store::META;

const FILE: &str = "targets.redb";
pub(super) const JOURNAL_PREFIX: &str = "journal/";
pub(super) const SHAPE_PREFIX: &str = "shape/";
/// Begins the names of the entries and tables that hold the keys which sinks have written.
pub const WRITTEN_PREFIX: &str = "written/";

impl Store {
    /// Its unsynced writes become durable with this store's next checkpoint.
    pub fn targets(&self) -> Result<Self> {
        let mut targets = self.targets.lock();
        let opened = targets.take().map_or_else(|| Self::open_file(&self.folder, FILE), Ok)?;
        Ok(targets.insert(opened).clone())
    }

    /// Gives `copy` what this store's sinks have recorded, as of one moment.
    pub fn copy_targets_to(&self, copy: &Self) -> Result<()> {
        self.targets()?.copy_target_entries(&copy.targets()?)
    }

    /// A new store knows nothing of an earlier one's targets.
    pub(super) fn remove_targets(folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    /// Migrates from format 2, which kept all in one file. It is safe to repeat.
    pub(super) fn move_out_targets(&self) -> Result<()> {
        Self::remove_targets(&self.folder)?;
        self.copy_target_entries(&self.targets()?)
    }

    fn copy_target_entries(&self, copy: &Self) -> Result<()> {
        let from = self.database.begin_read()?;
        copy.copy_tables(&from, |name| name.starts_with(WRITTEN_PREFIX))?;
        let Ok(entries) = from.open_table(META) else { return Ok(()) };
        copy.write(|transaction| {
            let mut table = transaction.open_table(META)?;
            for entry in entries.iter()? {
                let (key, value) = entry?;
                if is_about_targets(key.value()) {
                    table.insert(key.value(), value.value())?;
                }
            }
            Ok(())
        })
    }
}

/// Ends the migration from format 2.
pub(super) fn delete_from(transaction: &WriteTransaction) -> Result<()> {
    for table in transaction.list_tables()?.collect::<Vec<_>>() {
        if is_about_targets(table.name()) {
            transaction.delete_table(table)?;
        }
    }
    Ok(transaction.open_table(META)?.retain(|key, _| !is_about_targets(key))?)
}

fn is_about_targets(name: &str) -> bool {
    [JOURNAL_PREFIX, SHAPE_PREFIX, WRITTEN_PREFIX].iter().any(|prefix| name.starts_with(prefix))
}

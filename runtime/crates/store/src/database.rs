//! Opens one redb file together with its maps, and reads and writes it in transactions.

use std::cell::RefCell;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem};

use anyhow::{Context, Error, Result};
use parking_lot::Mutex;
use redb::{
    CommitError, Database, DatabaseError, Key, ReadOnlyTable, ReadTransaction, StorageError,
    TableDefinition, TableError, TransactionError, Value, WriteTransaction,
};

use crate::error::{DiskError, InUse, Unreadable, disk_error};
use crate::integrity::open_checked;
use crate::map::{Catalog, MapChanges, Merge, RunFiles};

pub struct StoreFile {
    pub database: Arc<Database>,
    pub catalog: Catalog,
    /// It has writes that a crash would undo.
    is_unsynced: AtomicBool,
    syncing: Mutex<()>,
    /// The files of runs that are retired, but that a crash would bring back into their maps.
    unsynced_retirements: Mutex<Vec<u64>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Synced,
    /// A crash undoes the write, unless a synced one has followed.
    Unsynced,
}

/// Writes to redb's tables and to the maps, all or nothing.
pub struct Transaction<'t> {
    tables: WriteTransaction,
    pub(crate) catalog: &'t Catalog,
    pub(crate) changes: RefCell<MapChanges>,
}

impl Deref for Transaction<'_> {
    type Target = WriteTransaction;

    fn deref(&self) -> &WriteTransaction {
        &self.tables
    }
}

impl StoreFile {
    /// Keeps every other process out. The maps are not loaded yet.
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let database = match open_checked(&folder.join(name)) {
            Err(DatabaseError::DatabaseAlreadyOpen) => return Err(InUse(folder.into()).into()),
            Err(DatabaseError::Storage(StorageError::Io(error)))
                if error.raw_os_error().is_some() =>
            {
                return Err(error).context(disk_error("open", folder));
            }
            opened => opened.context(Unreadable::Damaged(folder.into()))?,
        };
        Ok(Self::new(Arc::new(database), folder, name))
    }

    pub fn new(database: Arc<Database>, folder: &Path, name: &str) -> Self {
        let catalog = Catalog::new(RunFiles::beside(&folder.join(name), folder));
        let (is_unsynced, syncing, unsynced_retirements) = Default::default();
        Self { database, catalog, is_unsynced, syncing, unsynced_retirements }
    }

    pub fn load_maps(&self) -> Result<()> {
        self.catalog.load(&self.database).map_err(|error| self.explain("read", error))
    }

    /// Returns the merges that the caller is to run.
    pub fn write(
        &self,
        durability: Durability,
        fill: impl FnOnce(&Transaction) -> Result<()>,
    ) -> Result<Vec<Merge>> {
        let write = || -> Result<_> {
            let mut tables = self.database.begin_write()?;
            let mut removable = Vec::new();
            match durability {
                Durability::Synced => removable = mem::take(&mut *self.unsynced_retirements.lock()),
                Durability::Unsynced => tables.set_durability(redb::Durability::None)?,
            }
            let transaction =
                Transaction { tables, catalog: &self.catalog, changes: RefCell::default() };
            fill(&transaction)?;
            // Only `sync` clears it, and does so first, so no write can be missed.
            self.is_unsynced.fetch_or(durability == Durability::Unsynced, Ordering::SeqCst);
            transaction.tables.commit()?;
            let MapChanges { retired, merges } = transaction.changes.into_inner();
            retired.iter().for_each(|stored| self.catalog.close(stored.id));
            let files =
                retired.iter().filter(|stored| stored.run.is_in_file()).map(|stored| stored.id);
            match durability {
                Durability::Synced => removable.extend(files),
                Durability::Unsynced => self.unsynced_retirements.lock().extend(files),
            }
            removable.into_iter().for_each(|id| self.catalog.files.remove(id));
            Ok(merges)
        };
        write().map_err(|error| self.explain("write", error))
    }

    /// Makes the unsynced writes durable.
    pub fn sync(&self) -> Result<()> {
        // Under the lock, so that a second caller cannot return before the first one's sync.
        let _syncing = self.syncing.lock();
        if self.is_unsynced.swap(false, Ordering::SeqCst) {
            self.write(Durability::Synced, |_| Ok(()))?;
        }
        Ok(())
    }

    /// Adds the folder and the remedy to an error of the disk or of redb. After a failed write, redb
    /// fails reads too.
    pub fn explain(&self, action: &'static str, error: Error) -> Error {
        let folder = &*self.catalog.files.state_folder;
        let storage = match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
            (Some(TableError::Storage(storage)), ..)
            | (_, Some(TransactionError::Storage(storage)), _)
            | (.., Some(CommitError::Storage(storage))) => Some(storage),
            _ => error.downcast_ref(),
        };
        match storage {
            _ if error.is::<Unreadable>() || error.is::<DiskError>() => error,
            Some(StorageError::Corrupted(_)) => error.context(Unreadable::Damaged(folder.into())),
            None if !error.is::<io::Error>() => error,
            _ => error.context(disk_error(action, folder)),
        }
    }
}

/// None for a table that has never been written.
pub fn open_table<K: Key + 'static, V: Value + 'static>(
    transaction: &ReadTransaction,
    definition: TableDefinition<K, V>,
) -> Result<Option<ReadOnlyTable<K, V>>> {
    match transaction.open_table(definition) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => Ok(Some(table?)),
    }
}

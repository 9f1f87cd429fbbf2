//! Opens the redb file that holds the checkpoint and the plugins' state, and writes to it in
//! transactions.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, bail};
use cdc_core::RESYNC;
use cdc_core::delta::StateDelta;
use parking_lot::Mutex;
use redb::{
    CommitError, Database, DatabaseError, Durability, Key, ReadOnlyTable, ReadableDatabase,
    ReadableTable, StorageError, TableDefinition, TableError, TableHandle, TransactionError, Value,
    WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::integrity::open_checked;
use crate::{Checkpoint, backlog, targets};

const FORMAT: u32 = 3;
/// The first format that was released. It has no separate store for the targets.
const FIRST_FORMAT: u32 = 2;
pub(super) const FILE: &str = "state.redb";
const DISK_REMEDY: &str = "see that its disk has room and can be written to, and run again";
/// Values as JSON: `format`, `checkpoint` and its `sequence`; in the targets' store, the sinks' entries.
pub(super) const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
pub(super) const CHECKPOINT_SEQUENCE: &str = "sequence";
/// Each stateful transform has a table, named by this and its own name.
pub(super) const STATE_PREFIX: &str = "state/";
/// Follows `STATE_PREFIX` in the names of the plugin host's own state. No transform's name can hold it.
pub(super) const HOST_STATE_PREFIX: char = '\0';

pub(super) type StateTable = ReadOnlyTable<&'static [u8], &'static [u8]>;

#[derive(Clone)]
pub struct Store {
    pub(super) database: Arc<Database>,
    pub(super) folder: PathBuf,
    /// It has writes that a crash would undo.
    pub(super) is_unsynced: Arc<AtomicBool>,
    pub(super) syncing: Arc<Mutex<()>>,
    /// Opened on first use.
    pub(super) targets: Arc<Mutex<Option<Store>>>,
}

#[derive(Debug, thiserror::Error)]
#[error("this pipeline is already running: another process holds {}", .0.display())]
struct InUse(PathBuf);

/// The state cannot be read, and a resync replaces it.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("the state in {} is damaged; {RESYNC}", .0.display())]
    Damaged(PathBuf),
    #[error("the state in {} has format {format}, which no release reads; {RESYNC}", .folder.display())]
    OldFormat { folder: PathBuf, format: u32 },
}

/// Creates a folder that only its owner can read, as it holds rows and configs.
pub fn create_folder(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create the state folder {}", folder.display()))
}

impl Store {
    /// Opens or creates the store, and keeps every other process out of it.
    pub fn open(folder: &Path) -> Result<Self> {
        let store = Self::open_file(folder, FILE)?;
        match store.get::<u32>("format")? {
            Some(FORMAT) => return Ok(store),
            None => Self::remove_targets(folder)?,
            Some(FIRST_FORMAT) => store.move_out_targets()?,
            Some(format @ ..FIRST_FORMAT) => {
                bail!(Unreadable::OldFormat { folder: folder.into(), format })
            }
            Some(format) => bail!(
                "the state in {} has format {format}, from a newer cdc-run; run that release",
                folder.display()
            ),
        }
        store.write(|transaction| {
            targets::delete_from(transaction)?;
            Self::put_in(transaction, "format", &FORMAT)
        })?;
        Ok(store)
    }

    pub(super) fn open_file(folder: &Path, file: &str) -> Result<Self> {
        let shown = folder.display();
        create_folder(folder)?;
        let database = match open_checked(&folder.join(file)) {
            Err(DatabaseError::DatabaseAlreadyOpen) => return Err(InUse(folder.into()).into()),
            Err(DatabaseError::Storage(StorageError::Io(error)))
                if error.raw_os_error().is_some() =>
            {
                return Err(error)
                    .with_context(|| format!("cannot open the state in {shown}; {DISK_REMEDY}"));
            }
            opened => opened.context(Unreadable::Damaged(folder.into()))?,
        };
        let (is_unsynced, syncing, targets) = Default::default();
        Ok(Self {
            database: Arc::new(database),
            folder: folder.to_owned(),
            is_unsynced,
            syncing,
            targets,
        })
    }

    /// Reads all that a start would, but for the plugins' state.
    pub fn check_is_readable(&self) -> Result<()> {
        self.checkpoint().and(self.targets()).map(drop)
    }

    /// Deletes a store that cannot be read.
    pub fn remove(folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    pub fn open_existing(folder: &Path) -> Result<Option<Self>> {
        folder.join(FILE).exists().then(|| Self::open(folder)).transpose()
    }

    /// Whether an error from opening says that another process has the store.
    pub fn is_in_use(error: &Error) -> bool {
        error.is::<InUse>()
    }

    /// Whether an error says that the state cannot be read, so that a resync must replace it.
    pub fn is_unreadable(error: &Error) -> bool {
        error.is::<Unreadable>()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.get("checkpoint")
    }

    /// Stores the checkpoint and the state writes up to it in one transaction. Deletes the state of
    /// transforms that the checkpoint does not list.
    pub fn save(&self, checkpoint: &Checkpoint, deltas: &[Arc<StateDelta>]) -> Result<()> {
        // A checkpoint must have the keys of all the batches that it covers.
        let targets = self.targets.lock().clone();
        targets.iter().try_for_each(Self::sync)?;
        self.write(|transaction| {
            deltas.iter().try_for_each(|delta| Self::apply_in(transaction, delta))?;
            let stateful =
                checkpoint.transforms.iter().filter(|record| record.fingerprint.is_some());
            let unused = |name: &str| {
                !name.starts_with(HOST_STATE_PREFIX)
                    && !stateful.clone().any(|record| record.name == name)
            };
            for table in transaction.list_tables()?.collect::<Vec<_>>() {
                if table.name().strip_prefix(STATE_PREFIX).is_some_and(unused) {
                    transaction.delete_table(table)?;
                }
            }
            backlog::trim(transaction, checkpoint.sequence())?;
            Self::put_in(transaction, CHECKPOINT_SEQUENCE, &checkpoint.sequence())?;
            Self::put_in(transaction, "checkpoint", checkpoint)
        })
    }

    pub(super) fn apply_in(transaction: &WriteTransaction, delta: &StateDelta) -> Result<()> {
        let name = format!("{STATE_PREFIX}{}", delta.owner);
        delta.apply(&mut transaction.open_table(TableDefinition::new(&name))?)
    }

    /// A transform's state, with the sequence of its latest delta, which is under `sequence_key`.
    pub(super) fn state(
        &self,
        transform: &str,
        sequence_key: &str,
    ) -> Result<(u64, Option<StateTable>)> {
        let transaction = self.database.begin_read()?;
        let sequence =
            transaction.open_table(META)?.get(sequence_key)?.map(|text| text.value().parse());
        let table = match transaction
            .open_table(TableDefinition::new(&format!("{STATE_PREFIX}{transform}")))
        {
            Err(TableError::TableDoesNotExist(_)) => None,
            table => Some(table?),
        };
        Ok((sequence.transpose()?.unwrap_or(0), table))
    }

    pub fn table<K: Key + 'static, V: Value + 'static>(
        &self,
        definition: TableDefinition<K, V>,
    ) -> Result<Option<ReadOnlyTable<K, V>>> {
        match self.database.begin_read()?.open_table(definition) {
            Err(TableError::TableDoesNotExist(_)) => Ok(None),
            table => Ok(Some(table?)),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = || -> Result<_> {
            let Some(table) = self.table(META)? else { return Ok(None) };
            Ok(table.get(key)?.map(|json| serde_json::from_str(json.value())).transpose()?)
        };
        read().with_context(|| self.damaged())
    }

    pub(super) fn damaged(&self) -> Unreadable {
        Unreadable::Damaged(self.folder.clone())
    }

    pub fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.write(|transaction| Self::put_in(transaction, key, value))
    }

    /// Like `put`, as a part of a larger write.
    pub fn put_in(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> Result<()> {
        transaction.open_table(META)?.insert(key, serde_json::to_string(value)?.as_str())?;
        Ok(())
    }

    /// Makes the unsynced writes durable.
    pub fn sync(&self) -> Result<()> {
        // Under the lock, so that a second caller cannot return before the first one's sync.
        let _syncing = self.syncing.lock();
        if self.is_unsynced.swap(false, Ordering::SeqCst) { self.write(|_| Ok(())) } else { Ok(()) }
    }

    pub(super) fn write(&self, fill: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
        self.write_with(true, fill)
    }

    /// Writes without a sync. A crash undoes the write, unless a durable one has followed.
    pub fn write_unsynced(&self, fill: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
        self.write_with(false, fill)
    }

    fn write_with(
        &self,
        is_durable: bool,
        fill: impl FnOnce(&WriteTransaction) -> Result<()>,
    ) -> Result<()> {
        let write = || -> Result<()> {
            let mut transaction = self.database.begin_write()?;
            match is_durable {
                // Otherwise the first start after a crash reads the whole file.
                true => transaction.set_quick_repair(true),
                false => transaction.set_durability(Durability::None)?,
            }
            fill(&transaction)?;
            // Only `sync` clears it, and does so first, so no write can be missed.
            self.is_unsynced.fetch_or(!is_durable, Ordering::SeqCst);
            Ok(transaction.commit()?)
        };
        write().map_err(|error| {
            let is_storage_error = error.is::<StorageError>()
                || error.is::<CommitError>()
                || error.is::<TransactionError>()
                || error.is::<TableError>();
            match is_storage_error {
                true => error.context(format!(
                    "cannot write the state in {}; {DISK_REMEDY}",
                    self.folder.display()
                )),
                false => error,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_opener_and_a_newer_format_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let refusal = || Store::open(folder.path()).err().unwrap().to_string();
        let store = Store::open(folder.path()).unwrap();
        assert!(refusal().contains("already running"));
        store.put("format", &4).unwrap();
        drop(store);
        assert!(refusal().contains("format 4, from a newer cdc-run"));
    }

    #[test]
    fn format_1_is_refused_and_left_to_a_resync() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path()).unwrap().put("format", &1).unwrap();
        let error = Store::open(folder.path()).err().unwrap();
        assert!(
            error.to_string().contains("format 1, which no release reads; run `cdc-run resync`")
        );
        assert!(Store::is_unreadable(&error));
    }
}

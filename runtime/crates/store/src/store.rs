//! Opens the store of a state folder, which holds the checkpoint and the plugins' state.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use cdc_core::delta::StateDelta;
use parking_lot::Mutex;
use redb::{
    Key, ReadOnlyTable, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, Value,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database::{Durability, StoreFile, open_table};
use crate::error::{InUse, Unreadable};
use crate::map::Merger;
use crate::{Checkpoint, MapView, Transaction, backlog};

pub(super) const FORMAT: u32 = 3;
/// The first format that was released.
const FIRST_FORMAT: u32 = 2;
pub(super) const FILE: &str = "state.redb";
/// Values as JSON: `format`, `checkpoint` and its `sequence`; in the targets' store, the sinks' entries.
pub(super) const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
pub(super) const CHECKPOINT_SEQUENCE: &str = "sequence";
/// Each stateful transform has a map, named by this and its own name.
pub(super) const STATE_PREFIX: &str = "state/";
/// Follows `STATE_PREFIX` in the names of the plugin host's own state. No transform's name can hold it.
pub(super) const HOST_STATE_PREFIX: char = '\0';
/// Larger maps are not read whole at each start. Every later read verifies what it reads.
const CHECKED_BYTES: u64 = 256 << 20;
const MERGE_POLL: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct Store {
    pub(super) file: Arc<StoreFile>,
    pub(super) merger: Arc<Merger>,
    pub(super) folder: PathBuf,
    /// Opened on first use.
    pub(super) targets: Arc<Mutex<Option<Store>>>,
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
        let format = store.get::<u32>("format")?;
        match format {
            None | Some(FIRST_FORMAT | FORMAT) => store.load_maps()?,
            Some(format @ ..FIRST_FORMAT) => {
                bail!(Unreadable::OldFormat { folder: folder.into(), format })
            }
            Some(format) => bail!(
                "the state in {} has format {format}, from a newer cdc-run; run that release",
                folder.display()
            ),
        }
        match format {
            None => Self::remove_targets(folder).and_then(|()| store.put("format", &FORMAT))?,
            Some(FIRST_FORMAT) => {
                store.migrate_from_format_2()?;
                // Opening gives back the room of the old tables.
                drop(store);
                return Self::open(folder);
            }
            Some(_) => {}
        }
        Ok(store)
    }

    /// The maps are not loaded yet.
    pub(super) fn open_file(folder: &Path, name: &str) -> Result<Self> {
        create_folder(folder)?;
        let (file, (merger, targets)) = (StoreFile::open(folder, name)?, Default::default());
        Ok(Self { file: Arc::new(file), merger, folder: folder.to_owned(), targets })
    }

    pub(super) fn load_maps(&self) -> Result<()> {
        self.file.load_maps().and_then(|()| self.file.catalog.check(CHECKED_BYTES))
    }

    /// Reads all of it, however large it is.
    pub fn check_is_readable(&self) -> Result<()> {
        self.checkpoint()?;
        [self, &self.targets()?].iter().try_for_each(|store| store.file.catalog.check(u64::MAX))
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
            for name in transaction.map_names()? {
                if name.strip_prefix(STATE_PREFIX).is_some_and(unused) {
                    transaction.delete_map(&name)?;
                }
            }
            backlog::trim(transaction, checkpoint.sequence())?;
            Self::put_in(transaction, CHECKPOINT_SEQUENCE, &checkpoint.sequence())?;
            Self::put_in(transaction, "checkpoint", checkpoint)
        })
    }

    pub(super) fn apply_in(transaction: &Transaction, delta: &StateDelta) -> Result<()> {
        transaction.append_run(&format!("{STATE_PREFIX}{}", delta.owner), delta.run.clone())
    }

    /// A transform's state, with the sequence of its latest delta, which is under `sequence_key`.
    pub(super) fn state(&self, transform: &str, sequence_key: &str) -> Result<(u64, MapView)> {
        let read = self.file.catalog.read(&self.file.database, |transaction, runs_of| {
            let sequence = self.get_in(transaction, sequence_key)?.unwrap_or(0);
            Ok((sequence, runs_of(&format!("{STATE_PREFIX}{transform}"))?.into()))
        });
        read.map_err(|error| self.file.explain("read", error))
    }

    /// A map that has never been written is empty.
    pub fn map(&self, name: &str) -> Result<MapView> {
        let read = self.file.catalog.read(&self.file.database, |_, runs_of| runs_of(name));
        read.map(MapView::from).map_err(|error| self.file.explain("read", error))
    }

    /// A table that has never been written gives the default.
    pub(super) fn read_table<K: Key + 'static, V: Value + 'static, T: Default>(
        &self,
        definition: TableDefinition<K, V>,
        read: impl FnOnce(ReadOnlyTable<K, V>) -> Result<T>,
    ) -> Result<T> {
        self.read(|all| open_table(all, definition)?.map_or_else(|| Ok(T::default()), read))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read(|transaction| self.get_in(transaction, key))
    }

    fn get_in<T: DeserializeOwned>(
        &self,
        transaction: &ReadTransaction,
        key: &str,
    ) -> Result<Option<T>> {
        let Some(table) = open_table(transaction, META)? else { return Ok(None) };
        let value = ReadableTable::get(&table, key)?.map(|json| serde_json::from_str(json.value()));
        value.transpose().with_context(|| self.damaged())
    }

    fn read<T>(&self, read: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        let transaction = self.file.database.begin_read().map_err(Error::from);
        transaction.and_then(|all| read(&all)).map_err(|error| self.file.explain("read", error))
    }

    pub(super) fn damaged(&self) -> Unreadable {
        Unreadable::Damaged(self.folder.clone())
    }

    pub fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.write(|transaction| Self::put_in(transaction, key, value))
    }

    /// Like `put`, as a part of a larger write.
    pub fn put_in(transaction: &Transaction, key: &str, value: &impl Serialize) -> Result<()> {
        transaction.open_table(META)?.insert(key, serde_json::to_string(value)?.as_str())?;
        Ok(())
    }

    /// Makes the unsynced writes durable.
    pub fn sync(&self) -> Result<()> {
        self.file.sync()
    }

    pub(super) fn write(&self, fill: impl FnOnce(&Transaction) -> Result<()>) -> Result<()> {
        self.write_with(Durability::Synced, fill)
    }

    /// Writes without a sync. A crash undoes the write, unless a durable one has followed.
    pub fn write_unsynced(&self, fill: impl FnOnce(&Transaction) -> Result<()>) -> Result<()> {
        self.write_with(Durability::Unsynced, fill)
    }

    fn write_with(
        &self,
        durability: Durability,
        fill: impl FnOnce(&Transaction) -> Result<()>,
    ) -> Result<()> {
        self.merger.check()?;
        let merges = self.file.write(durability, fill)?;
        merges.into_iter().try_for_each(|merge| self.merger.start(&self.file, merge))
    }

    /// Waits for the merges under way. Closing the store abandons them, so a
    /// pipeline that only ever has short runs would never complete one.
    pub fn finish_merges(&self, is_stopping: impl Fn() -> bool) -> Result<()> {
        let targets = self.targets.lock().clone();
        for Self { merger, .. } in targets.iter().chain([self]) {
            while !merger.is_idle() && !is_stopping() {
                std::thread::sleep(MERGE_POLL);
            }
            merger.check()?;
        }
        Ok(())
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

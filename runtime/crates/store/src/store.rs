//! The file that holds the checkpoint and the plugins' state.

use std::fmt;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use cdc_core::RESYNC;
use cdc_core::event::Watermark;
use plugin_sdk::{Shape, TableName};
use redb::{
    CommitError, Database, DatabaseError, Durability, Key, ReadOnlyTable, ReadableDatabase,
    ReadableTable, StorageError, TableDefinition, TableError, TableHandle, TransactionError, Value,
    WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::integrity::open_checked;
use crate::{Checkpoint, StateDelta, backlog};

/// Format 1 had no compressed backlog, and no joined rows without their names.
const FORMAT: u32 = 2;
pub(super) const FILE: &str = "state.redb";
const MAKE_ROOM: &str = "see that its disk has room and can be written to, and run again";
pub(super) const SHAPE_PREFIX: &str = "shape/";
/// Begins the names of the entries and tables that hold the keys which sinks have written.
pub const WRITTEN_PREFIX: &str = "written/";
/// `format`, `checkpoint`, its `sequence`, `journal/<sink>`, `shape/<sink and table>` and
/// `written/<sink and target>`, each as JSON.
pub(super) const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
/// Each stateful transform has a table, named by this and its own name.
pub(super) const STATE_PREFIX: &str = "state/";
/// Begins the name of state that is no transform's.
pub(super) const HOSTS_OWN: char = '\0';

pub(super) type StateTable = ReadOnlyTable<&'static [u8], &'static [u8]>;

#[derive(Clone)]
pub struct Store {
    pub(super) database: Arc<Database>,
    pub(super) folder: PathBuf,
}

#[derive(Debug)]
struct InUse(PathBuf);

impl fmt::Display for InUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this pipeline is already running: another process holds {}", self.0.display())
    }
}

impl std::error::Error for InUse {}

#[derive(Debug)]
pub(super) struct Damaged(PathBuf);

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the state in {} is damaged; {RESYNC}", self.0.display())
    }
}

/// Only its owner can read it, as it holds rows and configs.
pub fn create_folder(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create the state folder {}", folder.display()))
}

impl Store {
    /// Opens or creates the store, and keeps every other process out of it.
    pub fn open(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        create_folder(folder)?;
        let database = match open_checked(&folder.join(FILE)) {
            Err(DatabaseError::DatabaseAlreadyOpen) => return Err(InUse(folder.into()).into()),
            Err(DatabaseError::Storage(StorageError::Io(error)))
                if error.raw_os_error().is_some() =>
            {
                return Err(error)
                    .with_context(|| format!("cannot open the state in {shown}; {MAKE_ROOM}"));
            }
            opened => opened.context(Damaged(folder.into()))?,
        };
        let store = Self { database: Arc::new(database), folder: folder.to_owned() };
        match store.get::<u32>("format")? {
            None => store.put("format", &FORMAT)?,
            Some(format) => ensure!(
                format <= FORMAT,
                "the state in {shown} has format {format}, from a newer cdc-run; run that release"
            ),
        }
        Ok(store)
    }

    pub fn open_existing(folder: &Path) -> Result<Option<Self>> {
        folder.join(FILE).exists().then(|| Self::open(folder)).transpose()
    }

    /// Whether an error from opening says that another process has the store.
    pub fn is_in_use(error: &Error) -> bool {
        error.is::<InUse>()
    }

    pub fn is_damaged(error: &Error) -> bool {
        error.is::<Damaged>()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.get("checkpoint")
    }

    /// Stores the checkpoint and the state written on the way to it, all or nothing. The state of
    /// transforms that it does not list goes.
    pub fn save(&self, checkpoint: &Checkpoint, layers: &[Arc<StateDelta>]) -> Result<()> {
        self.write(|transaction| {
            for layer in layers {
                let name = format!("{STATE_PREFIX}{}", layer.transform);
                layer.apply(&mut transaction.open_table(TableDefinition::new(&name))?)?;
            }
            let stateful =
                checkpoint.transforms.iter().filter(|record| record.fingerprint.is_some());
            let unused = |name: &str| {
                !name.starts_with(HOSTS_OWN) && !stateful.clone().any(|record| record.name == name)
            };
            for table in transaction.list_tables()?.collect::<Vec<_>>() {
                if table.name().strip_prefix(STATE_PREFIX).is_some_and(unused) {
                    transaction.delete_table(table)?;
                }
            }
            backlog::trim(transaction, checkpoint.sequence())?;
            // A run saves before it writes anything else.
            put(transaction, "format", &FORMAT)?;
            put(transaction, "sequence", &checkpoint.sequence())?;
            put(transaction, "checkpoint", checkpoint)
        })
    }

    pub fn journal(&self, sink: &str) -> SinkJournal {
        SinkJournal { store: self.clone(), sink: sink.into() }
    }

    /// A transform's state, with the sequence of the checkpoint that it belongs to.
    pub(super) fn state(&self, transform: &str) -> Result<(u64, Option<StateTable>)> {
        let transaction = self.database.begin_read()?;
        let sequence =
            transaction.open_table(META)?.get("sequence")?.map(|text| text.value().parse());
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

    pub(super) fn damaged(&self) -> Damaged {
        Damaged(self.folder.clone())
    }

    pub fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.write(|transaction| put(transaction, key, value))
    }

    pub(super) fn write(&self, fill: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
        self.write_with(true, fill)
    }

    /// A crash undoes it, unless some other write has followed.
    pub fn write_lazily(&self, fill: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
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
                // Else the first start after a crash reads the whole file.
                true => transaction.set_quick_repair(true),
                false => transaction.set_durability(Durability::None)?,
            }
            fill(&transaction)?;
            Ok(transaction.commit()?)
        };
        write().map_err(|error| {
            let is_own = error.is::<StorageError>()
                || error.is::<CommitError>()
                || error.is::<TransactionError>()
                || error.is::<TableError>();
            match is_own {
                true => error.context(format!(
                    "cannot write the state in {}; {MAKE_ROOM}",
                    self.folder.display()
                )),
                false => error,
            }
        })
    }
}

fn put(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> Result<()> {
    transaction.open_table(META)?.insert(key, serde_json::to_string(value)?.as_str())?;
    Ok(())
}

/// What a sink notes for itself, apart from the checkpoint.
#[derive(Clone)]
pub struct SinkJournal {
    store: Store,
    sink: String,
}

impl SinkJournal {
    /// The state folder, which takes a sink's temporary files too.
    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    /// How far it may have got, where its target cannot store a mark.
    pub fn read(&self) -> Result<Option<Watermark>> {
        self.store.get(&format!("journal/{}", self.sink))
    }

    pub fn write(&self, watermark: &Watermark) -> Result<()> {
        self.store.put(&format!("journal/{}", self.sink), watermark)
    }

    /// The shape that the table's target was last made to fit.
    pub fn shape(&self, table: &TableName) -> Result<Option<Shape>> {
        self.store.get(&self.shape_key(table)?)
    }

    /// It is durable with the next checkpoint.
    pub fn note_shape(&self, shape: &Shape) -> Result<()> {
        self.store
            .write_lazily(|transaction| put(transaction, &self.shape_key(&shape.name)?, shape))
    }

    /// As `note_shape`, and durable at once.
    pub fn save_shape(&self, shape: &Shape) -> Result<()> {
        self.store.put(&self.shape_key(&shape.name)?, shape)
    }

    /// The name that the table's target has taken, where the source has renamed the table.
    pub fn renamed_to(&self, table: &TableName) -> Result<Option<TableName>> {
        Ok(self.store.get(&format!("{}/renamed", self.shape_key(table)?))?.flatten())
    }

    /// None once the table has a target of its own again.
    pub fn note_renamed(&self, table: &TableName, to: Option<&TableName>) -> Result<()> {
        self.store.put(&format!("{}/renamed", self.shape_key(table)?), &to)
    }

    fn shape_key(&self, table: &TableName) -> Result<String> {
        Ok(format!("{SHAPE_PREFIX}{}", serde_json::to_string(&(&self.sink, table))?))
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
        store.put("format", &3).unwrap();
        drop(store);
        assert!(refusal().contains("format 3, from a newer cdc-run"));
    }
}

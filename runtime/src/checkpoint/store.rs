//! The file that holds the checkpoint and the plugins' state.

use std::fmt;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use redb::{
    Database, DatabaseError, Key, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition,
    TableError, TableHandle, Value, WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Checkpoint, Layer, backlog};
use crate::START_OVER;
use crate::event::Mark;

const FORMAT: u32 = 1;
const FILE: &str = "state.redb";
const CACHE_BYTES: usize = 48 << 20;
/// `format`, `checkpoint`, its `sequence` and `journal/<sink>`, each as JSON.
const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
/// Each stateful transform has a table, named by this and its own name.
const STATE_PREFIX: &str = "state/";
/// Begins the name of state that is no transform's.
pub(super) const HOSTS_OWN: char = '\0';

pub(super) type StateTable = ReadOnlyTable<&'static [u8], &'static [u8]>;

#[derive(Clone)]
pub struct Store {
    database: Arc<Database>,
    folder: PathBuf,
}

#[derive(Debug)]
struct InUse(PathBuf);

impl fmt::Display for InUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this pipeline is already running: another process holds {}", self.0.display())
    }
}

impl std::error::Error for InUse {}

impl Store {
    /// Opens or creates the store, and keeps every other process out of it.
    pub fn open(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        // It holds rows and configs.
        let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        created.with_context(|| format!("cannot create the state folder {shown}"))?;
        let opened = Database::builder().set_cache_size(CACHE_BYTES).create(folder.join(FILE));
        let database = match opened {
            Err(DatabaseError::DatabaseAlreadyOpen) => return Err(InUse(folder.into()).into()),
            opened => opened.with_context(|| {
                format!("cannot open the state in {shown}. If it is damaged, {START_OVER}")
            })?,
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

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.get("checkpoint")
    }

    /// Stores the checkpoint and the state written on the way to it, all or nothing. The state of
    /// transforms that it does not list goes.
    pub fn save(&self, checkpoint: &Checkpoint, layers: &[Arc<Layer>]) -> Result<()> {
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
            put(transaction, "sequence", &checkpoint.sequence())?;
            put(transaction, "checkpoint", checkpoint)
        })
    }

    pub fn journal(&self, sink: &str) -> Journal {
        Journal { store: self.clone(), key: format!("journal/{sink}") }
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

    pub(super) fn table<K: Key + 'static, V: Value + 'static>(
        &self,
        definition: TableDefinition<K, V>,
    ) -> Result<Option<ReadOnlyTable<K, V>>> {
        match self.database.begin_read()?.open_table(definition) {
            Err(TableError::TableDoesNotExist(_)) => Ok(None),
            table => Ok(Some(table?)),
        }
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = || -> Result<_> {
            let Some(table) = self.table(META)? else { return Ok(None) };
            Ok(table.get(key)?.map(|json| serde_json::from_str(json.value())).transpose()?)
        };
        read().with_context(|| {
            format!("the state in {} is damaged; {START_OVER}", self.folder.display())
        })
    }

    fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.write(|transaction| put(transaction, key, value))
    }

    pub(super) fn write(&self, fill: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
        let write = || -> Result<()> {
            let mut transaction = self.database.begin_write()?;
            // Else the first start after a crash reads the whole file.
            transaction.set_quick_repair(true);
            fill(&transaction)?;
            Ok(transaction.commit()?)
        };
        write().with_context(|| format!("cannot write the state in {}", self.folder.display()))
    }
}

fn put(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> Result<()> {
    transaction.open_table(META)?.insert(key, serde_json::to_string(value)?.as_str())?;
    Ok(())
}

/// Lets a sink whose target cannot store a mark note how far it may have got.
pub struct Journal {
    store: Store,
    key: String,
}

impl Journal {
    pub fn read(&self) -> Result<Option<Mark>> {
        self.store.get(&self.key)
    }

    pub fn write(&self, mark: &Mark) -> Result<()> {
        self.store.put(&self.key, mark)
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
        store.put("format", &2).unwrap();
        drop(store);
        assert!(refusal().contains("format 2, from a newer cdc-run"));
    }
}

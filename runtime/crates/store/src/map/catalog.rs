//! Knows which runs make up each map, and keeps them open.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use bytes::Bytes;
use parking_lot::Mutex;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};

use super::merge_policy::RunStatistics;
use super::run_files::RunFiles;
use super::run_writer::Place;
use super::{MapView, Run};
use crate::database::open_table;
use crate::error::Unreadable;

/// By map, its runs from the oldest on: each one's id, and about how many older entries it clears.
pub const LISTS: TableDefinition<&str, Vec<(u64, u64)>> = TableDefinition::new("maps");
/// By id, the runs that are too small for a file, which would cost two more syncs.
pub const SMALL_RUNS: TableDefinition<u64, &[u8]> = TableDefinition::new("runs");
pub const SMALL_RUN_BYTES: u64 = 128 << 10;
const COPY_BYTES: u64 = 1 << 20;

pub struct Catalog {
    pub files: RunFiles,
    /// Whoever reads a list holds this until it has the runs, so that none is closed in between.
    open: Mutex<HashMap<u64, Arc<StoredRun>>>,
}

pub struct StoredRun {
    pub id: u64,
    pub run: Arc<Run>,
    pub is_being_merged: AtomicBool,
}

/// A run as a part of a map.
#[derive(Clone)]
pub struct ListedRun {
    pub stored: Arc<StoredRun>,
    pub cleared_entries: u64,
}

impl Catalog {
    pub fn new(files: RunFiles) -> Self {
        Self { files, open: Mutex::default() }
    }

    /// Opens every run, and removes the files that are no run.
    pub fn load(&self, database: &Database) -> Result<()> {
        let transaction = database.begin_read()?;
        let (lists, small) =
            (open_table(&transaction, LISTS)?, open_table(&transaction, SMALL_RUNS)?);
        for list in lists
            .iter()
            .map(ReadableTable::iter)
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
        {
            for (id, _) in list?.1.value() {
                let bytes = small
                    .as_ref()
                    .map(|small| ReadableTable::get(small, id))
                    .transpose()?
                    .flatten();
                let run = match bytes {
                    Some(bytes) => self.in_memory(Bytes::copy_from_slice(bytes.value()))?,
                    None => self.files.open(id)?,
                };
                self.register(id, run);
            }
        }
        self.files.retain(self.open.lock().keys().copied());
        Ok(())
    }

    /// Verifies every run, unless they have more than `most_bytes`.
    pub fn check(&self, most_bytes: u64) -> Result<()> {
        let runs: Vec<_> = self.open.lock().values().map(|stored| stored.run.clone()).collect();
        let bytes: u64 = runs.iter().map(|run| run.contents.length).sum();
        runs.iter()
            .filter(|run| run.is_in_file() && bytes <= most_bytes)
            .try_for_each(|run| run.check())
    }

    /// Begins a read, in which `resolve` can find the runs of any map.
    pub fn read<T>(
        &self,
        database: &Database,
        resolve: impl FnOnce(&ReadTransaction, &dyn Fn(&str) -> Result<Vec<ListedRun>>) -> Result<T>,
    ) -> Result<T> {
        let open = self.open.lock();
        let transaction = database.begin_read()?;
        let lists = open_table(&transaction, LISTS)?;
        resolve(&transaction, &|name| {
            lists.as_ref().map_or(Ok(Vec::new()), |lists| self.resolve(lists, name, &open))
        })
    }

    pub fn list(&self, transaction: &WriteTransaction, name: &str) -> Result<Vec<ListedRun>> {
        self.resolve(&transaction.open_table(LISTS)?, name, &self.open.lock())
    }

    fn resolve(
        &self,
        lists: &impl ReadableTable<&'static str, Vec<(u64, u64)>>,
        name: &str,
        open: &HashMap<u64, Arc<StoredRun>>,
    ) -> Result<Vec<ListedRun>> {
        let listed = |(id, cleared_entries)| {
            Some(ListedRun { stored: open.get(&id)?.clone(), cleared_entries })
        };
        let list = lists.get(name)?.map(|list| list.value()).unwrap_or_default();
        let runs: Option<_> = list.into_iter().map(listed).collect();
        runs.with_context(|| Unreadable::Damaged(self.files.state_folder.to_path_buf()))
    }

    pub fn in_memory(&self, bytes: Bytes) -> Result<Run> {
        Run::in_memory(bytes, self.files.state_folder.clone())
    }

    /// Stores a copy of the run, which is in no map yet.
    pub fn store(&self, transaction: &WriteTransaction, run: &Run) -> Result<Arc<StoredRun>> {
        let (contents, length) = (&run.contents, run.contents.length);
        if length > SMALL_RUN_BYTES {
            return self.store_in_file(|file| {
                (0..length).step_by(COPY_BYTES as usize).try_for_each(|offset| {
                    let length = COPY_BYTES.min(length - offset);
                    Ok(file.write_all(&contents.read(Place { offset, length })?)?)
                })
            });
        }
        let (id, bytes) = (new_id(), contents.read(Place { offset: 0, length })?);
        transaction.open_table(SMALL_RUNS)?.insert(id, &*bytes)?;
        Ok(self.register(id, self.in_memory(Bytes::copy_from_slice(&bytes))?))
    }

    pub fn store_in_file(
        &self,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Arc<StoredRun>> {
        let id = new_id();
        Ok(self.register(id, self.files.create(id, |file| fill(file))?))
    }

    /// For a run that no committed list has. Views that have it can go on reading it.
    pub fn close(&self, id: u64) {
        self.open.lock().remove(&id);
    }

    fn register(&self, id: u64, run: Run) -> Arc<StoredRun> {
        let stored = Arc::new(StoredRun { id, run: Arc::new(run), is_being_merged: false.into() });
        self.open.lock().insert(id, stored.clone());
        stored
    }
}

fn new_id() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}

impl ListedRun {
    pub fn statistics(&self) -> RunStatistics {
        let Run { contents, summary, .. } = &*self.stored.run;
        RunStatistics {
            bytes: contents.length,
            entries: summary.entries,
            removed: summary.removals + self.cleared_entries + summary.cleared.iter().len() as u64,
            is_being_merged: self.stored.is_being_merged.load(Ordering::SeqCst),
        }
    }
}

impl From<Vec<ListedRun>> for MapView {
    fn from(list: Vec<ListedRun>) -> Self {
        Self { runs: list.into_iter().map(|listed| listed.stored.run.clone()).collect() }
    }
}

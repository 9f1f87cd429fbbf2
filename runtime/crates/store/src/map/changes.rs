//! Adds runs to maps and takes them out, within a transaction of the store.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use bytes::Bytes;
use redb::ReadableTable;

use super::catalog::{LISTS, ListedRun, SMALL_RUN_BYTES, SMALL_RUNS, StoredRun};
use super::merge_policy::first_to_merge;
use super::merger::Merge;
use super::run_writer::RunWriter;
use super::{HashedKey, MapView};
use crate::Transaction;

/// With more runs, a transaction does its merges itself. Those that it leaves to a thread begin only
/// after its commit, and a large one can add any number of runs before that.
const MAX_RUNS: usize = 32;

/// What is to be done once a transaction has committed.
#[derive(Default)]
pub struct MapChanges {
    /// The runs that have left their maps.
    pub retired: Vec<Arc<StoredRun>>,
    /// The merges that are too large for a transaction to wait for.
    pub merges: Vec<Merge>,
}

impl Transaction<'_> {
    /// The map as this transaction has left it so far.
    pub fn map(&self, name: &str) -> Result<MapView> {
        Ok(self.catalog.list(self, name)?.into())
    }

    pub fn delete_map(&self, name: &str) -> Result<()> {
        self.retire(self.catalog.list(self, name)?)?;
        self.save_list(name, &[])
    }

    /// It replaces any map of the new name.
    pub fn rename_map(&self, name: &str, new_name: &str) -> Result<()> {
        self.delete_map(new_name)?;
        self.save_list(new_name, &self.catalog.list(self, name)?)?;
        self.save_list(name, &[])
    }

    pub(crate) fn map_names(&self) -> Result<Vec<String>> {
        self.open_table(LISTS)?.iter()?.map(|list| Ok(list?.0.value().into())).collect()
    }

    /// Puts the writes of an encoded run on top of the map.
    pub(crate) fn append_run(&self, name: &str, run: Bytes) -> Result<()> {
        let (run, mut list) = (self.catalog.in_memory(run)?, self.catalog.list(self, name)?);
        if run.summary.cleared.has_all_keys() {
            self.retire(std::mem::take(&mut list))?;
        }
        let mut cleared_entries = 0;
        for (mut start, end) in run.summary.cleared.iter() {
            for older in list.iter().rev().map(|listed| &listed.stored.run) {
                let end = end.map_or(Ok(older.summary.entries), |end| older.rank(end))?;
                cleared_entries += end.saturating_sub(older.rank(start)?);
                // What this one has cleared is counted already.
                let Some(rest) = older.summary.cleared.end_around(start).unwrap_or(Some(start))
                else {
                    break;
                };
                start = rest;
            }
        }
        list.push(ListedRun { stored: self.catalog.store(self, &run)?, cleared_entries });
        self.save_with_merges(name, list)
    }

    /// Fills a map that does not exist with copies of another store's runs.
    pub(crate) fn copy_map(&self, name: &str, mut list: Vec<ListedRun>) -> Result<()> {
        for listed in &mut list {
            listed.stored = self.catalog.store(self, &listed.stored.run)?;
        }
        self.save_list(name, &list)
    }

    /// Fills a map that does not exist. `fill` gives `count` keys in order, with their values.
    pub(crate) fn import_map(
        &self,
        name: &str,
        count: u64,
        fill: impl FnOnce(&mut dyn FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let stored = self.catalog.store_in_file(|file| {
            let mut writer = RunWriter::new(file, count);
            fill(&mut |key, value| writer.push(HashedKey::new(key), Some(value)))?;
            writer.finish(Default::default()).map(drop)
        })?;
        let list = vec![ListedRun { stored, cleared_entries: 0 }];
        // A small one is not worth an open file.
        if list.iter().all(|listed| listed.statistics().bytes <= SMALL_RUN_BYTES) {
            return self.copy_map(name, list.clone()).and_then(|()| self.retire(list));
        }
        self.save_list(name, &list)
    }

    /// Puts a merge's output in the place of its inputs, unless the map has lost those meanwhile.
    pub(super) fn install(&self, merge: Merge, output: Arc<StoredRun>) -> Result<()> {
        let mut list = self.catalog.list(self, &merge.map)?;
        self.replace_inputs(&mut list, &merge, output)?;
        let name = merge.map.clone();
        drop(merge);
        self.save_with_merges(&name, list)
    }

    fn save_with_merges(&self, name: &str, mut list: Vec<ListedRun>) -> Result<()> {
        // They are chosen again, with the runs that have come since.
        self.changes.borrow_mut().merges.retain(|merge| merge.map != name);
        while let Some(first) =
            first_to_merge(&list.iter().map(ListedRun::statistics).collect::<Vec<_>>())
        {
            let (merge, never) =
                (Merge::new(name, list[first..].to_vec(), first == 0), &AtomicBool::new(false));
            let output = if merge.input_bytes() <= SMALL_RUN_BYTES {
                self.catalog
                    .store(self, &self.catalog.in_memory(merge.write(Vec::new(), never)?.into())?)?
            } else if list.len() > MAX_RUNS {
                self.catalog.store_in_file(|file| merge.write(file, never).map(drop))?
            } else {
                self.changes.borrow_mut().merges.push(merge);
                break;
            };
            self.replace_inputs(&mut list, &merge, output)?;
        }
        self.save_list(name, &list)
    }

    fn replace_inputs(
        &self,
        list: &mut Vec<ListedRun>,
        merge: &Merge,
        stored: Arc<StoredRun>,
    ) -> Result<()> {
        let is_empty = stored.run.summary.entries == 0 && stored.run.summary.cleared.is_empty();
        let mut output = Some(ListedRun { stored, cleared_entries: merge.cleared_entries() });
        // Runs leave a map all at once or by a merge, so the other inputs follow the first.
        if let Some(first) = list.iter().position(|listed| merge.begins_with(listed)) {
            let inputs = first..first + merge.inputs.len();
            self.retire(list.splice(inputs, output.take_if(|_| !is_empty)).collect())?;
        }
        self.retire(output.into_iter().collect())
    }

    fn retire(&self, runs: Vec<ListedRun>) -> Result<()> {
        for ListedRun { stored, .. } in runs {
            self.open_table(SMALL_RUNS)?.remove(stored.id)?;
            self.changes.borrow_mut().retired.push(stored);
        }
        Ok(())
    }

    fn save_list(&self, name: &str, list: &[ListedRun]) -> Result<()> {
        let records: Vec<_> =
            list.iter().map(|listed| (listed.stored.id, listed.cleared_entries)).collect();
        let mut lists = self.open_table(LISTS)?;
        if records.is_empty() { lists.remove(name) } else { lists.insert(name, records) }?;
        Ok(())
    }
}

//! The last value of each key, read back in the order of the keys.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use redb::backends::FileBackend;
use redb::{Database, Durability, ReadableDatabase, ReadableTable, TableDefinition};

const MEMORY_BYTES: usize = 16 << 20;
/// About what an entry takes beside its key and its value.
const ENTRY_BYTES: usize = 96;
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");

pub struct SpillMap {
    folder: PathBuf,
    /// Newer than those on disk.
    recent: BTreeMap<String, Vec<u8>>,
    bytes: usize,
    disk: Option<Database>,
}

impl SpillMap {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), recent: BTreeMap::new(), bytes: 0, disk: None }
    }

    pub fn put(&mut self, key: String, value: impl Into<Vec<u8>>) -> Result<()> {
        let (overhead, value) = (key.len() + ENTRY_BYTES, value.into());
        self.bytes += overhead + value.len();
        self.bytes -= self.recent.insert(key, value).map_or(0, |old| overhead + old.len());
        if self.bytes > MEMORY_BYTES { self.spill() } else { Ok(()) }
    }

    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        match (self.recent.get(key), &self.disk) {
            (None, Some(disk)) => {
                Ok(disk.begin_read()?.open_table(VALUES)?.get(key)?.map(|row| row.value().into()))
            }
            (value, _) => Ok(value.cloned()),
        }
    }

    pub fn for_each(
        mut self,
        mut visit: impl FnMut(&str, &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        if self.disk.is_some() {
            self.spill()?;
        }
        for (key, value) in &self.recent {
            if visit(key, value)?.is_break() {
                break;
            }
        }
        let Some(disk) = &self.disk else { return Ok(()) };
        for entry in disk.begin_read()?.open_table(VALUES)?.iter()? {
            let (key, value) = entry?;
            if visit(key.value(), value.value())?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let mut write = || -> Result<()> {
            let disk = match &mut self.disk {
                Some(disk) => disk,
                none => {
                    let backend = FileBackend::new(tempfile::tempfile_in(&self.folder)?);
                    let mut builder = Database::builder();
                    none.insert(builder.set_cache_size(MEMORY_BYTES).create_with_backend(backend)?)
                }
            };
            let mut transaction = disk.begin_write()?;
            transaction.set_durability(Durability::None)?;
            let mut table = transaction.open_table(VALUES)?;
            for (key, value) in std::mem::take(&mut self.recent) {
                table.insert(&*key, &*value)?;
            }
            drop(table);
            Ok(transaction.commit()?)
        };
        write().with_context(|| format!("cannot spill to {}", self.folder.display()))?;
        self.bytes = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_its_last_value_past_the_memory_limit() {
        let mut map = SpillMap::new(&std::env::temp_dir());
        let value = |number: usize| format!("{number:0>1000}").into_bytes();
        for number in 0..50_000 {
            map.put(format!("{:05}", number % 30_000), value(number)).unwrap();
        }
        assert!(map.disk.is_some());
        assert_eq!(map.get("20000").unwrap(), Some(value(20_000)));
        let mut expected = (30_000..50_000).chain(20_000..30_000).map(value);
        let visit = |_: &str, found: &[u8]| {
            assert_eq!(Some(found), expected.next().as_deref());
            Ok(ControlFlow::Continue(()))
        };
        map.for_each(visit).unwrap();
        assert_eq!(expected.next(), None);
    }
}

//! The last value of each key, in order: in memory up to a point, and on disk beyond it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use redb::backends::FileBackend;
use redb::{Database, Durability, ReadableDatabase, ReadableTable, TableDefinition};

const MEMORY_BYTES: usize = 16 << 20;
/// About what an entry takes beside its text.
const ENTRY_BYTES: usize = 96;
const VALUES: TableDefinition<&str, &str> = TableDefinition::new("values");

pub struct Digest {
    folder: PathBuf,
    /// Newer than those on disk.
    recent: BTreeMap<String, String>,
    bytes: usize,
    /// In a file with no name.
    disk: Option<Database>,
}

impl Digest {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), recent: BTreeMap::new(), bytes: 0, disk: None }
    }

    pub fn put(&mut self, key: String, value: String) -> Result<()> {
        let weight = key.len() + ENTRY_BYTES;
        self.bytes += weight + value.len();
        self.bytes -= self.recent.insert(key, value).map_or(0, |old| weight + old.len());
        if self.bytes > MEMORY_BYTES { self.spill() } else { Ok(()) }
    }

    pub fn get(&self, key: &str) -> Result<Option<String>> {
        match (self.recent.get(key), &self.disk) {
            (None, Some(disk)) => {
                Ok(disk.begin_read()?.open_table(VALUES)?.get(key)?.map(|own| own.value().into()))
            }
            (value, _) => Ok(value.cloned()),
        }
    }

    /// Gives the values, until `take` says false.
    pub fn each(mut self, mut take: impl FnMut(&str) -> Result<bool>) -> Result<()> {
        if self.disk.is_some() {
            self.spill()?;
        }
        let mut goes_on = true;
        for value in self.recent.values() {
            goes_on = goes_on && take(value)?;
        }
        let Some(disk) = &self.disk else { return Ok(()) };
        for entry in disk.begin_read()?.open_table(VALUES)?.iter()? {
            if !take(entry?.1.value())? {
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
                    let file = tempfile::tempfile_in(&self.folder)?;
                    none.insert(
                        Database::builder()
                            .set_cache_size(MEMORY_BYTES)
                            .create_with_backend(FileBackend::new(file))?,
                    )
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
        write().with_context(|| format!("cannot spool to {}", self.folder.display()))?;
        self.bytes = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_its_last_value_past_the_memory_limit() {
        let mut digest = Digest::new(&std::env::temp_dir());
        let value = |number: usize| format!("{number:0>1000}");
        for number in 0..50_000 {
            digest.put(format!("{:05}", number % 30_000), value(number)).unwrap();
        }
        assert!(digest.disk.is_some());
        assert_eq!(digest.get("20000").unwrap(), Some(value(20_000)));
        let mut expected = (30_000..50_000).chain(20_000..30_000).map(value);
        let take = |own: &str| {
            assert_eq!(Some(own), expected.next().as_deref());
            Ok(true)
        };
        digest.each(take).unwrap();
        assert_eq!(expected.next(), None);
    }
}

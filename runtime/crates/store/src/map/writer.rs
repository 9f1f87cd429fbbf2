//! Changes a map within a transaction of the store.

use std::ops::ControlFlow;

use anyhow::Result;

use super::{HashedKey, MapView, Memtable};
use crate::Transaction;

/// More writes than this become a run before the transaction ends.
const MEMTABLE_BYTES: usize = 12 << 20;

/// Its reads see its own writes.
pub struct MapWriter<'w> {
    transaction: &'w Transaction<'w>,
    name: &'w str,
    memtable: Memtable,
    stored: MapView,
}

impl Transaction<'_> {
    /// A map that has never been written is empty.
    pub fn update_map<T>(
        &self,
        name: &str,
        update: impl FnOnce(&mut MapWriter) -> Result<T>,
    ) -> Result<T> {
        let (memtable, stored) = (Memtable::default(), self.map(name)?);
        let mut writer = MapWriter { transaction: self, name, memtable, stored };
        let outcome = update(&mut writer)?;
        writer.flush().map(|()| outcome)
    }
}

impl MapWriter<'_> {
    pub fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let key = HashedKey::new(key);
        match self.memtable.get(key) {
            Some(value) => Ok(value.map(Vec::from)),
            None => Ok(self.stored.get_hashed(key)?.map(|value| value.to_vec())),
        }
    }

    /// With no value, it removes the key.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.memtable.put(HashedKey::new(key), value);
        if self.memtable.dirty_bytes() > MEMTABLE_BYTES { self.flush() } else { Ok(()) }
    }

    /// As [`MapView::scan`].
    pub fn scan(
        &mut self,
        start: &[u8],
        visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.stored.scan_under(Some(&mut self.memtable), (start, None), visit)
    }

    /// Keeps the entries whose key and value `keeps` accepts.
    pub fn retain(&mut self, mut keeps: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        self.flush()?;
        let all = self.stored.clone();
        all.for_each(|key, value| if keeps(key, value) { Ok(()) } else { self.set(key, None) })
    }

    fn flush(&mut self) -> Result<()> {
        if self.memtable.dirty_bytes() > 0 {
            let run = std::mem::take(&mut self.memtable).to_run()?;
            self.transaction.append_run(self.name, run)?;
            self.stored = self.transaction.map(self.name)?;
        }
        Ok(())
    }
}

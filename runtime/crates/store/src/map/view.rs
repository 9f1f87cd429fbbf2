//! Reads a map as it was at one moment.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;

use super::merge::merge;
use super::{HashedKey, Memtable, Run};

/// Later writes to the map do not change it. The default is an empty map.
#[derive(Clone, Default)]
pub struct MapView {
    /// Oldest first.
    pub(crate) runs: Vec<Arc<Run>>,
}

impl MapView {
    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_hashed(HashedKey::new(key))
    }

    pub(crate) fn get_hashed(&self, key: HashedKey) -> Result<Option<Bytes>> {
        for run in self.runs.iter().rev() {
            if let Some(value) = run.get(key)? {
                return Ok(value);
            }
        }
        Ok(None)
    }

    /// Gives the keys and values from `start` on, in order, until `visit` breaks.
    pub fn scan(
        &self,
        start: &[u8],
        visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.scan_under(&mut [], (start, None), visit)
    }

    pub fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        self.scan(&[], |key, value| visit(key, value).map(ControlFlow::Continue))
    }

    /// Reads the whole map.
    pub fn count(&self) -> Result<u64> {
        let mut count = 0;
        self.for_each(|_, _| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }

    pub fn is_empty(&self) -> Result<bool> {
        let mut is_empty = true;
        self.scan(&[], |_, _| {
            is_empty = false;
            Ok(ControlFlow::Break(()))
        })?;
        Ok(is_empty)
    }

    /// Like [`scan`](Self::scan), with later writes on top. The memtables come newest first.
    pub(crate) fn scan_under(
        &self,
        memtables: &mut [&mut Memtable],
        (start, end): (&[u8], Option<&[u8]>),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        memtables.iter_mut().for_each(|memtable| memtable.order());
        let in_memory = memtables.iter().map(|memtable| Ok(memtable.layer(start)));
        let layers = in_memory.chain(self.runs.iter().rev().map(|run| run.layer(start, end)));
        merge(layers.collect::<Result<_>>()?, end, |(key, value)| {
            value.map_or(Ok(ControlFlow::Continue(())), |value| visit(key, value))
        })
    }
}

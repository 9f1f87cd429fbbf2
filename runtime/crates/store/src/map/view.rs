//! Reads a map as it was at one moment.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;

use super::merge::merge;
use super::{HashedKey, Memtable, Run};

/// A scan that steps over so many removals in a row clears their range, which later scans skip at
/// once. Otherwise taking the first key again and again would take the square of their number.
const REMOVALS_TO_CLEAR: usize = 64;

/// A range in which a scan has found only removals.
#[derive(Default)]
struct Gap {
    start: Vec<u8>,
    end: Vec<u8>,
    removals: usize,
}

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
        self.scan_under(None, (start, None), visit)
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

    /// No less than [`count`](Self::count), and known without a read.
    pub fn estimate(&self) -> u64 {
        self.runs.iter().map(|run| run.summary.entries).sum()
    }

    pub fn is_empty(&self) -> Result<bool> {
        let mut is_empty = true;
        self.scan(&[], |_, _| {
            is_empty = false;
            Ok(ControlFlow::Break(()))
        })?;
        Ok(is_empty)
    }

    /// Like [`scan`](Self::scan), with later writes on top.
    pub(crate) fn scan_under(
        &self,
        mut memtable: Option<&mut Memtable>,
        (start, end): (&[u8], Option<&[u8]>),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        memtable.iter_mut().for_each(|memtable| memtable.order());
        let in_memory = memtable.iter().map(|memtable| Ok(memtable.layer(start)));
        let layers = in_memory.chain(self.runs.iter().rev().map(|run| run.layer(start, end)));
        let (mut gap, mut gaps) = (Gap { start: start.into(), ..Gap::default() }, Vec::new());
        merge(layers.collect::<Result<_>>()?, end, |(key, value)| {
            let Some(value) = value else {
                gap.removals += 1;
                set_successor(&mut gap.end, key);
                return Ok(ControlFlow::Continue(()));
            };
            if gap.removals >= REMOVALS_TO_CLEAR && memtable.is_some() {
                gaps.push(std::mem::take(&mut gap));
            }
            gap.removals = 0;
            set_successor(&mut gap.start, key);
            visit(key, value)
        })?;
        gaps.extend((gap.removals >= REMOVALS_TO_CLEAR).then_some(gap));
        if let Some(memtable) = memtable {
            gaps.iter().for_each(|gap| memtable.clear(&gap.start, Some(&gap.end)));
        }
        Ok(())
    }
}

/// Makes `successor` the least key above this one.
fn set_successor(successor: &mut Vec<u8>, key: &[u8]) {
    successor.clear();
    successor.extend_from_slice(key);
    successor.push(0);
}

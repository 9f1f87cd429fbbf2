//! Reads a memtable's dirty entries in the order of their keys.

use std::collections::btree_map;

use anyhow::Result;

use super::Memtable;
use super::arena::Position;
use super::sort_key::SortKey;
use crate::map::Write;
use crate::map::merge::{Cursor, Layer};

struct MemtableCursor<'t> {
    table: &'t Memtable,
    rest: btree_map::Range<'t, SortKey, Position>,
    current: Option<Write<'t>>,
}

impl Memtable {
    /// Makes the writes so far visible to [`layer`](Self::layer).
    pub fn order(&mut self) {
        for at in &self.unordered {
            if self.is_dirty(*at) {
                self.ordered.insert(SortKey::of(self.arena.key(*at)), *at);
            }
        }
        self.unordered.clear();
    }

    pub(in crate::map) fn layer(&self, start: &[u8]) -> Layer<'_> {
        debug_assert!(self.unordered.is_empty());
        let rest = self.ordered.range(SortKey::of(start)..);
        let mut cursor = Box::new(MemtableCursor { table: self, rest, current: None });
        cursor.step();
        Layer { cursor, cleared: &self.cleared }
    }
}

impl MemtableCursor<'_> {
    fn step(&mut self) {
        self.current = self.rest.next().map(|(_, at)| self.table.arena.read(*at));
    }
}

impl Cursor for MemtableCursor<'_> {
    fn current(&self) -> Option<Write<'_>> {
        self.current
    }

    fn advance(&mut self) -> Result<()> {
        self.step();
        Ok(())
    }

    fn seek(&mut self, key: &[u8]) -> Result<()> {
        self.rest = self.table.ordered.range(SortKey::of(key)..);
        self.advance()
    }
}

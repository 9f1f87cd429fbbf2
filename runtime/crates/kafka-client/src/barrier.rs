//! A barrier marks DDL that no worker may apply until every partition has been read up to it.

use std::collections::BTreeMap;

use plugin_sdk::Row;
use serde::{Deserialize, Serialize};

use crate::ShapeEntry;

/// Only this many of the latest barriers keep their previous entry, because a message's size is
/// limited.
const KEPT_ENTRIES: usize = 8;

/// Part of an [`ShapeEntry`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Barrier {
    /// The version of the first entry after the barrier.
    pub version: i64,
    /// Each partition's first offset after the barrier.
    pub offsets: Vec<i64>,
    /// Every row was deleted before the barrier, so readers past it need no earlier message.
    pub is_empty: bool,
    /// Each renamed column's new name, by its old one.
    pub renamed: BTreeMap<String, String>,
    /// The last entry before the barrier, without its list of barriers.
    pub before: Option<Box<ShapeEntry>>,
}

impl Barrier {
    /// None for a partition that the sink does not use.
    pub fn offset(&self, partition: i32) -> Option<i64> {
        self.offsets.get(usize::try_from(partition).ok()?).copied()
    }
}

impl ShapeEntry {
    /// Puts a barrier between `earlier` and this one.
    pub fn add_barrier(
        &mut self,
        earlier: &ShapeEntry,
        offsets: Vec<i64>,
        is_empty: bool,
        renamed: BTreeMap<String, String>,
    ) {
        let before = Some(Box::new(ShapeEntry { barriers: Vec::new(), ..earlier.clone() }));
        self.barriers = earlier.barriers.clone();
        self.barriers.push(Barrier { version: self.version, offsets, is_empty, renamed, before });
        self.barriers.iter_mut().rev().skip(KEPT_ENTRIES).for_each(|old| old.before = None);
    }

    /// The entry for a reader that has yet to pass the barrier at `index`.
    pub fn before_barrier(&self, index: usize) -> Option<ShapeEntry> {
        let before = self.barriers.get(index)?.before.as_deref()?.clone();
        Some(ShapeEntry {
            barriers: self.barriers[..index].into(),
            fault: self.fault.clone(),
            ..before
        })
    }

    /// The version of the last barrier, or 0.
    pub fn last_barrier(&self) -> i64 {
        self.barriers.last().map_or(0, |barrier| barrier.version)
    }

    /// The partition's offset of the last barrier at which the table was empty, or 0.
    pub fn first_offset(&self, partition: i32) -> i64 {
        let emptied = self.barriers.iter().rfind(|barrier| barrier.is_empty);
        emptied.and_then(|barrier| barrier.offset(partition)).unwrap_or(0)
    }

    /// Gives the current names to the columns of a row that was written under `version`.
    pub fn rename_since(&self, version: i64, row: &mut Row) {
        for Barrier { renamed, .. } in self.barriers.iter().filter(|later| later.version > version)
        {
            row.retain(|name| {
                if let Some(new) = renamed.get(&**name) {
                    *name = new.clone().into();
                }
                true
            });
        }
    }
}

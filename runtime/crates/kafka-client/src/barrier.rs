//! DDL that no worker may apply until every partition is read up to it.

use std::collections::BTreeMap;

use plugin_sdk::Row;
use serde::{Deserialize, Serialize};

use crate::Entry;

/// So many of the latest barriers keep the entry from before them, as a message has a limit.
const KEPT_ENTRIES: usize = 8;

/// Part of an [`Entry`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Barrier {
    /// That of the first entry behind it.
    pub version: i64,
    /// By partition, the first offset behind it.
    pub offsets: Vec<i64>,
    /// Every row was deleted before it, so the earlier messages are of no use behind it.
    pub is_empty: bool,
    /// Each renamed column's new name, by its old one.
    pub renamed: BTreeMap<String, String>,
    /// The last entry before it, less its barriers.
    pub before: Option<Box<Entry>>,
}

impl Barrier {
    /// None for a partition that the sink does not use.
    pub fn offset(&self, partition: i32) -> Option<i64> {
        self.offsets.get(usize::try_from(partition).ok()?).copied()
    }
}

impl Entry {
    /// Puts a barrier between `earlier` and this one.
    pub fn add_barrier(
        &mut self,
        earlier: &Entry,
        offsets: Vec<i64>,
        is_empty: bool,
        renamed: BTreeMap<String, String>,
    ) {
        let before = Some(Box::new(Entry { barriers: Vec::new(), ..earlier.clone() }));
        self.barriers = earlier.barriers.clone();
        self.barriers.push(Barrier { version: self.version, offsets, is_empty, renamed, before });
        self.barriers.iter_mut().rev().skip(KEPT_ENTRIES).for_each(|old| old.before = None);
    }

    /// The entry for a reader that has yet to pass the barrier at `index`.
    pub fn before_barrier(&self, index: usize) -> Option<Entry> {
        let before = self.barriers.get(index)?.before.as_deref()?.clone();
        Some(Entry { barriers: self.barriers[..index].into(), fault: self.fault.clone(), ..before })
    }

    /// 0 for none.
    pub fn last_barrier(&self) -> i64 {
        self.barriers.last().map_or(0, |barrier| barrier.version)
    }

    /// Where the last barrier that began with no rows is in the partition; 0 for none.
    pub fn first_offset(&self, partition: i32) -> i64 {
        let emptied = self.barriers.iter().rfind(|barrier| barrier.is_empty);
        emptied.and_then(|barrier| barrier.offset(partition)).unwrap_or(0)
    }

    /// Gives today's names to the columns of a row that was written under `version`.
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

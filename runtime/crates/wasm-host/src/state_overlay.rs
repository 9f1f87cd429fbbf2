//! Lets several instances of a plugin use one state at once. Each reads it as it was, under its own
//! writes, and those reach the state only if no instance has used an entry that another has written.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cdc_store::PluginState;
use foldhash::HashMap;
use plugin_sdk::packed_writes::{self, Write};
use xxhash_rust::xxh3::xxh3_64;

const MAX_WRITTEN_BYTES: usize = 16 << 20;
const MAX_KEYS: usize = 1 << 20;

pub struct StateOverlay {
    state: Arc<PluginState>,
    accesses: Accesses,
}

/// What one instance has read and written.
#[derive(Default)]
pub struct Accesses {
    /// Packed, oldest first.
    writes: Vec<u8>,
    /// By the hash of each key, the offset of its latest write, if it has one.
    keys: HashMap<u64, Option<usize>>,
}

impl StateOverlay {
    pub fn new(state: Arc<PluginState>) -> Self {
        Self { state, accesses: Accesses::default() }
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let Accesses { writes, keys } = &mut self.accesses;
        ensure!(keys.len() < MAX_KEYS, "it has read too much state");
        let offset = *keys.entry(xxh3_64(key)).or_default();
        let Some((written, value)) = offset.and_then(|at| packed_writes::take(&mut &writes[at..]))
        else {
            return self.state.peek(key);
        };
        ensure!(written == key, "two keys of its state have one hash");
        Ok(value.map(Vec::from))
    }

    pub fn write(&mut self, (key, value): Write) -> Result<()> {
        let Accesses { writes, keys } = &mut self.accesses;
        keys.insert(xxh3_64(key), Some(writes.len()));
        packed_writes::push(writes, key, value);
        ensure!(writes.len() <= MAX_WRITTEN_BYTES, "it has written too much state");
        Ok(())
    }

    /// Whether each write has stored what the state already has.
    pub fn changes_nothing(&self) -> Result<bool> {
        self.accesses.writes().try_fold(true, |so_far, (key, value)| {
            Ok(so_far && self.state.peek(key)?.as_deref() == value)
        })
    }

    pub fn into_accesses(self) -> Accesses {
        self.accesses
    }
}

impl Accesses {
    pub fn writes(&self) -> impl Iterator<Item = Write<'_>> {
        let mut rest = &self.writes[..];
        std::iter::from_fn(move || packed_writes::take(&mut rest))
    }

    /// No less than the memory that its writes will take in the state.
    pub fn most_bytes(&self) -> usize {
        self.writes.len() * 4
    }

    /// Whether one instance may have written an entry that another has read or written.
    pub fn conflict<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> bool {
        let mut is_written = HashMap::default();
        is_written.reserve(all.clone().map(|accesses| accesses.keys.len()).sum());
        all.flat_map(|accesses| &accesses.keys).any(|(key, write)| match is_written.entry(*key) {
            Entry::Occupied(earlier) => *earlier.get() || write.is_some(),
            Entry::Vacant(entry) => {
                entry.insert(write.is_some());
                false
            }
        })
    }
}

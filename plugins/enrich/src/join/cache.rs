//! Caches the values of recently joined right rows, which saves most lookups a call to the host.

use std::cell::{Cell, RefCell};

use foldhash::HashMap;
use plugin_sdk::Result;

use super::columns::CopiedValues;

const MAX_BYTES: usize = 8 << 20;
/// The estimated memory of an entry or a value, beyond its bytes.
const OVERHEAD_BYTES: usize = 48;

/// Remembers misses too, and is emptied whenever it is full.
#[derive(Default)]
pub struct LookupCache {
    /// By the key in the state.
    entries: RefCell<HashMap<Vec<u8>, CopiedValues>>,
    bytes: Cell<usize>,
}

impl LookupCache {
    pub fn get(
        &self,
        key: Vec<u8>,
        read: impl FnOnce(&[u8]) -> Result<CopiedValues>,
    ) -> Result<CopiedValues> {
        if let Some(values) = self.entries.borrow().get(&key) {
            return Ok(values.clone());
        }
        let values = read(&key)?;
        let lengths =
            values.iter().flat_map(|values| values.iter()).map(|value| value.json().len());
        let bytes: usize = lengths.chain([key.len()]).map(|length| length + OVERHEAD_BYTES).sum();
        if self.bytes.get() + bytes > MAX_BYTES {
            self.clear();
        }
        self.bytes.set(self.bytes.get() + bytes);
        self.entries.borrow_mut().insert(key, values.clone());
        Ok(values)
    }

    pub fn remove(&self, key: &[u8]) {
        self.entries.borrow_mut().remove(key);
    }

    pub fn clear(&self) {
        self.entries.take();
        self.bytes.set(0);
    }
}

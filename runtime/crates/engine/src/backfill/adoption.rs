//! Keeps the keys that a sink has written in step with a repair.

use std::collections::BTreeMap;

use anyhow::Result;
use cdc_core::Shutdown;
use cdc_sink_kit::Policy;
use cdc_sink_kit::ownership::WrittenKeys;
use plugin_sdk::Row;

/// The live run records its own keys between these writes.
const KEYS_PER_WRITE: usize = 16_384;

/// Adds keys to a list, or removes them, a few at a time.
pub struct KeyRecorder<'k> {
    pub keys: WrittenKeys,
    policy: &'k Policy,
    shutdown: &'k Shutdown,
    changes: BTreeMap<String, bool>,
}

impl<'k> KeyRecorder<'k> {
    pub fn new(keys: WrittenKeys, policy: &'k Policy, shutdown: &'k Shutdown) -> Self {
        Self { keys, policy, shutdown, changes: BTreeMap::new() }
    }

    /// `json` is a row of the pipeline's, or its key.
    pub fn record(&mut self, json: &str, is_written: bool) -> Result<()> {
        let (mut row, mut key) = (Row::parse(json)?, String::new());
        self.policy.add_policy_columns(&mut row);
        self.keys.encode(&row, &mut key)?;
        self.changes.insert(key, is_written);
        if self.changes.len() >= KEYS_PER_WRITE { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.shutdown.check()?;
        self.keys.apply(&std::mem::take(&mut self.changes))
    }
}

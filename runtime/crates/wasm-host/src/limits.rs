//! Defines the limits on the memory, time and output of one transform.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, Serializer};

const MAX_STACK: ByteSize = ByteSize::mib(64);
/// The stack of a thread that calls plugins: the largest that a plugin may have, and room for the host.
pub const THREAD_STACK_BYTES: usize = MAX_STACK.0 as usize + (8 << 20);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// The default has room for a join to change the largest row. Only what is used is taken.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub memory: ByteSize,
    /// Entries in the plugin's tables of functions, which lie outside its memory.
    pub table: u64,
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub stack: ByteSize,
    /// How long the plugin may run without handing over output.
    #[serde(with = "jiff::fmt::serde::unsigned_duration::friendly::compact::required")]
    #[schemars(with = "String")]
    pub deadline: Duration,
    /// What one call may emit. It spools to disk, which an endless plugin would fill.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub output: ByteSize,
    /// A key and its value. The default has room for the largest row.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub state_value: ByteSize,
    /// What one batch may write. It waits in the host's memory for the checkpoint.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub state_writes: ByteSize,
    /// Lines a second.
    pub log_rate: u32,
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub module: ByteSize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: ByteSize::gib(1),
            table: 1 << 20,
            stack: ByteSize::mib(1),
            deadline: Duration::from_secs(10),
            output: ByteSize::gib(16),
            state_value: ByteSize::mib(64),
            state_writes: ByteSize::gib(2),
            log_rate: 100,
            module: ByteSize::mib(128),
        }
    }
}

impl Limits {
    pub fn check(&self) -> Result<()> {
        let allowed = ByteSize::kib(16)..=MAX_STACK;
        ensure!(allowed.contains(&self.stack), "`stack` must be from 16 KiB to {MAX_STACK}");
        Ok(())
    }
}

/// The end of a message about an exceeded limit.
pub fn raise_limit_hint(key: &str) -> String {
    format!("if that is right, raise limits.{key}")
}

fn size_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": ["string", "integer"]})
}

/// `ByteSize` would round.
fn exact_bytes<S: Serializer>(size: &ByteSize, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(size.as_u64())
}

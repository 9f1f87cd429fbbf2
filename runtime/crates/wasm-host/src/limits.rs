//! Defines the limits on the memory, time and output of one transform.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, Serializer};

pub const MAX_INSTANCES: usize = 64;
const MAX_STACK: ByteSize = ByteSize::mib(64);
/// The stack of a thread that calls plugins: the largest that a plugin may have, and room for the host.
pub const THREAD_STACK_BYTES: usize = MAX_STACK.0 as usize + (8 << 20);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// Limits the plugin's memory, and the shapes it emits per batch. Memory is allocated only as
    /// needed. The default lets a join change a 32 MiB row. Default: `"1 GiB"`.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub memory: ByteSize,
    /// Limits the entries in the plugin's function tables. Default: `1048576`.
    pub table: u64,
    /// The call stack's size, from 16 KiB to 64 MiB. Rust has a second 1 MiB stack within `memory`.
    /// Default: `"1 MiB"`.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub stack: ByteSize,
    /// Limits the wall-clock time without output or progress in a state scan. Default: `"10s"`.
    #[serde(with = "jiff::fmt::serde::unsigned_duration::friendly::compact::required")]
    #[schemars(with = "String")]
    pub deadline: Duration,
    /// Limits one call's output, which spools to the state folder. Default: `"16 GiB"`.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub output: ByteSize,
    /// Limits one state key with its value. Default: `"64 MiB"`.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub state_value: ByteSize,
    /// Limits one batch's state writes, which wait in memory. Default: `"2 GiB"`.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub state_writes: ByteSize,
    /// Log lines per second, each cut to 2,000 characters. Further lines are dropped.
    /// Default: `100`.
    pub log_rate: u32,
    /// Limits the plugin's file size. Default: `"128 MiB"`.
    #[serde(serialize_with = "exact_bytes")]
    #[schemars(schema_with = "size_schema")]
    pub module: ByteSize,
    /// How many instances of the plugin share its rows, from 1 to 64. Default: by its speed and
    /// the cores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instances: Option<usize>,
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
            instances: None,
        }
    }
}

impl Limits {
    pub fn check(&self) -> Result<()> {
        let allowed = ByteSize::kib(16)..=MAX_STACK;
        ensure!(allowed.contains(&self.stack), "`stack` must be from 16 KiB to {MAX_STACK}");
        let is_allowed = |count| (1..=MAX_INSTANCES).contains(&count);
        ensure!(
            self.instances.is_none_or(is_allowed),
            "`instances` must be from 1 to {MAX_INSTANCES}"
        );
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

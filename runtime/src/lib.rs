//! Change data capture: a source's committed changes, through WebAssembly plugins, into sinks.
//!
//! ```text
//! source ──► plugin ─► plugin ─► … ──► sinks
//!    ▲                                   │ acknowledged
//!    └────────────── checkpoint ◄────────┘
//! ```
#![cfg_attr(
    not(feature = "kafka"),
    allow(dead_code, unused_imports, reason = "only Kafka has workers")
)]

mod author;
mod checkpoint;
pub mod cli;
mod config;
mod crash;
mod event;
mod findings;
mod flink;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod init;
#[cfg(feature = "kafka")]
mod kafka;
mod log;
mod monitor;
mod mysql_client;
mod pipeline;
mod plugin;
mod sink;
mod source;

#[doc(hidden)]
pub use source::oracle::time_decoding;

/// The remedy for every fault after which the changes alone cannot bring the targets up to date.
const RESYNC: &str =
    "run `cdc-run resync` on the pipeline file, which reads the source again and mends the targets";

#[cfg(not(feature = "kafka"))]
const NO_KAFKA: &str = "this cdc-run was built without its `kafka` feature; install one with it";

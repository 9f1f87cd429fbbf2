//! Tests of the built binary. Those that need a server fail without it; `./dev test` starts both.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a helper's panic is its test's failure")]

mod cli;
mod elasticsearch_sink;
mod engine;
mod file_source;
mod flink;
mod kafka;
mod mysql_sink;
mod mysql_source;
mod oracle_source;
mod sinks;
mod support;
mod transforms;

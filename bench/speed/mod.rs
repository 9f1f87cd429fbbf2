//! Measures throughput and latency. Each run's result is compared with one that is computed here.

pub mod backfill;
pub mod binlog;
pub mod cascades;
pub mod flink;
pub mod growth;
pub mod idle;
pub mod instances;
pub mod latency;
pub mod live_join;
pub mod logminer;
pub mod mysql_sink;
mod orders_table;
pub mod plugin;
pub mod postgres;
pub mod queries;
pub mod restart;
pub mod search_sink;
mod steady_load;
pub mod workers;

//! Rates and delays. Each run's result is compared with one that is worked out here.

pub mod binlog;
pub mod flink;
pub mod growth;
pub mod idle;
pub mod latency;
pub mod logminer;
pub mod mysql_sink;
pub mod plugin;
pub mod search_sink;
pub mod workers;

//! Tests the Kafka sink, and the workers that read from Kafka.

mod connections;
mod debezium;
mod failover;
pub mod sink;
mod workers;

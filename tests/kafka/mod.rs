//! Tests the Kafka sink, and the workers that read from Kafka.

mod connections;
mod debezium;
mod failover;
mod sink;
mod workers;

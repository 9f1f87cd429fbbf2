//! The Kafka source and sink share this crate: the clients, and the formats of what topics hold.

mod barrier;
mod catalog;
mod cluster;
mod connection;
mod error_recorder;
mod fetcher;
pub mod message;
mod security;

pub use self::barrier::Barrier;
pub use self::catalog::{ShapeCatalog, ShapeEntry};
pub use self::cluster::{
    Cluster, Offsets, TopicConfig, Unavailable, fetch_committed, partition_list, probe,
};
pub use self::connection::{ConnectionConfig, ConnectionSettings};
pub use self::error_recorder::ErrorRecorder;
pub use self::fetcher::{Fetcher, POLL_INTERVAL};

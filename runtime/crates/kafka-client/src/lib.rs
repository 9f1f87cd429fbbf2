//! What the Kafka sink and the Kafka source have in common: the client, and what the topics hold.

mod access;
mod barrier;
mod catalog;
mod cluster;
mod fetcher;
pub mod message;
mod security;

pub use self::access::{Access, ErrorRecorder, Keys};
pub use self::barrier::Barrier;
pub use self::catalog::{Catalog, Entry};
pub use self::cluster::{Away, Cluster, Offsets, Retention, committed_by, list_of, probe};
pub use self::fetcher::{Fetcher, POLL};

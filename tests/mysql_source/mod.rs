//! Tests the MySQL source. Each test starts a source server for itself.

mod check;
mod ddl;
mod events;
mod histories;
mod positions;
mod snapshot;
mod types;

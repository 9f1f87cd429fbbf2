//! Tests the MySQL source. Each test starts a private source server.

mod check;
mod ddl;
mod events;
mod histories;
mod positions;
mod rate_limit;
mod record;
mod snapshot;
mod types;

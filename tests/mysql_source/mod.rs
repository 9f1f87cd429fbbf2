//! Tests the MySQL source. Each test starts a private source server.

mod cascades;
mod check;
mod ddl;
mod events;
mod histories;
mod myisam;
mod positions;
mod rate_limit;
mod record;
mod schema_history;
mod snapshot;
mod types;
mod unlogged_ddl;

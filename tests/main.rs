//! Tests of the built binary. Those that need a server fail without it; `./dev test` starts both.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a helper's panic is its test's failure")]

mod bad_input;
mod binlog_check;
mod binlog_ddl;
mod binlog_events;
mod binlog_histories;
mod binlog_positions;
mod binlog_snapshot;
mod binlog_types;
mod convergence;
mod dead_letters;
mod elasticsearch_sink;
mod examples;
mod large_transactions;
mod live_check;
mod live_faults;
mod live_histories;
mod live_record;
mod live_scenarios;
mod made_keys;
mod mysql_faults;
mod mysql_sink;
mod oracle_cases;
mod oracle_ddl;
mod oracle_redo;
mod plugin_authors;
mod plugin_sandbox;
mod resume;
mod schema_changes;
mod stock_plugins;
mod support;
mod swaps;

//! Tests what all sinks share: policies, ownership of rows, and connections.

mod connections;
mod encryption;
mod existing_targets;
mod ownership;
mod policies;
mod schema_changes;

//! Tests what the engine promises with any connector: resuming, swaps, repairs and convergence.

mod backfill;
mod backlog;
mod convergence;
mod dead_letters;
mod fault_suite;
mod large_rows;
mod lifecycle;
mod random_ddl;
mod resume;
mod resync;
mod sources;
mod stored_state;
mod swaps;
mod verify;

//! Change data capture: a source's committed changes, through WebAssembly plugins, into sinks.
//!
//! ```text
//! source ──► plugin ─► plugin ─► … ──► sinks
//!    ▲                                   │ acknowledged
//!    └────────────── checkpoint ◄────────┘
//! ```

mod author;
mod checkpoint;
pub mod cli;
mod config;
mod event;
mod findings;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod mysql_client;
mod pipeline;
mod plugin;
mod sink;
mod source;

/// The remedy for every fault after which the targets cannot be brought up to date.
const START_OVER: &str = "start over: delete the state folder, drop the pipeline's target tables \
    and indices and its rows in _cdc_run_position, and run again from a snapshot";

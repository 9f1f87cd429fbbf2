//! Brings the targets to what the pipeline gives over the source's present rows, while changes go
//! on flowing. Edits of the pipeline, `resync` and the retry of dead letters all end here.
//!
//! 1. **Read.** A [`Generation`], which is a second run with its own state and its own connection
//!    to the source, copies the tables in the [`Scope`] into the [expected rows](ExpectedRows).
//! 2. **Switch.** Both runs are brought to one position, and the generation's state takes the place
//!    of the live one.
//! 3. **Repair.** The live run keeps the expected rows up to date. Each target is compared with
//!    them, and gets what differs in small writes between the batches.

mod adoption;
mod builder;
pub mod compare;
pub mod expected;
mod generation;
pub mod owned;
mod preflight;
mod progress;
pub mod repair;
mod retry;
mod rows;
mod scope;
mod selection;
mod shape_guard;
pub mod switch;
mod touched;
mod work;
mod write_order;
mod writer;

pub use self::builder::{Builder, CaughtUp};
pub use self::expected::SharedRows;
pub use self::generation::{Generation, run_into};
pub use self::scope::Scope;
pub use self::shape_guard::{OutdatedTables, RepairOutdated, ShapeGuard};
pub use self::work::{Work, pipeline_digest};

//! Defines the [`Sink`] trait and the parts that sinks share: settings, policies, compaction and
//! row ownership.
//!
//! A new sink implements [`Sink`] and exports a [`SinkConnector`] for the program's registry.
//! [`discard`] is the smallest example.

pub mod compaction;
mod connector;
mod delivery;
pub mod discard;
mod error;
pub mod options;
pub mod ownership;
mod pending_repairs;
pub mod policy;
pub mod print;
pub mod reader;
mod route;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use cdc_core::event::BatchEnd;
use cdc_core::findings::Findings;
use cdc_core::source_catalog::SourceCatalog;
use cdc_store::{SinkJournal, SinkRecord};
use plugin_sdk::{Shape, TableName};

pub use self::connector::{BuiltSink, RoutedSink, SinkConfig, SinkConnector, build_sinks};
pub use self::delivery::{Delivery, SinkContext};
pub use self::error::{MustReopen, RowRejected, TransientError, TruncateRefused, retry_transient};
pub use self::pending_repairs::PendingRepairs;
pub use self::policy::Policy;
pub use self::reader::{ComparableRow, TargetReader};
pub use self::route::{Route, Target, TargetOf};

/// Writes a pipeline's changes to one destination. Only [`write`](Self::write) is required.
///
/// The engine guarantees:
///
/// - Calls never overlap, and batches arrive in order.
/// - `open` is called before the first `write`.
/// - In every run, a table's shape (its schema) arrives before its rows.
///
/// The sink must guarantee:
///
/// - **Idempotence.** After a crash the batches since the checkpoint are replayed, perhaps with
///   other boundaries. The target must end up as if each change had been applied once.
/// - **Cancellation.** At a shutdown the running future is dropped at an `await`, and the sink is
///   then dropped outside any tokio context. Code that blocks its thread must watch the run's
///   shutdown itself.
/// - **Ownership.** It deletes only this pipeline's rows. [`Delivery::ownership`] knows which those
///   are.
/// - **Fencing.** A batch with an [assignment](Delivery::assignment) comes from one of several
///   workers. It must not overwrite a row written under a later assignment, and fails with
///   [`Fenced`](cdc_core::event::Fenced) when it meets one.
///
/// A [`TransientError`] is retried with backoff. Any other error stops the pipeline.
#[async_trait(?Send)]
pub trait Sink: Send {
    /// Runs the checks of `open` for `cdc-run check`, and checks that each existing target can hold
    /// the rows of its table in `shapes`. It must change nothing. `start_state` is `None` while the
    /// pipeline is running.
    async fn check(&mut self, _history: Option<&SinkStartState>, _shapes: &[Shape]) -> Result<()> {
        Ok(())
    }

    /// Tests, for `cdc-run check` alone, that the user may create and write the targets. It must change
    /// nothing. It comes before `check`, as a target that the user may not see looks like a missing one.
    async fn check_privileges(
        &mut self,
        _shapes: &[Shape],
        _findings: &mut Findings,
    ) -> Result<()> {
        Ok(())
    }

    /// Identifies the server, if a source could capture that kind of server. The engine uses this
    /// to notice a pipeline that would read its own writes.
    async fn server(&mut self) -> Result<Option<SinkServer>> {
        Ok(None)
    }

    /// Connects, and fails if the targets do not match `start_state`.
    ///
    /// Returns a batch end that the sink may have reached in an earlier run. If that is past the
    /// checkpoint, the replay ends a batch exactly there, with the same sequence number.
    async fn open(&mut self, _history: SinkStartState) -> Result<Option<BatchEnd>> {
        Ok(None)
    }

    /// Writes a batch and deletes its [extra rows](Delivery::extra_rows). Returns the number of
    /// changes written, and only once they are durable.
    ///
    /// After a [`TransientError`] it is called again with the same batch, of which a part may
    /// already be written.
    ///
    /// A [repair](Delivery::is_repair) comes between batches, and has the end of the one before it.
    /// It must be written even so, must leave the sink's position as it is, and must not take
    /// effect after a later call has.
    async fn write(&mut self, delivery: &Delivery) -> Result<u64>;

    /// Whether `write` may get the batch while the backlog is still storing it. It must then await
    /// [`BacklogWrite::durable`](cdc_core::event::BacklogWrite::durable) before it commits.
    fn can_write_early(&self, _delivery: &Delivery) -> bool {
        false
    }

    /// A way to write the table's rows beside `write`, if the sink has one for it now.
    fn upserter(&self, _table: &TableName) -> Option<Box<dyn RowUpserter>> {
        None
    }

    /// Opens the table's target for `verify` and backfills to read, without changing it. Returns
    /// `None` if the target does not exist or the sink stores no rows.
    async fn reader(&self, _shape: &Shape) -> Result<Option<Box<dyn TargetReader>>> {
        Ok(None)
    }

    /// Called in a backfill once the table's target has exactly the right rows.
    async fn mark_repaired(&mut self, _table: &TableName) -> Result<()> {
        Ok(())
    }

    /// Called after `mark_repaired` if the target has no rows but those that the pipeline gives. A
    /// column that was widened to hold earlier values can now take its source's type. Returns whether
    /// one did, in which case the target is compared again.
    async fn narrow_columns(&mut self, _table: &TableName) -> Result<bool> {
        Ok(false)
    }

    /// Called in a backfill with the number of rows in a keyless table's target that belong to this
    /// pipeline.
    async fn set_owned_row_count(&mut self, _table: &TableName, _count: u64) -> Result<()> {
        Ok(())
    }

    /// Returns whether the sink is still at work beside its batches, as when it builds an index. A run
    /// whose source has ended waits for that. It must not block.
    fn poll_background_work(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// The sequence number of the last batch end that is stored in the target itself, or 0 if none
    /// is. The checkpoint saves it, and `open` gets it back in [`SinkStartState::record`].
    fn stored_sequence(&self) -> u64 {
        0
    }
}

/// Writes a repair's rows to one target on a connection of its own, so that no batch waits for them.
#[async_trait(?Send)]
pub trait RowUpserter {
    /// Gets whole rows that no batch touches until it returns. If it fails, they go to
    /// [`Sink::write`], so they must not take effect after a later write of the same rows has.
    async fn upsert(&mut self, delivery: &Delivery) -> Result<()>;
}

/// What the state folder records about a sink's earlier runs.
#[derive(Clone)]
pub struct SinkStartState {
    pub pipeline: String,
    /// `live` or `replay`.
    pub mode: &'static str,
    pub sink: String,
    /// Identifies the state folder. A sink stores it in its targets to notice a lost or replaced
    /// folder.
    pub lineage: String,
    /// The sink's entry in the last checkpoint.
    pub record: SinkRecord,
    /// Durable storage that the sink may write between checkpoints.
    pub journal: SinkJournal,
    /// Set once after a resync of a pipeline that could not go on: the sink takes this batch end
    /// for its position, whatever it had before.
    pub takes_over_at: Option<BatchEnd>,
    /// The tables that a backfill is to repair. Their targets may be missing, may have been
    /// restored or written with another state folder, and may have another key.
    pub unrepaired: BTreeSet<TableName>,
    /// With `--take-over`, every row of those targets is the pipeline's, and these pipelines no
    /// longer write to them.
    pub take_over: Option<Vec<String>>,
    /// Whether other workers write to the same targets. If so, a lineage or batch end stored there
    /// means nothing.
    pub has_other_workers: bool,
    /// For a sink that makes its targets like the sources' tables. None under `--replay`.
    pub source_catalog: Option<Arc<dyn SourceCatalog>>,
}

impl SinkStartState {
    pub fn is_unrepaired(&self, table: &TableName) -> bool {
        self.unrepaired.contains(table)
    }

    /// The pipelines that no longer write to the targets.
    pub fn replaces(&self) -> &[String] {
        self.take_over.as_deref().unwrap_or_default()
    }
}

pub struct SinkServer {
    pub id: String,
    /// The schema of all targets, where their names leave it out.
    pub default_schema: Option<String>,
}

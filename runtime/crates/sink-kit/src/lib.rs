//! The [`Sink`] trait, and what sinks share: settings, policies, compaction and row ownership.

mod connector;
mod delivery;
pub mod discard;
pub mod fold;
pub mod options;
pub mod ownership;
pub mod policy;
pub mod print;
pub mod view;

use anyhow::{Context, Error, Result};
use async_trait::async_trait;
use cdc_core::RunContext;
use cdc_core::config::{ConfigLocation, TableSelector};
use cdc_core::event::Watermark;
use cdc_core::retry::Retry;
use cdc_store::{SinkJournal, SinkRecord};
use plugin_sdk::{Shape, TableName};

pub use self::connector::{BuiltSink, SinkConfig, SinkConnector, read_all};
pub use self::delivery::{Delivery, SinkContext};
pub use self::fold::describe as describe_row;
pub use self::policy::Policy;
pub use self::view::{ComparableRow, TargetReader};

/// Gets batches one at a time and in order. A table's shape comes before its rows, on every run.
///
/// After a crash the batches since the checkpoint come again, perhaps cut at other places, and
/// the target must end up as if each change had come once.
///
/// At a shutdown its futures are dropped. What blocks a thread must heed the shutdown itself.
///
/// It removes only the pipeline's own rows, which the delivery's [`ownership`] tells it.
///
/// A batch with a [claim](Delivery::claim) is one of several workers'. It must overwrite no row that
/// a later claim has written, and fails with [`Deposed`](cdc_core::event::Deposed) where it meets one.
#[async_trait(?Send)]
pub trait Sink: Send {
    /// Tests what `open` would, and that each existing target can take the rows of its table among
    /// `shapes`. It changes nothing. There is no history while the pipeline runs.
    async fn check(&mut self, _history: Option<&SinkHistory>, _shapes: &[Shape]) -> Result<()> {
        Ok(())
    }

    /// Names its server, if that is of a kind that a source can capture.
    async fn server(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Connects, and refuses a target that does not fit `history`. Returns a watermark that it may have
    /// reached in an earlier run: a batch will end exactly there, with that sequence.
    async fn open(&mut self, _history: SinkHistory) -> Result<Option<Watermark>> {
        Ok(None)
    }

    /// Returns the number of changes that it took, once they are durable. After a [`TransientError`]
    /// error it is called again with the same batch. It removes the delivery's strays too.
    async fn write(&mut self, delivery: &Delivery) -> Result<u64>;

    /// The table's target as it is, which this does not change. None if there is no such target.
    async fn view(&self, _shape: &Shape) -> Result<Option<Box<dyn TargetReader>>> {
        Ok(None)
    }

    /// In a resync, it is told that the table's target now has just the right rows.
    async fn repaired(&mut self, _table: &TableName) -> Result<()> {
        Ok(())
    }

    /// In a resync, it is told how many rows of a keyless table's target are the pipeline's.
    async fn set_own_rows(&mut self, _table: &TableName, _count: u64) -> Result<()> {
        Ok(())
    }

    /// The sequence of the last watermark that the target itself holds; 0 for none.
    fn stored(&self) -> u64 {
        0
    }
}

/// What the state folder knows of a sink.
#[derive(Clone)]
pub struct SinkHistory {
    pub pipeline: String,
    /// `live` or `replay`.
    pub mode: &'static str,
    pub sink: String,
    pub lineage: String,
    pub record: SinkRecord,
    pub journal: SinkJournal,
    /// In a resync: the sink takes over its targets as of this watermark, whatever their past.
    pub takes_over_at: Option<Watermark>,
    /// In a resync: the pipelines that the user has said no longer write to its targets.
    pub replaces: Vec<String>,
    /// Other workers write to its targets too, so the lineage and the marks mean nothing there.
    pub is_shared: bool,
}

/// A fault that waiting may cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TransientError(pub String);

/// A fault of one row, whose neighbours the target would take.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RowRejected(pub String);

impl RowRejected {
    pub fn wrap(error: Error) -> Error {
        Self(format!("{error:#}")).into()
    }
}

/// Tries for as long as the faults are [`TransientError`].
pub fn retry_transient<T>(
    run: &RunContext,
    sink: &str,
    attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let peer = format!("sink {sink}");
    Retry::new(run, &peer).run(Error::is::<TransientError>, attempt).context(peer)
}

/// A table or an index.
pub struct Target {
    pub server: String,
    pub name: String,
}

/// Names a table's target, or says why the sink cannot take the table.
pub type TargetOf = Box<dyn Fn(&Shape) -> Result<Target> + Send>;

/// Which tables a sink takes, and where it puts them.
pub struct Route {
    /// Names the sink in messages, in the checkpoint and in the position table.
    pub name: String,
    pub location: ConfigLocation,
    pub tables: TableSelector,
    /// The names in its `types`.
    pub typed_columns: Vec<String>,
    /// None where the sink keeps no rows.
    pub target_of: Option<TargetOf>,
    pub policy: Policy,
    /// It writes to stdout.
    pub prints: bool,
    /// It passes the changes on to other programs, which need whole rows.
    pub is_changelog: bool,
}

impl Route {
    /// For a sink that takes every table, and has no targets.
    pub fn of_all(name: &str, location: &ConfigLocation) -> Self {
        let (tables, (typed_columns, target_of, policy, prints, is_changelog)) =
            (TableSelector::all(location), Default::default());
        Self {
            name: name.into(),
            location: location.clone(),
            tables,
            typed_columns,
            target_of,
            policy,
            prints,
            is_changelog,
        }
    }

    /// Whether the sink stores what it is given, as `print` does not.
    pub fn has_targets(&self) -> bool {
        self.target_of.is_some()
    }

    /// Whether the sink has a target for the table.
    pub fn keeps(&self, table: &TableName) -> bool {
        self.has_targets() && self.takes(table)
    }

    pub fn takes(&self, table: &TableName) -> bool {
        self.tables.takes(&table.schema, &table.table)
    }
}

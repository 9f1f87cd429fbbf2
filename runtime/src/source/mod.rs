//! Where changes come from.

mod debezium;
mod file;
mod keys;
mod lines;
pub mod mysql;
pub mod oracle;
mod outlet;
mod snapshot;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Result, bail};
use plugin_sdk::{Shape, TableName};
use serde::Deserialize;

pub use self::oracle::{Recording, record};
pub use self::outlet::Outlet;
pub use self::snapshot::notes_to_copy_again;
use crate::config::{Outline, Section, Selector};
use crate::event::{Notes, Position};
use crate::findings::Findings;

const ORACLE_ONLY: &str = "is only for captures of an Oracle source; to try this \
    pipeline and write nothing, run it with --print";

/// Gives committed changes in commit order. Around a snapshot, those of a table with a key may
/// repeat what the snapshot held.
///
/// Each event is well formed, carries its key, and follows its table's shape. Within a
/// transaction a key is given up before it is taken again. A change that cannot be decoded is an
/// error, and is never passed over.
pub trait Source: Send {
    /// Tells this database from any other in which a position would mean something else.
    fn identity(&self) -> String;

    /// The tables to check the pipeline's names against, and whether there can be no others.
    fn tables(&self) -> (Vec<Shape>, bool);

    /// Whether it gives the same events again from the same position, and ends a batch exactly at
    /// each of the outlet's landmarks and nowhere before the last. If not, the outlet stores its
    /// batches, and it is never asked for anything twice.
    fn repeats(&self) -> bool;

    /// Moves to just after `position`, and returns the shapes that hold there. Not called on a
    /// first run.
    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>>;

    /// Tests that it can go on from where it stands.
    fn check(&mut self, _findings: &mut Findings) -> Result<()> {
        Ok(())
    }

    /// What it captures, where a sink could write to the same server.
    fn captured(&self) -> Option<Captured> {
        None
    }

    /// Sends every later change.
    fn run(self: Box<Self>, outlet: &mut Outlet, demands: &Demands) -> Result<()>;
}

pub struct Captured {
    /// As [`Sink::server`](crate::sink::Sink::server) names it.
    pub server: String,
    pub tables: Selector,
}

/// What the rest of the pipeline needs of a source.
#[derive(Default)]
pub struct Demands {
    /// It ends once all that was committed at its start is sent.
    pub once: bool,
    pub whole: Whole,
    /// Where a first run takes no snapshot, it copies these in silent batches.
    pub primed: BTreeSet<TableName>,
}

/// The tables whose changes must carry every column, where that can be had. A swap adds to them.
#[derive(Clone, Default)]
pub struct Whole(Arc<RwLock<Vec<Selector>>>);

impl Whole {
    pub fn extend(&self, selectors: Vec<Selector>) {
        let mut all = self.0.write().unwrap_or_else(PoisonError::into_inner);
        all.retain(|old| selectors.iter().all(|new| new.text != old.text));
        all.extend(selectors);
    }

    fn selectors(&self) -> RwLockReadGuard<'_, Vec<Selector>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the state folder has for a source.
pub struct Memory {
    /// Takes what does not fit in memory.
    pub folder: Arc<Path>,
    pub notes: Notes,
}

/// Reaches the source, and tests what it needs. It may succeed with faults among the findings.
pub type Opener = Box<dyn FnOnce(Memory, &mut Findings) -> Result<Box<dyn Source>>>;

/// Marks an error from an [`Opener`] as a fault of the data or the server, where the others are of
/// the pipeline file.
#[derive(Debug)]
pub struct BadInput(pub anyhow::Error);

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for BadInput {}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Oracle,
    Mysql,
    File,
}

pub fn outlines() -> Vec<Outline> {
    vec![
        Outline::of_type("oracle").with::<oracle::Keys>(),
        Outline::of_type("mysql").with::<mysql::Keys>(),
        Outline::of_type("file").with::<file::Given>(),
    ]
}

/// Any source's position, for people.
pub fn describe(position: &Position) -> String {
    let described = oracle::describe(position).or_else(|| mysql::describe(position));
    // That of a file or a capture.
    described.unwrap_or_else(|| format!("line {}", position["lines"]))
}

/// `folder` is the pipeline file's.
pub fn read(
    mut section: Section,
    (pipeline, folder): (&str, &Path),
    replay: Option<&Path>,
) -> Result<Opener> {
    match section.take_type()? {
        Kind::Oracle => oracle::read(section, pipeline, replay),
        _ if replay.is_some() => bail!("{}: --replay {ORACLE_ONLY}", section.place().of("type")),
        Kind::Mysql => mysql::read(section, pipeline),
        Kind::File => file::read(section, folder),
    }
}

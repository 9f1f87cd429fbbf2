//! Where changes come from.

mod oracle;
mod outlet;

use std::path::Path;

use anyhow::Result;
use plugin_sdk::Shape;
use serde::Deserialize;

pub use self::outlet::Outlet;
use crate::config::Section;
use crate::event::Position;

/// Gives committed changes in commit order, and the same ones again from the same position.
///
/// Each event is well formed, carries its key, and follows its table's shape. Within a
/// transaction a key is given up before it is taken again. A change that cannot be decoded is an
/// error, and is never passed over.
pub trait Source: Send {
    /// Tells this database from any other in which a position would mean something else.
    fn identity(&self) -> String;

    /// The tables to check the pipeline's names against, and whether there can be no others.
    fn tables(&self) -> (Vec<Shape>, bool);

    /// Moves to just after `position`, and returns the shapes that hold there. Not called on a
    /// first run.
    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>>;

    /// Sends every later change. It ends a batch exactly at each of the outlet's landmarks, and
    /// nowhere before the last of them.
    fn run(&mut self, outlet: &mut Outlet) -> Result<()>;
}

/// Marks an error from [`open`] as a fault of the data, where the others are of the pipeline file.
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
}

pub fn open(
    mut section: Section,
    pipeline: &str,
    replay: Option<&Path>,
) -> Result<Box<dyn Source>> {
    match section.take_type()? {
        Kind::Oracle => oracle::open(section, pipeline, replay),
    }
}

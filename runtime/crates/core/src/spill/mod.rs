//! Holds data in memory up to a point, and in unnamed files beyond it: in order, by key, or sorted.

mod blocks;
mod log;
mod map;
mod sorter;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::blocks::{Block, SpillFile};
pub use self::log::SpillLog;
pub use self::map::SpillMap;
pub use self::sorter::SpillSorter;

/// Stands in for the state folder where nothing is to be kept.
pub fn scratch_folder() -> Result<TempDir> {
    tempfile::tempdir().context("cannot create a temporary folder")
}

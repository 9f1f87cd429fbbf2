//! Holds data in memory up to a point, and in unnamed files beyond it: in order, or by key.

mod blocks;
mod log;
mod map;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::blocks::{Block, SpillFile};
pub use self::log::SpillLog;
pub use self::map::SpillMap;

/// Stands in for the state folder where nothing is to be kept.
pub fn scratch_folder() -> Result<TempDir> {
    tempfile::tempdir().context("cannot create a temporary folder")
}

//! The errors of a state folder, each with its remedy.

use std::path::{Path, PathBuf};

use cdc_core::RESYNC;

#[derive(Debug, thiserror::Error)]
#[error("this pipeline is already running: another process holds {}", .0.display())]
pub struct InUse(pub PathBuf);

/// The state cannot be read, and a resync replaces it.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("the state in {} is damaged; {RESYNC}", .0.display())]
    Damaged(PathBuf),
    #[error("the state in {} has format {format}, which no release reads; {RESYNC}", .folder.display())]
    OldFormat { folder: PathBuf, format: u32 },
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot {action} the state in {}; see that its disk has room and can be written to, and run again",
    .folder.display()
)]
pub struct DiskError {
    action: &'static str,
    folder: PathBuf,
}

pub fn disk_error(action: &'static str, folder: &Path) -> DiskError {
    DiskError { action, folder: folder.into() }
}

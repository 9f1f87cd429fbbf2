//! Opens the store for what the sinks record of their targets. It is a file of its own, so that a
//! backfill can replace the rest of the state at one stroke.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

use crate::Store;

const FILE: &str = "targets.redb";
pub(super) const JOURNAL_PREFIX: &str = "journal/";
pub(super) const SHAPE_PREFIX: &str = "shape/";
/// Begins the names of the entries and maps that hold the keys which sinks have written.
pub const WRITTEN_PREFIX: &str = "written/";

impl Store {
    /// Its unsynced writes become durable with this store's next checkpoint.
    pub fn targets(&self) -> Result<Self> {
        let mut targets = self.targets.lock();
        let open = || {
            Self::open_file(&self.folder, FILE).and_then(|store| store.load_maps().map(|()| store))
        };
        let opened = targets.take().map_or_else(open, Ok)?;
        Ok(targets.insert(opened).clone())
    }

    /// Gives `copy` what this store's sinks have recorded, as of one moment.
    pub fn copy_targets_to(&self, copy: &Self) -> Result<()> {
        self.targets()?.copy_to(&copy.targets()?, &BTreeSet::new())
    }

    /// A new store knows nothing of an earlier one's targets.
    pub(super) fn remove_targets(folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }
}

pub(super) fn is_about_targets(name: &str) -> bool {
    [JOURNAL_PREFIX, SHAPE_PREFIX, WRITTEN_PREFIX].iter().any(|prefix| name.starts_with(prefix))
}

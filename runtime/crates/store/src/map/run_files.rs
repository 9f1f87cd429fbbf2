//! Keeps the folder in which a store's large runs are files, each named by its id.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Run;
use super::cache::BlockCaches;
use crate::error::{Unreadable, disk_error};

const WRITE_BYTES: usize = 256 << 10;

pub struct RunFiles {
    path: PathBuf,
    pub state_folder: Arc<Path>,
    caches: Arc<BlockCaches>,
}

impl RunFiles {
    /// Those of `state.redb` are in `state.runs`.
    pub fn beside(store_file: &Path, state_folder: &Path) -> Self {
        let (path, state_folder) = (store_file.with_extension("runs"), state_folder.into());
        Self { path, state_folder, caches: Arc::default() }
    }

    pub fn open(&self, id: u64) -> Result<Run> {
        let file = match File::open(self.path.join(name(id))) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(error).context(Unreadable::Damaged(self.state_folder.to_path_buf()))
            }
            opened => opened.with_context(|| disk_error("read", &self.state_folder)),
        };
        Run::in_file(file?, id, self.caches.clone(), self.state_folder.clone())
    }

    /// The file is durable when this returns, and gone if it fails.
    pub fn create(
        &self,
        id: u64,
        fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
    ) -> Result<Run> {
        self.create_folder()?;
        let file =
            tempfile::Builder::new().prefix(&name(id)).rand_bytes(0).tempfile_in(&self.path)?;
        let mut writer = BufWriter::with_capacity(WRITE_BYTES, file.as_file());
        fill(&mut writer)?;
        writer.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        File::open(&self.path)?.sync_all()?;
        let (file, _) = file.keep().map_err(io::Error::from)?;
        Run::in_file(file, id, self.caches.clone(), self.state_folder.clone())
    }

    /// A file that stays is removed at the next start.
    pub fn remove(&self, id: u64) {
        drop(fs::remove_file(self.path.join(name(id))));
    }

    /// Removes what a crash has left.
    pub fn retain(&self, ids: impl Iterator<Item = u64>) {
        let kept: HashSet<String> = ids.map(name).collect();
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            if !kept.contains(&*entry.file_name().to_string_lossy()) {
                drop(fs::remove_file(entry.path()));
            }
        }
    }

    /// They are durably there when this returns.
    pub fn move_all_to(&self, other: &Self) -> Result<()> {
        other.create_folder()?;
        self.create_folder()?;
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            fs::rename(entry.path(), other.path.join(entry.file_name()))?;
        }
        Ok(File::open(&other.path)?.sync_all()?)
    }

    fn create_folder(&self) -> io::Result<()> {
        match fs::create_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created.and_then(|()| File::open(&self.state_folder)?.sync_all()),
        }
    }
}

fn name(id: u64) -> String {
    format!("{id:016x}")
}

//! Keeps copies of the running plugins and their files, each named by its SHA-256.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

pub struct PluginArchive(PathBuf);

impl PluginArchive {
    pub fn new(state_folder: &Path) -> Self {
        Self(state_folder.join("plugins"))
    }

    /// The file is durable when this returns.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.0.join(name);
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.0)?;
            let mut file = NamedTempFile::new_in(&self.0)?;
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            self.0.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())
        };
        if path.exists() {
            return Ok(());
        }
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn get(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.0.join(name);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn retain(&self, keep: impl Fn(&str) -> bool) -> Result<()> {
        for entry in fs::read_dir(&self.0).into_iter().flatten() {
            let entry = entry?;
            if !keep(&entry.file_name().to_string_lossy()) {
                let path = entry.path();
                fs::remove_file(&path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(())
    }
}

//! The files that a pipeline was read from, to notice when one changes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Inode, size and the time of the last change; `None` where there is no regular file.
type FileVersion = Option<(u64, u64, i64, i64)>;

#[derive(Clone, Default, PartialEq)]
pub struct WatchedFiles(Vec<(PathBuf, FileVersion)>);

impl WatchedFiles {
    /// Comes before the file is read, so that no change can fall in between.
    pub fn add(&mut self, path: PathBuf) -> &Path {
        let version_of = version_of(&path);
        &self.0.push_mut((path, version_of)).0
    }

    /// The same files as they are now.
    pub fn now(&self) -> Self {
        Self(self.paths().map(|path| (path.to_owned(), version_of(path))).collect())
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|(path, _)| path.as_path())
    }
}

fn version_of(path: &Path) -> FileVersion {
    let file = path.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

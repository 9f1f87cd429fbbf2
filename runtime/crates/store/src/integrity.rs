//! Opens the store's file, and turns any damage in it into an error.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::thread;

use redb::{Builder, CompactionMode, Database, DatabaseError, StorageError};
use tempfile::NamedTempFile;

/// The name of the thread that opens the file. redb panics on some damage, and the program should not
/// print this thread's panics, which would bury the remedy.
pub const INTEGRITY_THREAD: &str = "integrity check";
const CACHE_BYTES: usize = 16 << 20;
/// A larger file is compacted if it is mostly free pages, as after a migration.
const COMPACTED_BYTES: u64 = 8 << 20;
/// A larger file is not read whole at each start.
const CHECKED_BYTES: u64 = 256 << 20;

pub fn open_checked(path: &Path) -> Result<Database, DatabaseError> {
    let size = path.metadata().map_or(0, |metadata| metadata.len());
    let open = || {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES);
        let created = (!path.exists()).then(|| create(&builder, path)).transpose()?.flatten();
        let mut database = created.map_or_else(|| builder.create(path), Ok)?;
        // Later reads do not verify checksums.
        if (1..=CHECKED_BYTES).contains(&size) {
            database.check_integrity()?;
        }
        if size > COMPACTED_BYTES {
            // It only saves room, and may fail for the lack of that.
            drop(compact_if_sparse(&mut database, size));
        }
        Ok(database)
    };
    thread::scope(|scope| {
        let checker = thread::Builder::new().name(INTEGRITY_THREAD.into());
        let opened = checker.spawn_scoped(scope, open).map_err(StorageError::Io)?.join();
        opened.map_err(|_| StorageError::Corrupted("it cannot be read".into()))?
    })
}

/// A kill within redb's own creation would leave a file that looks damaged, so this one gets its name
/// last. Gives None if another process has been quicker.
fn create(builder: &Builder, path: &Path) -> Result<Option<Database>, DatabaseError> {
    let folder = path.parent().unwrap_or(path);
    let temporary = NamedTempFile::new_in(folder)?.into_temp_path();
    let database = builder.create(&temporary)?;
    match temporary.persist_noclobber(path).map_err(io::Error::from) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        named => named.and_then(|()| File::open(folder)?.sync_all())?,
    }
    Ok(Some(database))
}

fn compact_if_sparse(database: &mut Database, size: u64) -> anyhow::Result<()> {
    let statistics = database.begin_write()?.stats()?;
    if statistics.stored_bytes() < size / 4 {
        database.compact(CompactionMode::Balanced)?;
    }
    Ok(())
}

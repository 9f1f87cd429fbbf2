//! Opens the store's file, and turns any damage in it into an error.

use std::path::Path;
use std::thread;

use redb::{CompactionMode, Database, DatabaseError, StorageError};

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
        let mut database = Database::builder().set_cache_size(CACHE_BYTES).create(path)?;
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

fn compact_if_sparse(database: &mut Database, size: u64) -> anyhow::Result<()> {
    let statistics = database.begin_write()?.stats()?;
    if statistics.stored_bytes() < size / 4 {
        database.compact(CompactionMode::Balanced)?;
    }
    Ok(())
}

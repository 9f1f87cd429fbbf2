//! Opens the store's file, and turns any damage in it into an error.

use std::cell::Cell;
use std::panic::{self, UnwindSafe};
use std::path::Path;
use std::sync::Once;
use std::thread;

use redb::{Database, DatabaseError, StorageError};
use tracing::debug;

const CACHE_BYTES: usize = 48 << 20;
/// A larger file is not read whole at each start.
const CHECKED_BYTES: u64 = 256 << 20;

pub fn open_checked(path: &Path) -> Result<Database, DatabaseError> {
    let size = path.metadata().map_or(0, |own| own.len());
    let open = || {
        let mut database = Database::builder().set_cache_size(CACHE_BYTES).create(path)?;
        // No later read looks at a checksum.
        if (1..=CHECKED_BYTES).contains(&size) {
            database.check_integrity()?;
        }
        Ok(database)
    };
    let garbled = |_| StorageError::Corrupted("it cannot be read".into()).into();
    catch_quietly(open).map_err(garbled).and_then(|opened| opened)
}

/// redb panics at some damage, and a panic's own words would hide the remedy.
fn catch_quietly<T>(work: impl FnOnce() -> T + UnwindSafe) -> thread::Result<T> {
    thread_local!(static IS_QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(
            move |own| if IS_QUIET.get() { debug!("{own}") } else { usual(own) },
        ));
    });
    IS_QUIET.set(true);
    let outcome = panic::catch_unwind(work);
    IS_QUIET.set(false);
    outcome
}

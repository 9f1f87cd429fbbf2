//! Sorted maps of bytes, stored as log-structured merge trees.
//!
//! Writes gather in a [`Memtable`], which becomes an immutable [`Run`]. A map is a list of runs, in
//! which a newer one overrides the older ones, and neighbours are merged as they pile up. The lists
//! are in the store's redb file, so a write to a map commits together with all else there.

mod block;
mod cache;
mod catalog;
mod changes;
mod cursor;
mod filter;
mod memtable;
mod merge;
mod merge_policy;
mod merger;
mod ranges;
mod run;
mod run_files;
mod run_writer;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use plugin_sdk::packed_writes::Write;

pub(crate) use self::catalog::{Catalog, LISTS};
pub(crate) use self::changes::MapChanges;
pub(crate) use self::memtable::Memtable;
pub(crate) use self::merger::{Merge, Merger};
pub(crate) use self::run::Run;
pub(crate) use self::run_files::RunFiles;
pub use self::view::MapView;
pub use self::writer::MapWriter;

/// A key with its hash, so that a read hashes it once for all layers.
#[derive(Clone, Copy)]
pub(crate) struct HashedKey<'k> {
    bytes: &'k [u8],
    /// It is part of the stored format, through the filters.
    hash: u64,
}

impl<'k> HashedKey<'k> {
    #[inline]
    pub fn new(bytes: &'k [u8]) -> Self {
        Self { bytes, hash: xxhash_rust::xxh3::xxh3_64(bytes) }
    }
}

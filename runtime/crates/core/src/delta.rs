//! Carries writes to a transform's state or a source's row cache to the commit that stores them.

use bytes::Bytes;

pub struct StateDelta {
    /// The name of its map.
    pub owner: String,
    /// The sequence of its last batch.
    pub sequence: u64,
    /// The writes, in the store's own encoding.
    pub run: Bytes,
}

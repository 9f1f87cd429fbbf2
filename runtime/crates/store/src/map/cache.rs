//! Keeps recently read blocks in memory. Each block has one slot, from which another may evict it.

use anyhow::Result;
use parking_lot::Mutex;

use super::block::Block;

const SLOTS: usize = 4096;
/// With [`SLOTS`], this bounds the cache's memory. Most blocks have half of it.
const MAX_BLOCK_BYTES: usize = 4096;

/// A run's id, and an offset in it.
type BlockId = (u64, u64);
type Slot = Mutex<Option<(BlockId, Block)>>;

pub struct BlockCache(Box<[Slot]>);

/// Index blocks are read far more often, so data blocks must not evict them.
#[derive(Default)]
pub struct BlockCaches {
    pub index: BlockCache,
    pub data: BlockCache,
}

impl Default for BlockCache {
    fn default() -> Self {
        Self((0..SLOTS).map(|_| Mutex::default()).collect())
    }
}

impl BlockCache {
    pub fn get(&self, id: BlockId, read: impl FnOnce() -> Result<Block>) -> Result<Block> {
        let hash = (id.0 ^ id.1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = &self.0[(hash >> 40) as usize % SLOTS];
        if let Some((_, block)) = slot.lock().as_ref().filter(|(cached, _)| *cached == id) {
            return Ok(block.clone());
        }
        let block = read()?;
        if block.bytes() <= MAX_BLOCK_BYTES {
            *slot.lock() = Some((id, block.clone()));
        }
        Ok(block)
    }
}

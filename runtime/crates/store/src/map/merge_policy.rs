//! Decides which of a map's runs to merge.

/// A run is merged with the newer ones once all of them are this many times its size. So a write
/// is rewritten once for each tripling of the map, and a read has about two runs for each to test.
const GROWTH: u64 = 3;
/// Runs are always merged up to this size, which costs less than a commit does.
const TINY_BYTES: u64 = 8 << 10;

pub struct RunStatistics {
    pub bytes: u64,
    pub entries: u64,
    /// About how many entries of the older runs it removes or clears.
    pub removed: u64,
    pub is_being_merged: bool,
}

/// The first of the runs to merge, which are all from there on. `runs` come oldest first.
pub fn first_to_merge(runs: &[RunStatistics]) -> Option<usize> {
    let first_free = runs.iter().rposition(|run| run.is_being_merged).map_or(0, |last| last + 1);
    let removed: u64 = runs.iter().map(|run| run.removed).sum();
    let entries: u64 = runs.iter().map(|run| run.entries).sum();
    // Only a merge of all runs gives the room of removed entries back.
    if first_free == 0 && removed > 0 && removed * GROWTH >= entries {
        return Some(0);
    }
    (first_free..runs.len().saturating_sub(1)).find(|first| {
        let total: u64 = runs[*first..].iter().map(|run| run.bytes).sum();
        total >= runs[*first].bytes * GROWTH || total <= TINY_BYTES
    })
}

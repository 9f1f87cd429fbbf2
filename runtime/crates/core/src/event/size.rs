//! Limits the size of rows and events, as JSON.

use anyhow::{Result, ensure};
use plugin_sdk::Event;

pub const MAX_ROW_BYTES: usize = 32 << 20;
/// An update has two images of its row, so that every row which was accepted can be changed.
pub const MAX_EVENT_BYTES: usize = 2 * MAX_ROW_BYTES + (1 << 20);

/// Refuses an event that is too large, or has a row that is.
pub fn check_size(line: &str) -> Result<()> {
    if line.len() <= MAX_ROW_BYTES {
        return Ok(());
    }
    const FAULT: &str = "the row is larger than the 32 MiB that an event can hold";
    ensure!(line.len() <= MAX_EVENT_BYTES, FAULT);
    let Event { before, after, .. } = Event::parse(line)?;
    ensure!(before.iter().chain(&after).all(|row| row.to_json().len() <= MAX_ROW_BYTES), FAULT);
    Ok(())
}

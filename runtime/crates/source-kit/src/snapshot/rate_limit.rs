//! Spaces out a snapshot's reads, so that they average no more than a number of rows a second.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::Result;
use cdc_core::Shutdown;

/// Unused time counts for this long, as a source may wait about as long for its idle log.
const MAX_CREDIT: Duration = Duration::from_secs(1);

/// Rows are counted after they are read, and delay the next read.
pub(super) struct RateLimit {
    rows_per_second: Option<NonZeroU32>,
    next_read: Instant,
}

impl RateLimit {
    pub fn new(rows_per_second: Option<NonZeroU32>, now: Instant) -> Self {
        Self { rows_per_second, next_read: now }
    }

    pub fn count(&mut self, rows: usize, now: Instant) {
        let Some(rate) = self.rows_per_second else { return };
        let earliest = now.checked_sub(MAX_CREDIT).unwrap_or(now);
        self.next_read =
            self.next_read.max(earliest) + Duration::from_secs(rows as u64) / rate.get();
    }

    /// Waits for the rows' turn, and counts them.
    pub fn throttle(&mut self, rows: usize, shutdown: &Shutdown) -> Result<()> {
        self.delay(Instant::now()).map(|delay| shutdown.sleep(delay)).transpose()?;
        self.count(rows, Instant::now());
        Ok(())
    }

    /// How long the next read must wait, if at all.
    pub fn delay(&self, now: Instant) -> Option<Duration> {
        (self.next_read > now).then(|| self.next_read - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pause_allows_only_one_seconds_rows_at_once() {
        let start = Instant::now();
        let mut limit = RateLimit::new(NonZeroU32::new(100), start);
        limit.count(50, start);
        assert_eq!(limit.delay(start), Some(Duration::from_millis(500)));
        let later = start + Duration::from_secs(3600);
        limit.count(100, later);
        assert_eq!(limit.delay(later), None);
        limit.count(25, later);
        assert_eq!(limit.delay(later), Some(Duration::from_millis(250)));
    }
}

//! Chooses how many instances share a piece of events, from the plugin's recent processor time.

use std::sync::LazyLock;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::limits::MAX_INSTANCES;

/// About what the source, the sinks and the other transforms take for a byte of events.
const OTHER_SECONDS_PER_BYTE: f64 = 15e-9;
/// A further instance must have work for this much of a core.
const MIN_CORE_SHARE: f64 = 0.25;
/// With less work, a thread costs about as much as it gains.
const MIN_SHARD_SECONDS: f64 = 500e-6;
/// How much of its weight the past keeps at each piece.
const DECAY: f64 = 7.0 / 8.0;
const MAX_PAUSE_PIECES: u32 = 1024;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub struct Load {
    fixed_count: Option<usize>,
    cores: usize,
    /// Of the recent pieces.
    bytes: f64,
    seconds: f64,
    /// How many pieces the shards are left out of after their next failure, and after their last.
    next_pause: u32,
    pause: u32,
}

impl Load {
    pub fn new(fixed_count: Option<usize>) -> Self {
        let cores = MAX_INSTANCES.min(*CORES);
        Self { fixed_count, cores, bytes: 0.0, seconds: 0.0, next_pause: 1, pause: 0 }
    }

    pub fn max_count(&self) -> usize {
        self.fixed_count.unwrap_or(self.cores)
    }

    /// The plugin's share of the cores, which is its share of all the pipeline's work.
    pub fn wanted_count(&self) -> usize {
        let share = self.seconds / (self.seconds + self.bytes * OTHER_SECONDS_PER_BYTE);
        match self.pause {
            0 => self
                .fixed_count
                .unwrap_or((self.cores as f64 * share - MIN_CORE_SHARE).ceil() as usize),
            _ => 1,
        }
    }

    /// How many instances a piece of so many bytes has enough work for.
    pub fn useful_count(&self, bytes: usize) -> usize {
        let seconds = self.seconds * bytes as f64 / self.bytes;
        self.fixed_count.unwrap_or((seconds / MIN_SHARD_SECONDS) as usize)
    }

    /// `time` is that of all instances together.
    pub fn record(&mut self, bytes: usize, time: Duration) {
        self.bytes = self.bytes * DECAY + bytes as f64;
        self.seconds = self.seconds * DECAY + time.as_secs_f64();
        self.pause = self.pause.saturating_sub(1);
    }

    /// Work that is thrown away again and again becomes a small part of all.
    pub fn record_outcome(&mut self, has_failed: bool) {
        self.next_pause = if has_failed { MAX_PAUSE_PIECES.min(self.next_pause * 2) } else { 1 };
        self.pause = if has_failed { self.next_pause } else { 0 };
    }
}

/// Leaves out the waits for a core. They would ask for more instances just when no core is free.
pub fn with_cpu_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let began = now();
    (work(), now().saturating_sub(began))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_no_load() {
        let wait = Duration::from_millis(200);
        let ((), time) = with_cpu_time(|| std::thread::sleep(wait));
        assert!(!time.is_zero() && time < wait, "{time:?}");
    }

    fn after_events_of(microseconds: u64, cores: usize) -> Load {
        let mut load = Load { cores, ..Load::new(None) };
        load.record(400 * 600, Duration::from_micros(microseconds * 600));
        load
    }

    #[test]
    fn a_plugin_gets_cores_as_far_as_it_outweighs_the_rest_of_a_pipeline() {
        let counts =
            |time| [1, 2, 8, 16].map(|cores| after_events_of(time, cores).wanted_count().max(1));
        assert_eq!(
            [1, 4, 12, 300].map(counts),
            [[1, 1, 1, 3], [1, 1, 3, 7], [1, 2, 6, 11], [1, 2, 8, 16]]
        );
        assert_eq!(
            [400, 4000].map(|bytes| after_events_of(300, 8).useful_count(bytes + 1)),
            [0, 6]
        );
        assert_eq!(Load::new(None).wanted_count(), 0);
    }

    #[test]
    fn shards_that_always_fail_are_tried_ever_less_often() {
        let (mut load, mut tries) = (Load::new(Some(2)), 0);
        for _ in 0..1000 {
            if load.wanted_count() > 1 {
                load.record_outcome(true);
                tries += 1;
            }
            load.record(1, Duration::ZERO);
        }
        assert_eq!(tries, 9);
    }
}

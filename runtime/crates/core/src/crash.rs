//! Named moments at which a test can have the process killed: `CDC_CRASH_AT=checkpointed:3` does so
//! the third time that a run gets there. With `checkpointed:3:200`, that thread first stands still for
//! 200 ms, while the others go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

#[derive(Clone, Default)]
pub struct CrashPoints(Option<Arc<PlannedCrash>>);

struct PlannedCrash {
    point: String,
    /// How many more times the point must be reached.
    remaining: AtomicU64,
    delay: Duration,
}

impl CrashPoints {
    pub fn from_env() -> Self {
        Self(std::env::var("CDC_CRASH_AT").ok().and_then(|setting| {
            let mut parts = setting.split(':');
            Some(Arc::new(PlannedCrash {
                point: parts.next()?.into(),
                remaining: AtomicU64::new(parts.next().map_or(Ok(1), str::parse).ok()?),
                delay: Duration::from_millis(parts.next().map_or(Ok(0), str::parse).ok()?),
            }))
        }))
    }

    pub fn reach(&self, name: &str) {
        if let Some(PlannedCrash { point, remaining, delay }) = self.0.as_deref()
            && point == name
            && remaining.fetch_sub(1, Ordering::Relaxed) == 1
        {
            std::thread::sleep(*delay);
            _ = kill_process(getpid(), Signal::KILL);
        }
    }
}

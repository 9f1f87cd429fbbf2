//! Named moments at which a test can have the process killed: `CDC_CRASH_AT=checkpointed:3` does so
//! the third time that a run gets there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Signal, getpid, kill_process};

/// The point to crash at, if any, and how many more times it must be reached.
#[derive(Clone, Default)]
pub struct CrashPoints(Option<Arc<(String, AtomicU64)>>);

impl CrashPoints {
    pub fn from_env() -> Self {
        Self(std::env::var("CDC_CRASH_AT").ok().and_then(|setting| {
            let (name, count) = setting.split_once(':').unwrap_or((&setting, "1"));
            Some(Arc::new((name.into(), AtomicU64::new(count.parse().ok()?))))
        }))
    }

    pub fn reach(&self, name: &str) {
        if let Some((wanted, remaining)) = self.0.as_deref()
            && wanted == name
            && remaining.fetch_sub(1, Ordering::Relaxed) == 1
        {
            _ = kill_process(getpid(), Signal::KILL);
        }
    }
}

//! Named moments at which a test can have the process killed: `CDC_CRASH_AT=checkpointed:3` does so
//! the third time that it gets there.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

static WANTED: LazyLock<Option<(String, AtomicU64)>> = LazyLock::new(|| {
    let setting = std::env::var("CDC_CRASH_AT").ok()?;
    let (name, count) = setting.split_once(':').unwrap_or((&setting, "1"));
    Some((name.into(), AtomicU64::new(count.parse().ok()?)))
});

#[expect(unsafe_code, reason = "std cannot send a signal")]
pub fn point(name: &str) {
    let is_due = |(wanted, left): &(String, AtomicU64)| {
        wanted == name && left.fetch_sub(1, Ordering::Relaxed) == 1
    };
    if WANTED.as_ref().is_some_and(is_due) {
        // SAFETY: `raise` has no precondition.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

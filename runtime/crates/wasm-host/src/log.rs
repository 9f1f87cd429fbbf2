//! Writes a plugin's messages to the log, with a rate limit and without control characters.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{debug, enabled, error, info, warn};

use crate::sandbox::Level;

const LONGEST_LINE_CHARS: usize = 2000;
const SECOND: Duration = Duration::from_secs(1);

/// Clones share the rate limit.
#[derive(Clone)]
pub struct PluginLog {
    pub name: String,
    rate: u32,
    /// When the current second began, and its lines, including dropped ones.
    window: Arc<Mutex<(Instant, u32)>>,
}

impl PluginLog {
    pub fn new(name: &str, rate: u32) -> Self {
        Self { name: name.to_owned(), rate, window: Arc::new(Mutex::new((Instant::now(), 0))) }
    }

    pub fn write(&self, level: Level, message: &str) {
        if self.rate == 0 || (level == Level::Debug && !enabled!(tracing::Level::DEBUG)) {
            return;
        }
        let (window_start, lines) = &mut *self.window.lock();
        if window_start.elapsed() >= SECOND {
            (*window_start, *lines) = (Instant::now(), 0);
        }
        let (name, rate, earlier) = (&self.name, self.rate, *lines);
        *lines = earlier.saturating_add(1);
        match level {
            _ if earlier > rate => {}
            _ if earlier == rate => warn!(
                "transform {name} logs more than {rate} lines a second, and the rest are dropped; \
                 to see them, raise limits.log_rate"
            ),
            Level::Debug => debug!("transform {name}: {}", printable(message)),
            Level::Info => info!("transform {name}: {}", printable(message)),
            Level::Warn => warn!("transform {name}: {}", printable(message)),
            Level::Error => error!("transform {name}: {}", printable(message)),
        }
    }
}

/// A plugin's text as one line of bounded length, with no terminal codes.
pub fn printable(text: &str) -> String {
    let mut chars =
        text.trim().chars().map(|character| if character.is_control() { ' ' } else { character });
    let mut line: String = chars.by_ref().take(LONGEST_LINE_CHARS).collect();
    line.extend(chars.next().map(|_| '…'));
    line
}
